"""Works with each library that its arguments name, and prints how many threads did most of that.

Each library chooses its own width. ONNX Runtime needs what benches/workloads/make_models.py writes.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

SECONDS = float(os.environ.get("SECONDS_EACH", "0.4"))
SQUARE = np.ones((500, 500), "f")


def numpy():
    return lambda: SQUARE @ SQUARE


def onnx():
    import onnxruntime

    model = onnxruntime.InferenceSession("layers.onnx")
    return lambda: model.run(None, {"x0": np.ones((96, 320), "f")})


def jax():
    import jax

    step, x = jax.jit(lambda x: x @ x), jax.numpy.ones((700, 700))
    return lambda: step(x).block_until_ready()


def numba():
    import numba

    @numba.njit(parallel=True)
    def roots(x):
        for at in numba.prange(len(x)):
            x[at] = np.sqrt(x[at] + 1)

    x = np.ones(2_000_000)
    return lambda: roots(x)


def numexpr():
    import numexpr

    x = np.ones(1_000_000)
    return lambda: numexpr.evaluate("sin(x) * exp(x)", {"x": x}, out=np.empty_like(x))


def opencv():
    import cv2

    image = np.ones((1200, 1200, 3), "uint8")
    return lambda: cv2.bilateralFilter(image, 5, 9, 9)


def lightgbm(**settings):
    from lightgbm import LGBMRegressor

    x = np.random.default_rng(0).random((5000, 40))
    model = LGBMRegressor(n_estimators=20, verbose=-1, force_col_wise=True, **settings)
    return lambda: model.fit(x, x.sum(axis=1))


def lightgbm_asked():
    return lightgbm(n_jobs=2)


def torch():
    import torch

    x = torch.ones(500, 500)
    return lambda: (x @ x).exp()


def tensorflow():
    import tensorflow

    x = tensorflow.ones((900, 900))
    return lambda: (x @ x).numpy()


def times():
    """Without the thread that `fit` adds, whose looks are slow on an emulated machine."""
    tasks = Path("/proc/self/task").iterdir()
    tasks = [task for task in tasks if (task / "comm").read_text() != "cons-fit\n"]
    return {task.name: int((task / "schedstat").read_text().split()[0]) for task in tasks}


def busy_threads(work):
    """The fewest threads that account for five sixths of the CPU time."""
    work()
    before, end = times(), time.monotonic() + SECONDS
    while time.monotonic() < end:
        work()
    spent = sorted((now - before.get(tid, 0) for tid, now in times().items()), reverse=True)
    return int(np.searchsorted(np.cumsum(spent), sum(spent) * 5 / 6)) + 1


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(name, busy_threads(globals()[name]()), flush=True)
