"""Solves many small linear systems in a pool of processes. The argument is a seed."""

import sys
from multiprocessing import Pool

import numpy


def solve(seed):
    random = numpy.random.default_rng(seed)
    matrix = random.random((300, 300)) + 300 * numpy.eye(300)
    return sum(numpy.linalg.solve(matrix, random.random(300)).sum() for _ in range(40))


if __name__ == "__main__":
    first = int(sys.argv[1])
    with Pool() as pool:
        print(f"{sum(pool.map(solve, range(first, first + 32))):.3f}")
