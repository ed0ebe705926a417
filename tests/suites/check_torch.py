"""Checks PyTorch against NumPy and known answers. Usage: check_torch.py SECONDS_A_CHECK

Its packages have no test suite, and its operators' sample inputs are too small for threads."""

import sys

import checks
import numpy as np  # type: ignore[import-not-found]
import torch  # type: ignore[import-not-found]

ROWS = 320
# Sums of small whole numbers are exact in any order, and NumPy multiplies them without BLAS.
WHOLE = np.random.default_rng(1).integers(-9, 10, (ROWS, ROWS))
GRAM = WHOLE @ WHOLE.T
TENSOR = torch.tensor(WHOLE, dtype=torch.float64)
DEFINITE = torch.tensor(GRAM + ROWS * np.eye(ROWS))


def close(found: object, wanted: object) -> None:
    np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), rtol=1e-9, atol=1e-7)


def products() -> None:
    close(TENSOR @ TENSOR.T, GRAM)
    batch = TENSOR.float().expand(4, ROWS, ROWS)
    close(torch.bmm(batch, batch.mT)[3], GRAM)


def reductions() -> None:
    close(TENSOR.sum(), WHOLE.sum())
    close(TENSOR.var(0), WHOLE.var(0, ddof=1))
    close(TENSOR.cumsum(1), WHOLE.cumsum(1))
    close(TENSOR.sort(1).values, np.sort(WHOLE, 1))
    close(TENSOR.logsumexp(1), np.log(np.exp(WHOLE).sum(1)))


def convolution() -> None:
    images, kernel = TENSOR.float().expand(4, 1, ROWS, ROWS), TENSOR[None, None, :3, :3].float()
    windows = np.lib.stride_tricks.sliding_window_view(WHOLE, (3, 3))
    wanted = np.einsum("ijkl,kl->ij", windows, WHOLE[:3, :3])
    close(torch.nn.functional.conv2d(images, kernel)[3, 0], wanted)


def gradient() -> None:
    weights = TENSOR.T.clone().requires_grad_()
    ((TENSOR @ weights) * TENSOR).sum().backward()
    close(weights.grad, WHOLE.T @ WHOLE)


def solve() -> None:
    close(torch.linalg.solve(DEFINITE, DEFINITE @ TENSOR), WHOLE)


def decompositions() -> None:
    values, vectors = torch.linalg.eigh(DEFINITE)
    close(vectors * values @ vectors.T, DEFINITE)
    close(torch.linalg.svdvals(TENSOR).flip(0) ** 2 + ROWS, values)
    close(torch.matmul(*torch.linalg.qr(TENSOR)), WHOLE)


if __name__ == "__main__":
    every = products, reductions, convolution, gradient, solve, decompositions
    checks.run({check.__name__: check for check in every}, float(sys.argv[1]))
