#!/usr/bin/env python3
"""Measures the current build, and rewrites the tables of docs/benchmarks.md and their plots.

Run it as root, on an idle machine. The headline tables take under an hour.
"""

import argparse
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path

from batch import CPUS, PROGRAMS, ROOT, install

PAGE = ROOT / "docs/benchmarks.md"
SPINNING = "2-lammps-literal 2-gromacs 2-numpy llvm-mkl 2-mpich"
CASES = "pool pytest make quota-numpy tail late-arrivals alternate"
BENCH = "benches/bench.py --seconds 4 --limit 3.5 --parts"
# By the name that marks its place in the page: the command that prints a block of tables.
HEADLINE = {
    "score": "benches/score.py --rivals serial no-spin linux --minutes 8",
    "score-fit": "benches/score.py --ours fitted --rivals serial no-spin one-thread --minutes 18",
    "fit": f"{BENCH} fit --cases {CASES}",
}
REST = {
    "score-user": "benches/score.py --ours no-perf --rivals no-spin --minutes 3 "
    f"--cases {SPINNING}",
    "compare": "benches/verdicts.py winners unhelped --every 6",
    "intervals": "benches/verdicts.py intervals",
    "dry-run": "benches/verdicts.py dry-run",
    "gains": "benches/bench.py --seconds 4 --limit 3 --parts finish "
    "--mixes 2-static beside-hog --strategies serial consolidator",
    "notebook": "benches/notebook.py --repeats 4",
    "sweep": f"{BENCH} sweep",
    "users": "benches/bench.py --seconds 3 --limit 3.5 --parts users --once linux one-thread",
    "nodes": "benches/nodes.py --seconds 9 --limit 2.5",
    "stressors": "benches/papers.py thesis-stressors",
    "vms": "benches/papers.py thesis-vms",
    "isolation": "benches/papers.py isolation",
    "mitigations": "benches/papers.py mitigations",
    "guests": "benches/papers.py two-guests",
    "services": "benches/latency.py --day 12 --repeats 4",
    "slurm": "benches/slurm.py --seconds 4 --limit 3 --mixes 4-barrier",
    "meter": "benches/bench.py --seconds 3 --parts meter",
    "ranking": "benches/ranking.py --repeats 2",
    "other-batches": "benches/bench.py --seconds 3 --limit 3 --parts finish "
    "--mixes phase-change beside-hog long-then-short "
    "--strategies linux serial consolidator no-perf",
    "runner": "benches/bench.py --seconds 2 --parts trivial urgent",
    "piped": "benches/bench.py --repeats 2 --parts piped",
    "starts": "benches/bench.py --parts starts",
    "watching": f"{BENCH} watching bystanders",
    "overhead": f"{BENCH} overhead --loads '4 barrier' '160 barrier'",
    "sampling": "benches/bench.py --seconds 1 --parts sampling",
    "shuffle": "benches/shuffle.py --repeats 15",
    "checkpoints": "cargo bench --quiet -p writetrace --bench checkpoints",
}


def origin() -> str:
    """The commit is the last that changed the product."""

    def git(*arguments: str) -> str:
        product = ["--", "crates", "Cargo.toml", "Cargo.lock"]
        return subprocess.check_output(["git", *arguments, *product], cwd=ROOT, text=True).strip()

    if git("status", "--porcelain"):
        sys.exit("the product has changes that are not committed; commit them first")
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = names[0] if names else platform.machine()
    kernel = platform.release().split("-")[0]
    commit = git("log", "-1", "--format=%h")
    return f"Commit `{commit}`, on {len(CPUS)} CPUs of {processor}, with Linux {kernel}."


def replace(name: str, text: str) -> None:
    before, start, rest = PAGE.read_text().partition(f"<!-- {name} -->\n")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        sys.exit(f"{PAGE} has no place for {name}; its tables are:\n{text}")
    PAGE.write_text(f"{before}{start}\n{text}\n\n{end}{after}")


def main() -> None:
    everything = HEADLINE | REST
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--long", action="store_true", help="measure the other tables instead")
    parser.add_argument("--only", nargs="+", choices=everything, help="measure only these")
    options = parser.parse_args()
    stamp, failed = origin(), []
    install()
    names = options.only or list(REST if options.long else HEADLINE)
    for name in names:
        command = everything[name]
        ran = subprocess.run(shlex.split(command), cwd=ROOT, stdout=subprocess.PIPE, text=True)
        if ran.returncode:
            failed.append(name)
        else:
            replace(name, f"    {command}\n\n{stamp}\n\n{ran.stdout.strip()}")
    if failed:
        sys.exit(f"these failed, and keep their old tables: {' '.join(failed)}")
    if {"fit", "score"} & set(names):
        plot = [ROOT / "benches/plot.py", PAGE, ROOT / "docs/plots/headline.svg"]
        subprocess.run([PROGRAMS / "venv/bin/python", *plot], check=True)


if __name__ == "__main__":
    main()
