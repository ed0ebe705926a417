"""Runs installed packages' own tests, and records their outcomes. Its arguments are pytest's."""

import importlib
import sys
from typing import Any

import outcomes
import pytest


class Recorder:
    """A test fails if its setup, call or teardown does. An expected failure counts as skipped."""

    def __init__(self) -> None:
        self.stages: set[str] = set()

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.stages.add(report.outcome)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        worst: outcomes.Outcome = "skipped" if "skipped" in self.stages else "passed"
        outcomes.record(nodeid, "failed" if "failed" in self.stages else worst)
        self.stages.clear()


def main() -> None:
    arguments = sys.argv[1:]
    if any(argument.startswith("sklearn") for argument in arguments):
        # It asks for a count for the whole session, which would leave `fit` nothing to change.
        settings = vars(importlib.import_module("sklearn.conftest"))
        settings["threadpool_limits"] = lambda *_, **__: None
    # From this root, a test's name is its path in its package, wherever that is installed.
    root = pytest.__path__[0] + "/.."
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-p", "no:xdist"]
    options += ["--rootdir", root, "-m", "not slow", "--pyargs"]
    status = pytest.main([*options, *arguments], plugins=[Recorder()])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else int(status))


if __name__ == "__main__":
    main()
