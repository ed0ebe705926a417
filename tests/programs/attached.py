"""Calls consolidator.fit() with NumPy loaded and busy, and checks its width in each situation."""

import multiprocessing
import os
import subprocess
import sys
import time

import consolidator
import numpy
import threadpoolctl

CPUS = len(os.sched_getaffinity(0))
MATRIX = numpy.arange(90_000.0).reshape(300, 300) % 7
PRODUCT = MATRIX @ MATRIX
# Its functions are looked up before fit() is called, as scikit-learn's are.
POOLS = threadpoolctl.ThreadpoolController()
POOLS.info()
# This getter is kept apart, so that the test's own reads are not taken for the program's.
BLAS = POOLS.lib_controllers[0].dynlib
WIDTH = next(function for name, function in vars(BLAS).items() if "get_num_threads" in name)


def work(seconds):
    """Gives the width after each product."""
    due = time.monotonic() + seconds
    while time.monotonic() < due:
        assert (MATRIX @ MATRIX == PRODUCT).all()
        yield WIDTH()


def reaches(width):
    assert width in work(60), f"it never had {width} threads"
    return True


def crowd():
    loop = "while kill -0 $PPID; do :; done"
    return [subprocess.Popen(["sh", "-c", loop]) for _ in range(CPUS)]


def end(processes):
    for process in processes:
        process.kill()
        process.wait()


def child_is_fitted():
    return "libconsolidator-fit" in subprocess.check_output(["cat", "/proc/self/maps"], text=True)


def environment():
    """scikit-learn sets some variables of its own."""
    return {name: value for name, value in os.environ.items() if not name.startswith("KMP_")}


before = environment()
assert not child_is_fitted()
load = crowd()
with consolidator.fit() as fitting:
    assert len(fitting.fitted) == 1 and not fitting.left_alone and child_is_fitted(), fitting
    reaches(1)
    with POOLS.limit(limits=1):
        end(load)
        assert set(work(1)) == {1}, "a limit was exceeded"
    reaches(CPUS)
    load = crowd()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(reaches, [1])
    reaches(1)
    with consolidator.fit():
        pass
    assert child_is_fitted()
    if "later" in sys.argv:
        import sklearn.cluster  # noqa: F401

        assert len(fitting.fitted) == 2 and "GNU OpenMP" in fitting.left_alone, fitting
assert set(work(0.5)) == {CPUS} and environment() == before and not child_is_fitted()
end(load)
POOLS.limit(limits=1)
assert "chosen" in " ".join(consolidator.fit().left_alone.values())
assert set(work(0.5)) == {1}
print("all as it should be")
