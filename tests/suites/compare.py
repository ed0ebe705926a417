#!/usr/bin/env python3
"""Runs test suites plainly, and under `fit` while load comes and goes, and compares each test's
outcome. It fails if one differs, if a run crashes or hangs, or if `fit` changed no width.

It needs two CPUs that are otherwise idle, and what `tests/support/install` installs."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import catalogue
import runs
from verdict import judge

ROOT = Path(__file__).resolve().parent.parent.parent
ROW = "{:<17}{:>7}{:>8}{:>8}{:>9}{:>11}{:>9}{:>9}  {:<17}{:>9}{:>10}"
HEADS = "suite tests passed failed skipped differing excused changes widths plain_s fitted_s"
MOST_SHOWN = 20


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("binary", type=Path, help="the consolidator program")
    add("form", choices=["short", "long", "emulated"])
    add("suites", nargs="*", help="only these suites")
    add("--seed", type=int, default=1, help="of the load (default: 1)")
    add("--widths", type=int, default=2, help="how many each BLAS must take (default: 2)")
    add("--limit", type=float, default=600, help="the seconds that a run may take (default: 600)")
    add("--peer", type=Path, help="tests/programs/blas.c, if it is built already")
    add("--keep", type=Path, help="a new directory in which to leave each run's files")
    target = os.environ.get("CARGO_TARGET_DIR", ROOT / "target")
    add("--target", type=Path, default=target, help="where the environments are installed")
    return parser.parse_intermixed_args()


def chosen(options: argparse.Namespace) -> list[catalogue.Suite]:
    known = {
        suite.name: suite for suite in catalogue.suites(options.form, options.target.resolve())
    }
    for name in options.suites or known:
        if name not in known:
            sys.exit(f"the {options.form} form has no suite {name}; it has {', '.join(known)}")
        if not Path(program := known[name].command[0]).exists():
            sys.exit(f"{name} needs {program}; run `tests/support/install tools true long`")
    return [known[name] for name in options.suites or known]


def build_peer(directory: Path) -> Path:
    peer = directory / "peer"
    source = ROOT / "tests/programs/blas.c"
    subprocess.run(["gcc", "-O2", "-pthread", source, "-ldl", "-o", peer], check=True)
    return peer


def compare(suite: catalogue.Suite, setup: runs.Setup, least_widths: int, directory: Path) -> bool:
    """Prints the suite's row, whose counts are those under `fit`, and anything that is wrong."""
    plain = runs.plain(suite, setup, directory / "plain")
    fitted, widths = runs.fitted(suite, setup, directory / "fitted")
    verdict = judge(suite, plain, fitted, widths, least_widths)
    counts = Counter(fitted.outcomes.values())
    used = ",".join(map(str, sorted(widths.used))) + " narrow OpenMP" * widths.narrow_openmp
    cells = [suite.name, counts.total(), counts["passed"], counts["failed"], counts["skipped"]]
    cells += [len(verdict.differing), len(verdict.excused), widths.changes, used.strip()]
    print(ROW.format(*cells, f"{plain.seconds:.1f}", f"{fitted.seconds:.1f}"))
    for line in verdict.excused:
        print(f"  excused: {line}")
    for line in verdict.faults + verdict.differing[:MOST_SHOWN]:
        print(f"  FAILED: {line}")
    if not verdict.good:
        for name, run in ("plain", plain), ("fitted", fitted):
            print(f"  The end of the {name} run's output:")
            print("".join(f"    {line}\n" for line in run.output.splitlines()[-40:]), end="")
    sys.stdout.flush()
    return verdict.good


def main() -> None:
    options = arguments()
    suites = chosen(options)
    if len(os.sched_getaffinity(0)) < 2:
        sys.exit("no width can change on one CPU")
    # As an exception, so that the runs' processes are ended.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory() as temporary:
        directory = (options.keep or Path(temporary)).resolve()
        peer = options.peer or build_peer(Path(temporary))
        slowness = 8 if options.form == "emulated" else 1
        setup = runs.Setup(
            options.binary.resolve(), peer.resolve(), options.seed, slowness, options.limit
        )
        print(ROW.format(*HEADS.split()), flush=True)
        bad = [s.name for s in suites if not compare(s, setup, options.widths, directory / s.name)]
    if bad:
        sys.exit(f"FAILED with seed {options.seed}: {' '.join(bad)}")
    print("Every suite gave the same outcomes under fit.")


if __name__ == "__main__":
    main()
