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


def shipped(name: str) -> str:
    home = ROOT / "configs/experiments"
    return (home / f"{name}.toml").read_text().replace("$HERE", str(home))


def run(name: str, text: str, repeats: int, flags: list[str]) -> Any:
    """Runs the quick form of the experiment that has this text, and returns its digest."""
    file, out = PROGRAMS / f"{name}.toml", PROGRAMS / f"{name}-results"
    file.write_text(text)
    shutil.rmtree(out, ignore_errors=True)
    argv: list[str | Path] = [BINARY, "experiment", "run", file, "--out", out, "--quick", "--json"]
    return json.loads(subprocess.check_output([*argv, "--repeats", str(repeats), *flags]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LONGER)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    if options.repeats < 2:
        parser.error("--repeats must be at least 2, so that each figure has a spread")
    install()
    name, guest = options.name, PROGRAMS / "guest"
    if not guest.exists():
        subprocess.run([BINARY, "experiment", "guest", guest], check=True, capture_output=True)
    text = shipped(name) + DEFAULT_GATE * name.startswith("thesis")
    digest = run(name, text, options.repeats, ["--guest", str(guest), *LONGER[name]])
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
