"""`fit()`, and what it returns."""

from __future__ import annotations

import os
import threading
import warnings

from . import _process, _program
from ._library import Library, State

MODE = "CONSOLIDATOR_FIT"
LIBRARY_NAME = "libconsolidator-fit.so"
SETTLED = "its width cannot safely change once it is loaded"
# By a part of a file's name: the runtimes that are left alone in a running process.
OTHERS = {
    "libgomp": "GNU OpenMP",
    "libomp": "LLVM OpenMP",
    "libiomp": "Intel OpenMP",
    "libmkl_rt": "MKL",
    "libtorch_cpu": "PyTorch",
    "onnxruntime": "ONNX Runtime",
}
REASONS = {
    State.UNFITTABLE: "it has no pool of its own",
    State.CHOSEN: "its number of threads has been chosen, or other code can set it",
    State.READY: "its threads could not be told from the others; call fit() again when it is idle",
}


class _Process:
    """All that has been done to this process. It is undone when the last `Fitting` is."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.users = 0
        self.library: Library | None = None
        # Why the process itself, or its children, are left alone.
        self.obstacle: str | None = None
        self.cpus: int | None = None
        # Each variable that was set: its value before, and ours.
        self.variables: dict[str, tuple[str | None, str]] = {}
        self.was_preloaded = False
        os.register_at_fork(after_in_child=lambda: setattr(self, "lock", threading.RLock()))

    def begin(self) -> None:
        self.obstacle, mode = None, os.environ.get(MODE)
        is_there = any(path.endswith(LIBRARY_NAME) for path in _process.libraries())
        self.was_preloaded = is_there and not self.library and mode not in (None, "calm", "off")
        if mode == "off":
            self.obstacle = f"{MODE} is off"
            return
        try:
            settings = _program.settings()
            self.cpus = settings.cpus
            if self.was_preloaded:
                return
            for name, value in settings.variables.items():
                self.variables[name] = os.environ.get(name), value
                os.environ[name] = value
            if is_there and not self.library:
                raise OSError("it is a job of `run` or `exec`; give that --fit")
            self.library = self.library or Library(settings.library)
        except OSError as error:
            self.obstacle = str(error)

    def end(self) -> None:
        if self.library:
            self.library.suspend()
        while self.variables:
            name, (before, ours) = self.variables.popitem()
            # A value that the program has set since is its own.
            if os.environ.get(name) == ours:
                del os.environ[name]
                os.environ.update({} if before is None else {name: before})

    def reasons(self) -> dict[str, str | None]:
        """Each loaded runtime, and why it is left alone if it is."""
        found: dict[str, str | None] = {}
        for path, code in _process.libraries().items():
            name = os.path.basename(path)
            found.update({OTHERS[part]: SETTLED for part in OTHERS if part in name})
            if "openblas" in name and self.library and self.users and not self.obstacle:
                found[f"OpenBLAS ({name})"] = REASONS.get(self.library.state(code))
            elif "openblas" in name:
                found[f"OpenBLAS ({name})"] = self.obstacle or "fitting has been undone"
        return dict.fromkeys(found) if self.was_preloaded else found


_ours = _Process()


class Fitting:
    """One use of `fit()`. Leaving its `with` block undoes it. Print it to see what is fitted."""

    def __init__(self) -> None:
        with _ours.lock:
            if not _ours.users:
                _ours.begin()
            _ours.users += 1
            self._is_undone = False
            if _ours.library and not _ours.obstacle:
                _ours.library.resume()

    @property
    def fitted(self) -> list[str]:
        """The loaded runtimes that are fitted now."""
        return [name for name, reason in _ours.reasons().items() if reason is None]

    @property
    def left_alone(self) -> dict[str, str]:
        """The others, each with the reason."""
        return {name: reason for name, reason in _ours.reasons().items() if reason}

    @property
    def cpus(self) -> int | None:
        """How many CPUs this process and its children can keep busy, if that is known."""
        return _ours.cpus

    def undo(self) -> None:
        """Gives the pools their widths back, and puts the environment back, unless another use of
        `fit()` still stands. Children that have started stay fitted."""
        with _ours.lock:
            if not self._is_undone:
                self._is_undone = True
                _ours.users -= 1
                if not _ours.users:
                    _ours.end()

    def __enter__(self) -> Fitting:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        if _ours.was_preloaded:
            return "consolidator: this process was started under `fit`, so all of it is fitted."
        if not _ours.variables:
            return f"consolidator: nothing is fitted: {_ours.obstacle or 'it has been undone'}."
        fitted = ", ".join([*self.fitted, "each program that this process starts from now on"])
        lines = [f"consolidator: fitted {fitted}."]
        lines += [f"Left alone: {name}: {reason}." for name, reason in self.left_alone.items()]
        if self.left_alone:
            lines.append(
                "To fit more, start Python with `consolidator fit python`, or use the kernel "
                "that `python -m consolidator install-kernel` adds."
            )
        return "\n".join(lines)


def fit() -> Fitting:
    """Fits this process's thread pools to the free CPUs, and those of its later children.

    The last digits of a numerical result can then change with the load. What cannot safely be
    fitted in a running process is left alone, and is in the result's `left_alone`.
    """
    fitting = Fitting()
    if _ours.obstacle and os.environ.get(MODE) != "off":
        message = f"consolidator cannot fit this process: {_ours.obstacle}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return fitting
