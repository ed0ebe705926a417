#!/usr/bin/env python3
"""Times a release build from nothing, of this commit and of another, in turn."""

import argparse
import os
import subprocess
import tempfile
import time

from batch import ROOT
from tables import print_table, spread


def seconds_to_build(commit: str) -> float:
    """Downloads are not timed."""
    env = {
        name: value for name, value in os.environ.items() if not name.startswith("CARGO_PROFILE")
    }
    with tempfile.TemporaryDirectory(prefix="build") as tree:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
        subprocess.run(["cargo", "fetch", "--quiet", "--locked"], cwd=tree, check=True)
        build = ["cargo", "build", "--quiet", "--release", "--locked", "--target-dir=target"]
        began = time.monotonic()
        subprocess.run(build, cwd=tree, env=env, check=True)
        return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("against", help="the other commit")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    times: dict[str, list[float]] = {options.against: [], "HEAD": []}
    for at in range(options.rounds):
        for commit in list(times)[:: -1 if at % 2 else 1]:
            times[commit].append(seconds_to_build(commit))
    theirs, ours = times.values()
    parts = [new / old for old, new in zip(theirs, ours, strict=True)]
    row = [spread(theirs, 0), spread(ours, 0), spread(parts, 2)]
    print_table("Seconds to build", [options.against, "this commit", "ours over its"], [row])


if __name__ == "__main__":
    main()
