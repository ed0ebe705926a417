"""Runs checks of our own, for libraries and releases whose own tests are not run."""

import sys
import time
import traceback
from collections.abc import Callable

import outcomes


def run(checks: dict[str, Callable[[], object]], seconds: float) -> None:
    """Repeats each for so long, so that widths change under it. A failure fails the whole run."""
    failed = False
    for name, check in checks.items():
        end = time.monotonic() + seconds
        try:
            check()
            while time.monotonic() < end:
                check()
        except AssertionError:
            traceback.print_exc()
            failed = True
            outcomes.record(name, "failed")
        else:
            outcomes.record(name, "passed")
    sys.exit(failed)
