"""Fits the thread pools of a running Python process to the CPUs that are free.

Importing this changes nothing. Call `fit()`, or in a notebook, `%load_ext consolidator`.
"""

from __future__ import annotations

import sys

from ._fitting import Fitting, fit

__all__ = ["Fitting", "fit"]

_extension: list[Fitting] = []


def load_ipython_extension(_shell: object) -> None:
    """What `%load_ext consolidator` calls."""
    _extension.append(fit())
    print(_extension[-1], file=sys.stderr)


def unload_ipython_extension(_shell: object) -> None:
    """What `%unload_ext consolidator` calls."""
    while _extension:
        _extension.pop().undo()
