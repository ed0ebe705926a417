"""A pool whose workers each use a runtime's own threads. Usage: pool.py SHAPE SIZE

POOL chooses the kind of pool, and WORKERS its size. The default is a process for each CPU.
"""

import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

Task = Callable[[], None]
WORKERS = int(os.environ.get("WORKERS", len(os.sched_getaffinity(0))))


def small_solves() -> None:
    rng = np.random.default_rng(0)
    matrix, rhs = rng.random((400, 400)), rng.random((400, 4))
    for _ in range(125):
        np.linalg.solve(matrix, rhs)


def large_products() -> None:
    matrix = np.random.default_rng(0).random((1500, 1500))
    for _ in range(int(sys.argv[2]) // 2):
        matrix @ matrix


def boosting() -> None:
    from sklearn.ensemble import HistGradientBoostingRegressor

    x = np.random.default_rng(0).random((4000, 20))
    HistGradientBoostingRegressor(max_iter=200).fit(x, x.sum(axis=1))


def run_all(tasks: list[Task]) -> None:
    kind = os.environ.get("POOL")
    if kind == "joblib":
        from joblib import Parallel, delayed

        Parallel(WORKERS)(delayed(task)() for task in tasks)
        return
    with (ThreadPoolExecutor if kind == "threads" else ProcessPoolExecutor)(WORKERS) as pool:
        for result in [pool.submit(task) for task in tasks]:
            result.result()


if __name__ == "__main__":
    shape, size = sys.argv[1], int(sys.argv[2])
    if shape == "even":
        run_all([small_solves] * (size // 4 * 2))
    elif shape == "tail":
        run_all([small_solves] * (size // 4) + [large_products])
    elif shape == "forked-openmp":
        # OpenMP is loaded before the workers are forked, and they inherit its width.
        import sklearn.ensemble  # noqa: F401

        run_all([boosting] * (size // 10 * 2))
    elif shape == "alternate":
        system = np.random.default_rng(0).random((4000, 4000))
        for _ in range(max(1, size // 16)):
            run_all([small_solves] * 8)
            np.linalg.solve(system, system[0])
    else:
        sys.exit(f"there is no shape {shape}")
