"""Checks a release of NumPy against known answers. Usage: check_numpy.py ROWS SECONDS_A_CHECK"""

import multiprocessing
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import checks
import numpy as np  # type: ignore[import-not-found]
import threadpoolctl  # type: ignore[import-not-found]

ROWS = int(sys.argv[1])
CPUS = len(os.sched_getaffinity(0))
RANGE = np.arange(1.0, ROWS + 1)
# A reflection is orthogonal, so this dense matrix has RANGE as its eigenvalues. `einsum` and these
# sums do not call BLAS.
MIRROR = np.eye(ROWS) - 2 * np.outer(RANGE, RANGE) / (RANGE * RANGE).sum()
MATRIX = np.einsum("ik,jk->ij", MIRROR * RANGE, MIRROR)
# Sums of small whole numbers are exact in any order.
WHOLE = np.random.default_rng(1).integers(-9, 10, (ROWS, ROWS))
SQUARE = np.einsum("ik,kj->ij", WHOLE, WHOLE)


def close(found: object, wanted: object) -> None:
    error = np.abs(np.subtract(found, wanted)).max()
    assert error < 1e-8, f"wrong by {error}"


def product(kind: str = "float64") -> None:
    matrix = WHOLE.astype(kind)
    close(matrix @ matrix, SQUARE)
    close(matrix @ matrix[:, 0].copy(), SQUARE[:, 0])


def solve() -> None:
    close(np.linalg.solve(MATRIX, MIRROR * RANGE), MIRROR)


def cholesky() -> None:
    lower = np.linalg.cholesky(MATRIX)
    close(lower @ lower.T, MATRIX)


def eigh() -> None:
    values, vectors = np.linalg.eigh(MATRIX)
    close(values, RANGE)
    close(np.abs(vectors), np.abs(MIRROR))


def svd() -> None:
    left, values, right = np.linalg.svd(MATRIX)
    close(values, RANGE[::-1])
    close(left * values @ right, MATRIX)


def threads() -> None:
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(product, ["float64"] * 4))


def fork_pool() -> None:
    with multiprocessing.get_context("fork").Pool(2) as pool:
        # A worker that crashes would be waited for without end.
        pool.map_async(product, ["float64"] * 4).get(timeout=120)
    product()


def limit(count: int) -> None:
    with threadpoolctl.threadpool_limits(count, user_api="blas"):
        product()
        solve()
        pools = threadpoolctl.threadpool_info()
        assert [pool["num_threads"] for pool in pools] == [count], pools
    product()


if __name__ == "__main__":
    checks.run(
        {
            "product": product,
            "complex product": partial(product, "complex64"),
            "solve": solve,
            "cholesky": cholesky,
            "eigh": eigh,
            "svd": svd,
            "threads": threads,
            "fork pool": fork_pool,
            # Some releases crash by themselves with more than this.
            "limit above the CPUs": partial(limit, CPUS + 1),
            "limit below the CPUs": partial(limit, CPUS - 1),
        },
        float(sys.argv[2]),
    )
