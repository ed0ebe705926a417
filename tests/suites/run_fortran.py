"""Runs Debian's builds of the reference BLAS's and LAPACK's testers, and records their outcomes.

Their own input files have matrices too small for threads. Ours go up to the largest that the
testers' arrays hold, which is 65 rows for BLAS and 132 for LAPACK."""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import outcomes

TESTERS = Path("/usr/lib") / str(sysconfig.get_config_var("MULTIARCH"))
#: Each path of the linear solvers' tester, and its number of kinds of matrix.
PATHS = {
    "GE": 11,
    "PO": 9,
    "PS": 9,
    "PP": 9,
    "SY": 10,
    "TR": 18,
    "QR": 8,
    "LQ": 8,
    "QP": 6,
    "LS": 6,
}
PASSED = re.compile(
    r"All tests for (\w+(?: routines| drivers)?) +passed the threshold \( *[1-9]"
    r"|(\w+) +PASSED THE COMPUTATIONAL TESTS"
)
FAILED = re.compile(r"(\w+(?: drivers)?) *: +\d+ out of +\d+ tests failed|\*\*\*+ (.*)")
#: A tester, and the lines of its input.
Job = tuple[str, list[str]]


def counted(values: list[int]) -> list[str]:
    return [str(len(values)), " ".join(map(str, values))]


def blas(precision: str, level: int, sizes: list[int]) -> Job:
    real = precision in "sd"
    if level == 3:
        routines = "GEMM SYMM TRMM TRSM SYRK SYR2K" + ("" if real else " HEMM HERK HER2K")
        shapes = counted(sizes)
    else:
        routines = "GEMV GBMV TRMV TBMV TPMV TRSV TBSV TPSV "
        routines += "SYMV SBMV SPMV GER SYR SPR" if real else "HEMV HBMV HPMV GERC GERU HER HPR"
        shapes = [*counted(sizes), *counted([3, 20]), *counted([1, -2])]
    alpha, beta = ("0.7", "1.3") if real else ("(0.7,-0.9)", "(1.3,-1.1)")
    # The summary's file and unit, no snapshots, no stop at a failure, and no bad arguments.
    lines = ["'summary'", "6", "'snapshots'", "-1", "F", "F", "F", "16.0", *shapes]
    lines += ["1", alpha, "1", beta]
    lines += [f"{precision.upper() + routine:<6} T" for routine in routines.split()]
    return f"blas/xblat{level}{precision}", lines


def solvers(precision: str, sizes: list[int], paths: list[str], brief: bool = False) -> Job:
    """`brief` takes one dense matrix, with two right-hand sides, and leaves out the drivers."""
    # Rows, columns, right-hand sides, the block size and its crossover, and the rank in percent.
    lines = ["Solvers", *counted(sizes), *counted(sizes), *counted([2 if brief else 16])]
    lines += [*counted([32]), "1", *counted([50]), "30.0", "T", "F" if brief else "T", "F"]
    for path in paths:
        name = precision.upper() + path
        # Complex symmetric matrices have one more kind.
        kinds = PATHS[path] + (name in ("CSY", "ZSY"))
        lines += [f"{name} 1", "4"] if brief else [f"{name} {kinds}"]
    return f"lapack/xlintst{precision}", lines


def eigenproblems(precision: str, sizes: list[int]) -> Iterator[Job]:
    """Of dense matrices, with an even spectrum (kind 8) or random entries (13).

    At these sizes, rounding alone takes some ratios past the usual threshold of 50, and much
    further if eigenvalues are clustered. A lost or repeated part of a sum gives far more than 500.
    The nonsymmetric tests are left out, since they want the same digits from two calls."""
    tester = f"lapack/xeigtst{precision}"
    blocks = [*counted([32]), "2", "1"]
    # The threshold, routines and drivers but no bad arguments, and a fixed seed.
    rest = ["500.0", "T", "T", "F", "1"]
    yield tester, ["SEP", *counted(sizes), *blocks, *rest, "SEP 2", "8 13"]
    columns = counted(sizes[::-1])[1]
    yield tester, ["SVD", *counted(sizes), columns, *blocks, "2", *rest, "SVD 2", "8 13"]


def jobs(library: str, form: str) -> Iterator[Job]:
    match library, form:
        case "blas", "emulated":
            yield blas("d", 3, [65])
        case "lapack", "emulated":
            # Emulated CPUs take turns, so each call that uses threads takes about 0.1 s.
            yield solvers("d", [101], ["GE", "QR"], brief=True)
        case "blas", _:
            for precision in "sdcz" if form == "long" else "dz":
                yield blas(precision, 3, [31, 48, 57, 63, 64, 65])
                yield blas(precision, 2, [31, 48, 57, 63, 64, 65])
        case "lapack", "short":
            yield solvers("d", [101, 132], list(PATHS))
            yield solvers("z", [132], ["GE", "PO", "QR"])
            yield from eigenproblems("d", [101, 132])
        case _:
            for precision in "sdcz":
                yield solvers(precision, [101, 132], list(PATHS))
                yield from eigenproblems(precision, [101, 132])


def run(tester: str, lines: list[str]) -> None:
    summary = Path("summary")
    summary.write_text("")
    text = "\n".join(lines) + "\n"
    done = subprocess.run([TESTERS / tester], input=text, stdout=subprocess.PIPE, text=True)
    report = done.stdout + summary.read_text()
    print(report, flush=True)
    tests = 0
    for line in report.splitlines():
        if match := PASSED.search(line) or FAILED.search(line):
            tests += 1
            outcome: outcomes.Outcome = "passed" if match.re is PASSED else "failed"
            name = " ".join((match[1] or match[2]).removesuffix(" routines").split())
            outcomes.record(f"{tester} {name}", outcome)
    # A tester that gives up, as on bad input, still exits with 0.
    if done.returncode != 0 or tests == 0 or "end of tests" not in report.lower():
        sys.exit(f"{tester} did not finish its tests; its status is {done.returncode}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["blas", "lapack"])
    parser.add_argument("form", choices=["short", "long", "emulated"])
    parser.add_argument("--mkl", help="its directory, to use it instead of the system's libraries")
    options = parser.parse_args()
    if options.mkl:
        # GNU Fortran returns complex numbers in another way than Intel's does.
        os.environ.update(LD_LIBRARY_PATH=options.mkl, MKL_INTERFACE_LAYER="GNU,LP64")
        # With AVX-512, MKL's DSYTRI2 wants more workspace than the tester gives it.
        os.environ.update(MKL_ENABLE_INSTRUCTIONS="AVX2")
    for tester, lines in jobs(options.library, options.form):
        run(tester, lines)


if __name__ == "__main__":
    main()
