"""Does a fixed amount of work with one library. Usage: runtimes.py [refit-]LIBRARY UNITS"""

import ctypes
import multiprocessing
import os
import sys

import numpy as np


def onnx(units):
    import onnxruntime

    model, x = onnxruntime.InferenceSession("layers.onnx"), np.ones((96, 320), "f")
    for _ in range(units * 100):
        model.run(None, {"x0": x})


def network(width):
    from torch import nn

    return nn.Sequential(
        nn.Linear(width, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, width)
    )


def train(steps, rows=192, width=320):
    import torch

    model, x = network(width), torch.ones(rows, width)
    for _ in range(steps):
        model(x).square().sum().backward()


def torch(units):
    train(units * 4, 1024, 640)


def torch_pool(units):
    import torch  # noqa: F401

    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(train, [units * 6] * 8, chunksize=1)


def torch_loader(units):
    import torch

    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return units * 25

        def __getitem__(self, _):
            words = sorted(str(n * 7919 % 10007) for n in range(6000))
            return torch.full((192, 320), float(words.count("1")))

    model = network(320)
    for x in torch.utils.data.DataLoader(Rows(), batch_size=None, num_workers=2):
        model(x).square().sum().backward()


def jax(units):
    import jax

    step, x = jax.jit(lambda x: jax.numpy.tanh(x @ x / 400)), jax.numpy.ones((400, 400))
    for _ in range(units * 80):
        x = step(x).block_until_ready()


def numba(units):
    import numba

    @numba.njit(parallel=True)
    def smooth(x, y):
        for at in numba.prange(1, len(x) - 1):
            y[at] = np.sqrt(x[at - 1] + x[at + 1])

    x, y = np.ones(100_000), np.ones(100_000)
    for _ in range(units * 500):
        smooth(x, y)
        smooth(y, x)


def numexpr(units):
    import numexpr

    x = np.linspace(0, 1, 200_000)
    for _ in range(units * 80):
        numexpr.evaluate("sin(x) * exp(x)", {"x": x})


def opencv(units):
    import cv2

    image = np.random.default_rng(0).integers(0, 255, (900, 1200, 3), "uint8")
    for _ in range(units * 20):
        cv2.resize(
            cv2.GaussianBlur(image, (15, 15), 0), (1800, 1350), interpolation=cv2.INTER_CUBIC
        )


def lightgbm(units):
    from lightgbm import LGBMRegressor

    x = np.random.default_rng(0).random((20_000, 30))
    LGBMRegressor(n_estimators=units * 25, verbose=-1).fit(x, np.sin(x * 6).sum(axis=1))


def forest(units):
    from sklearn.ensemble import HistGradientBoostingRegressor

    x = np.random.default_rng(0).random((40_000, 40))
    model = HistGradientBoostingRegressor(max_iter=units * 10, early_stopping=False)
    model.fit(x, np.sin(x * 6).sum(axis=1))


def two_pools(units):
    """A BLAS and an OpenMP of one process, each of which spins through the other's turn."""
    library, x = ctypes.CDLL("./stencil.so"), np.ones((350, 350))
    words = (ctypes.c_char_p * 3)(b"", b"200", b"20")
    for _ in range(units * 50):
        x @ x
        library.main(3, words)


def refit(work, units):
    """As in a search for parameters: a pool does half of the work, and its parent the rest."""
    tasks = 2 * os.cpu_count()
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(work, [max(1, units // (2 * tasks))] * tasks, chunksize=1)
    work(units // 2)


name, units = sys.argv[1].replace("-", "_"), int(sys.argv[2])
if name.startswith("refit_"):
    refit(globals()[name.removeprefix("refit_")], units)
else:
    globals()[name](units)
