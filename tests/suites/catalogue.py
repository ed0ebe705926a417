"""The suites of each form. A suite is a command that records outcomes, and exits 0 at its end."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from widths import Blas

HERE = Path(__file__).resolve().parent
#: As tests/support/install has them.
NUMPY_RELEASES = "1.26.4 2.0.2 2.1.3 2.2.1 2.3.5 2.4.6"
#: The modules of each package's own tests: for the short form, and those that the long form adds.
MODULES = {
    "numpy": (
        "linalg",
        "_core.tests.test_einsum polynomial matrixlib lib.tests.test_polynomial",
    ),
    "scipy": (
        "linalg.tests.test_decomp linalg.tests.test_matfuncs sparse.linalg._eigen.lobpcg",
        "linalg.tests.test_basic linalg.tests.test_blas linalg.tests.test_lapack"
        " linalg.tests.test_solvers linalg.tests.test_decomp_cholesky linalg.tests.test_decomp_lu"
        " sparse.linalg._eigen.arpack sparse.linalg._dsolve",
    ),
    "sklearn": (
        # The tests of k-means set limits, after which a BLAS may keep its width.
        "decomposition.tests.test_pca cluster.tests.test_k_means"
        " ensemble._hist_gradient_boosting.tests.test_histogram",
        "linear_model.tests.test_base decomposition.tests.test_truncated_svd"
        " gaussian_process.tests.test_gpr utils.tests.test_extmath",
    ),
}


@dataclass(frozen=True)
class Suite:
    name: str
    command: list[str]
    #: The BLAS whose width must change, if it has one that `fit` can reach.
    blas: Blas | None
    #: Its OpenMP must start narrow.
    openmp: bool = False
    #: Tests that may pass in one run and fail in the other, each with the reason. List only one
    #: that demands the same last digits twice, and only once it has been seen to differ.
    excused: dict[str, str] = field(default_factory=dict)


def script(python: Path | str, name: str, *arguments: str) -> list[str]:
    return [str(python), str(HERE / f"{name}.py"), *arguments]


def suites(form: str, target: Path) -> Iterator[Suite]:
    def python(environment: str) -> Path:
        return target / environment / "bin/python"

    for library in "blas", "lapack":
        command = script(sys.executable, "run_fortran", library, form)
        yield Suite(f"{library}-openblas", command, Blas.OPENBLAS)
    if form == "emulated":
        yield Suite(
            "numpy-debian", script(sys.executable, "check_numpy", "101", "0"), Blas.OPENBLAS
        )
        return
    command = script(python("mkl"), "run_fortran", "lapack", form, f"--mkl={target}/mkl/lib")
    yield Suite("lapack-mkl", command, Blas.MKL)

    seconds = "0.5" if form == "long" else "0.25"
    for release in NUMPY_RELEASES.split():
        command = script(python(f"numpy-{release}"), "check_numpy", "256", seconds)
        yield Suite(f"numpy-{release}", command, Blas.OPENBLAS)

    for package, (short, more) in MODULES.items():
        parts = short.split() + (more.split() if form == "long" else [])
        modules = [f"{package}.{part}" for part in parts]
        for environment, blas in ("wheels", Blas.OPENBLAS), ("mkl", Blas.MKL):
            command = script(python(environment), "run_pytest", *modules)
            narrow = package == "sklearn" and blas is Blas.OPENBLAS
            yield Suite(f"{package}-{blas.name.lower()}", command, blas, narrow)

    # PyTorch asks MKL for OpenMP's width, so nothing changes once it has started.
    yield Suite("torch-conda", script(python("conda"), "check_torch", seconds), None, True)
    if form == "long":
        yield Suite("torch-pypi", script(python("torch"), "check_torch", seconds), None, True)
