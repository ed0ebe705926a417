#!/usr/bin/env python3
"""Times the wheel's install, and a cell of a running notebook beside another user's MPI job."""

import argparse
import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator

from batch import PROGRAMS, ROOT, descendants, install, send
from strategies import NOBODY
from tables import print_table, spread

START = """import numpy, threadpoolctl, time
random = numpy.random.default_rng(0)
small, large = random.random((400, 400)), random.random((1200, 1200))
def cell(matrix, times):
    began = time.monotonic()
    for _ in range(times): numpy.linalg.solve(matrix, matrix)
    print(time.monotonic() - began)"""
# The second kind of cell gains from a second thread.
CELLS = {"small solves": "cell(small, 100)", "large solves": "cell(large, 10)"}
FIT, UNFIT = "%load_ext consolidator", "%unload_ext consolidator"
LIMIT = "with threadpoolctl.threadpool_limits(1): {}"


@contextlib.contextmanager
def mpi_job() -> Iterator[None]:
    """Runs as another user."""
    with tempfile.TemporaryDirectory() as home:
        os.chown(home, NOBODY, NOBODY)
        argv = [str(PROGRAMS / "lammps"), "100000"]
        env = {**os.environ, "HOME": home, "TMPDIR": home}
        job = subprocess.Popen(argv, env=env, user=NOBODY, group=NOBODY, extra_groups=[])
        try:
            time.sleep(1)
            yield
            assert job.poll() is None, "the MPI job has failed"
        finally:
            send([job.pid, *descendants(job.pid)], signal.SIGKILL)
            job.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    install()
    wheel = subprocess.check_output([ROOT / "packaging/build-wheel"], text=True).strip()
    with tempfile.TemporaryDirectory() as venv:
        subprocess.run(["/usr/bin/python3", "-m", "venv", venv], check=True)
        pip, installs = [f"{venv}/bin/pip", "-q", "install"], []
        for _ in range(repeats):
            began = time.monotonic()
            subprocess.run([*pip, "--no-index", "--force-reinstall", wheel], check=True)
            installs.append(time.monotonic() - began)
        subprocess.run([*pip, "ipykernel", "numpy", "threadpoolctl"], check=True)
        argv = [f"{venv}/bin/python", str(ROOT / "tests/programs/notebook.py"), "python3", START]
        kernel = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

        def run(cell: str) -> float:
            assert kernel.stdin and kernel.stdout
            print(cell, file=kernel.stdin, flush=True)
            printed = list(iter(kernel.stdout.readline, "done\n"))
            return float(printed[0]) if "cell(" in cell else 0

        def pair(cell: str, rival: str, is_fitted_first: bool) -> tuple[float, float]:
            """The extension is loaded before and after."""
            first = run(cell) if is_fitted_first else None
            run(UNFIT)
            theirs = run(rival.format(cell))
            run(FIT)
            return theirs, first or run(cell)

        run(FIT)
        pairs: dict[tuple[str, str], list[tuple[float, float]]] = {}
        for at in range(repeats):
            for name, cell in CELLS.items():
                with mpi_job():
                    beside = pair(cell, LIMIT, at % 2 == 0)
                    run(cell)
                pairs.setdefault((name, "beside MPI: `threadpool_limits(1)`"), []).append(beside)
                after = pair(cell, "{}", True)
                pairs.setdefault((name, "as that ends: no limit"), []).append(after)
                later = pair(cell, "{}", at % 2 == 0)
                pairs.setdefault((name, "the next cell: no limit"), []).append(later)
        kernel.communicate()
    rows = [
        [*key, *(spread(list(side), 2) for side in zip(*times, strict=True))]
        + [spread([theirs / ours for theirs, ours in times], 2)]
        for key, times in pairs.items()
    ]
    heading = ["cell", "rival", "its seconds", "ours", "its time over ours"]
    print_table("A cell after `%load_ext consolidator`", heading, rows)
    print(f"\nInstalling the wheel took {spread(installs, 1)} s.")


if __name__ == "__main__":
    main()
