"""Uses the library that the first argument names, and prints whether its results are right.

With a second argument, it goes on using it until a file of that name exists.
"""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np

RANDOM = np.random.default_rng(0)
X, MATRIX = RANDOM.random((2000, 10)), RANDOM.random((300, 300)) + 300 * np.eye(300)
Y = X.sum(axis=1)


def numpy():
    return np.allclose(MATRIX @ np.linalg.solve(MATRIX, MATRIX), MATRIX)


def scipy():
    from scipy import linalg

    return numpy() and np.allclose(np.matmul(*linalg.qr(MATRIX)), MATRIX)


def learns(model):
    return model.fit(X, Y).score(X, Y) > 0.8


def sklearn():
    from sklearn.cluster import KMeans
    from sklearn.ensemble import HistGradientBoostingRegressor

    return KMeans(3, n_init=1).fit(X).inertia_ > 0 and learns(HistGradientBoostingRegressor())


def xgboost():
    from xgboost import XGBRegressor

    return learns(XGBRegressor(n_estimators=20))


def lightgbm():
    from lightgbm import Dataset, train

    model = train({"verbose": -1}, Dataset(X, Y), 30)
    return np.corrcoef(model.predict(X), Y)[0, 1] > 0.8


def torch():
    import torch

    ones = torch.ones(300, 300)
    return bool((ones @ ones).relu().sum() == 300**3)


def repeat(work):
    good = work()
    while len(sys.argv) > 2 and not os.path.exists(sys.argv[2]):
        good = good and work()
    return good


def in_workers(way):
    if way == "joblib":
        from joblib import Parallel, delayed

        return all(Parallel(2)(delayed(repeat)(numpy) for _ in range(2)))
    count = os.cpu_count()
    context = way != "threads" and multiprocessing.get_context(way)
    with ProcessPoolExecutor(count, context) if context else ThreadPoolExecutor(count) as pool:
        return all(pool.map(repeat, [numpy] * count))


if __name__ == "__main__":
    name = sys.argv[1]
    print(repeat(globals()[name]) if name in globals() else in_workers(name))
