"""Has the library of `fit` take up the OpenBLAS of this process, now and as more are loaded."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import enum
import gc
import os
import sys
import threading

from . import _process


class State(enum.IntEnum):
    """As in crates/preload/src/hooks/attach.rs."""

    UNFITTABLE = 0
    FOLLOWING = 1
    CHOSEN = 2
    READY = 3


def _look_up_again() -> None:
    """ctypes keeps the functions that it has looked up, as threadpoolctl's setters. A call of one
    of those would go unseen, and a limit could then be exceeded."""
    # To hold every object, as `gc.get_objects` does, would break a tuple that a thread is building.
    holders = gc.get_referrers(ctypes.CDLL, *ctypes.CDLL.__subclasses__())
    for library in [it for it in holders if issubclass(type(it), ctypes.CDLL)]:
        for name, old in list(vars(library).items()):
            if "openblas_" in name and hasattr(old, "restype"):
                with contextlib.suppress(AttributeError):
                    new = library[name]
                    new.restype = old.restype
                    if old.argtypes is not None:
                        new.argtypes = old.argtypes
                    setattr(library, name, new)


class Library:
    """There is one for the life of the process. It starts suspended."""

    def __init__(self, path: str) -> None:
        self._calls = ctypes.CDLL(path)
        self._calls.consolidator_attach.restype = ctypes.c_bool
        self._calls.consolidator_loads.restype = ctypes.c_size_t
        if not self._calls.consolidator_attach(ctypes.c_size_t(vars(ctypes)["_cast_addr"])):
            raise OSError("this process may not write /proc/self/mem")
        self._calls.consolidator_suspend()
        self._is_on = False
        self._loads = 0
        self._tried: set[str] = set()
        self._lock = threading.Lock()
        os.register_at_fork(after_in_child=self._after_fork)
        # An OpenBLAS that was loaded later is shut down earlier than the library.
        atexit.register(self.suspend)

    def resume(self) -> None:
        if not self._is_on:
            self._is_on = True
            self._calls.consolidator_resume()
            sys.meta_path.insert(0, self)
        self._tried.clear()
        self._adopt()

    def suspend(self) -> None:
        if self._is_on:
            self._is_on = False
            self._calls.consolidator_suspend()
            # An import in another thread may be going through the list.
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def state(self, code: int) -> State:
        return State(self._calls.consolidator_state(ctypes.c_size_t(code)))

    def find_spec(self, *_arguments: object, **_named: object) -> None:
        """Python calls this at each import. It finds nothing, and only looks for a new library."""
        if self._is_on and self._calls.consolidator_loads() != self._loads:
            # No import may fail for this.
            with contextlib.suppress(OSError):
                self._adopt()

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        if not self._is_on:
            self._calls.consolidator_suspend()

    def _adopt(self) -> None:
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._loads = self._calls.consolidator_loads()
            found = _process.libraries()
            new = {path for path in found if "blas" in os.path.basename(path)} - self._tried
            self._tried |= new
            ready = [found[path] for path in new if self.state(found[path]) == State.READY]
            if not ready:
                return
            asleep, is_quiet = _process.sleepers()
            words = [word for pair in asleep.items() for word in pair]
            pairs = (ctypes.c_size_t * len(words))(*words)
            for code in map(ctypes.c_size_t, ready):
                count = ctypes.c_size_t(len(asleep))
                self._calls.consolidator_adopt(code, pairs, count, ctypes.c_bool(is_quiet))
            _look_up_again()
        finally:
            self._lock.release()
