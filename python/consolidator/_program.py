"""Finds the program that came in this wheel, and asks it how to fit a process."""

from __future__ import annotations

import importlib.metadata
import json
import os
import subprocess
from typing import NamedTuple


class Settings(NamedTuple):
    # What a fitted program has in its environment.
    variables: dict[str, str]
    # The file of the library that does the fitting.
    library: str
    # How many CPUs can be kept busy.
    cpus: int | None


def path() -> str:
    """Its folder need not be on PATH, and another release may be."""
    for file in importlib.metadata.files("consolidator") or []:
        if file.name == "consolidator":
            return os.path.normpath(str(file.locate()))
    raise OSError("the program is missing from the package; install the wheel again")


def settings() -> Settings:
    """Raises OSError with the cause if nothing can be fitted here."""
    argv = [path(), "python-settings"]
    ran = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if not ran.stdout:
        raise OSError(ran.stderr.strip() or f"{argv[0]} ended with status {ran.returncode}")
    return Settings(**json.loads(ran.stdout))
