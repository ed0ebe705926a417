"""Runs one suite once, plainly or under `fit`."""

import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import load
import outcomes
import widths
from catalogue import Suite

#: With any of these, the user has chosen a width, or `fit` is on or off already.
CHOICES = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "GOTO_", "CONSOLIDATOR_", "LD_PRELOAD")


@dataclass(frozen=True)
class Setup:
    binary: Path
    peer: Path
    seed: int
    #: Each phase of the load lasts this many times as long.
    slowness: float
    #: The seconds after which a run is taken to hang.
    limit: float


@dataclass
class Run:
    outcomes: dict[str, str]
    #: Why it did not come to its end, if it did not.
    fault: str | None
    output: str
    seconds: float


def environment(directory: Path) -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(CHOICES)}
    return kept | {
        "CONSOLIDATOR_RUNTIME_DIR": str(directory / "runtime"),
        "XDG_CACHE_HOME": str(directory / "cache"),
        "TMPDIR": str(directory),
        "PYTHONHASHSEED": "0",
        "PYTHONFAULTHANDLER": "1",
    }


@contextmanager
def session(
    command: list[str], directory: Path, variables: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """Starts a command, and afterwards kills what is left of it and its children."""
    with open(directory / "output", "w") as output:
        process = subprocess.Popen(
            [*load.MORTAL, *command],
            cwd=directory,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run(
    command: list[str],
    directory: Path,
    more: dict[str, str],
    limit: float,
    step: Callable[[], float],
) -> Run:
    """While the command runs, calls `step` again after the seconds that it returns."""
    listed = directory / "outcomes"
    listed.touch()
    variables = environment(directory) | more | {outcomes.VARIABLE: str(listed)}
    began = time.monotonic()
    with session(command, directory, variables) as process:
        while process.poll() is None and time.monotonic() < began + limit:
            with suppress(subprocess.TimeoutExpired):
                process.wait(step())
        match process.returncode:
            case 0:
                fault = None
            case None:
                fault = f"did not end within {limit:.0f} s"
            case status if status < 0:
                fault = f"was killed by {signal.Signals(-status).name}"
            case status:
                fault = f"exited with {status}"
    output = (directory / "output").read_text(errors="replace")
    return Run(outcomes.read(listed), fault, output, time.monotonic() - began)


def plain(suite: Suite, setup: Setup, directory: Path) -> Run:
    directory.mkdir(parents=True)
    return run(suite.command, directory, {}, setup.limit, lambda: 1)


def fitted(suite: Suite, setup: Setup, directory: Path) -> tuple[Run, widths.Widths]:
    directory.mkdir(parents=True)
    fit = [str(setup.binary), "fit", "--"]
    # Only the suite writes to the log, so the peers' changes are not counted.
    log = directory / "log"
    log.touch()
    with load.started([*fit, str(setup.peer)], directory, environment(directory)) as others:
        phases = load.phases(setup.seed, len(others.peers), len(others.loops))
        # An MKL that starts narrow stays so once its width has been read, and would show no change.
        holding = suite.openmp or suite.blas is widths.Blas.MKL
        held = load.Phase(0, len(others.loops) if suite.openmp else 0, 0.1)

        def step() -> float:
            nonlocal holding
            # OpenMP is sized only once, so the machine stays full, or free, until then.
            if holding:
                seen = widths.read(log, None)
                holding = not (seen.narrow_openmp if suite.openmp else seen.has_openmp)
            phase = held if holding else next(phases)
            others.set(phase.peers, phase.loops)
            return phase.seconds * setup.slowness

        done = run(
            [*fit, *suite.command], directory, {widths.VARIABLE: str(log)}, setup.limit, step
        )
        if others.has_lost_a_peer():
            done.fault = done.fault or "had a peer that crashed or got a wrong product"
    return done, widths.read(log, suite.blas)
