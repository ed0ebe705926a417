#!/usr/bin/env python3
"""Runs a shipped experiment in a form that takes minutes, and prints its figures as tables."""

import argparse
import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

from batch import BINARY, PROGRAMS, ROOT, install
from tables import print_table

# What each changes in its quick form, so that learning is a small part of a trial.
LONGER = {
    "thesis-stressors": ["--set", "TIME=10s"],
    "thesis-vms": ["--set", "SIZE=2"],
    "isolation": ["--set", "TIME=10"],
    "mitigations": ["--set", "TIME=3"],
    "two-guests": ["--set", "STEPS=10000"],
    "real-programs": ["--set", "SIZE=15"],
}
# The thesis's experiments name the signal gate, so they get this strategy too.
DEFAULT_GATE = '\n[[strategy]]\nname = "consolidator, default gate"\nuse = "consolidator"\n'
COLUMNS = {
    "speedup_over_linux": "speed against plain Linux",
    "score": "score",
    "performance_isolation": "performance isolation",
    "fault_isolation": "fault isolation",
}


def cell(figure: dict[str, Any] | None) -> str:
    """A figure that only one round gave has no spread, and is left out."""
    if not figure or figure["ci95"] is None:
        return ""
    return f"{figure['mean']:.2f} ±{figure['ci95']:.2f}"


def edited(name: str) -> Path:
    """A copy of the experiment's file, as it is run here."""
    home, copy = ROOT / "configs/experiments", PROGRAMS / f"{name}.toml"
    text = (home / f"{name}.toml").read_text().replace("$HERE", str(home))
    if name == "real-programs":
        text = text.replace('mixes = ["narrow"]\n', "")
    copy.write_text(text + DEFAULT_GATE * name.startswith("thesis"))
    return copy


def print_ranking(mixes: list[dict[str, Any]]) -> None:
    lines = []
    for mix in mixes:
        rows = [row for row in mix["rows"] if row["partition"] and row["score"]]
        truths = [row["true_throughput"]["mean"] for row in rows]
        chosen = max(rows, key=lambda row: float(row["score"]["mean"]))["true_throughput"]["mean"]
        figures = [mix["rank_correlation"], chosen, max(truths), min(truths)]
        cells = ["" if figure is None else f"{figure:.2f}" for figure in figures]
        lines.append([mix["name"], str(len(rows)), *cells])
    heading = ["mix", "partitions", "rank correlation", "of the top score", "best", "worst"]
    print_table("The score against true throughput", heading, lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LONGER)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.repeats < 2:
        parser.error("--repeats must be at least 2, so that each figure has a spread")
    install()
    guest, out = PROGRAMS / "guest", PROGRAMS / f"{options.name}-results"
    if not guest.exists() and options.name != "real-programs":
        subprocess.run([BINARY, "experiment", "guest", guest], check=True, capture_output=True)
    shutil.rmtree(out, ignore_errors=True)
    file = edited(options.name)
    flags = ["--quick", "--json", "--repeats", str(options.repeats), *LONGER[options.name]]
    argv: list[str | Path] = [BINARY, "experiment", "run", file, "--guest", guest, "--out", out]
    digest = json.loads(subprocess.check_output([*argv, *flags]))
    if options.name == "real-programs":
        return print_ranking(digest["mixes"])
    rows = [(mix["name"], row) for mix in digest["mixes"] for row in mix["rows"]]
    keys = [key for key in COLUMNS if any(cell(row[key]) for _, row in rows)]
    lines = [
        [mix, f"partition {row['partition']}" if row["partition"] else row["strategy"]]
        + [cell(row[key]) for key in keys]
        for mix, row in rows
    ]
    print_table(digest["verdict"], ["mix", "strategy", *(COLUMNS[key] for key in keys)], lines)


if __name__ == "__main__":
    main()
