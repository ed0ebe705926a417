"""`pytest --fit`. Without that flag, this does nothing."""

from __future__ import annotations

import os

import pytest

from ._fitting import Fitting, fit

_fittings: list[Fitting] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("consolidator").addoption(
        "--fit",
        action="store_true",
        dest="consolidator_fit",
        help="fit the workers' thread pools to the free CPUs, and size -n auto",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    if early_config.known_args_namespace.consolidator_fit:
        _fittings.append(fit())
        early_config.add_cleanup(lambda: _fittings.pop().undo())


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_xdist_auto_num_workers() -> int | None:
    is_chosen = "PYTEST_XDIST_AUTO_NUM_WORKERS" in os.environ
    return _fittings[-1].cpus if _fittings and not is_chosen else None


def pytest_report_header() -> list[str]:
    return [repr(fitting) for fitting in _fittings[-1:]]
