"""The file in which a suite lists its tests' outcomes, a line for each, as they end."""

import os
from collections import Counter
from pathlib import Path
from typing import Literal

VARIABLE = "SUITE_OUTCOMES"
Outcome = Literal["passed", "failed", "skipped"]


def record(test: str, outcome: Outcome) -> None:
    with open(os.environ[VARIABLE], "a") as file:
        print(outcome, test.encode("unicode_escape").decode(), file=file)


def read(path: Path) -> dict[str, str]:
    """Each test's outcome, in order. A name that comes again is numbered."""
    found: dict[str, str] = {}
    seen: Counter[str] = Counter()
    for line in path.read_text().splitlines():
        outcome, _, test = line.partition(" ")
        seen[test] += 1
        found[test if seen[test] == 1 else f"{test} #{seen[test]}"] = outcome
    return found
