"""Gangs that nobody registered: inside one job, and among the jobs of several users."""

import argparse
import os
import shlex
import subprocess
import time
from collections.abc import Callable

import finish
from batch import BINARY, Batch, Child
from fitting import one_after_another
from mixes import FIT_MIXES, Mix, together
from result import Result
from strategies import at_once, consolidator, one_thread, serial
from tables import print_table

Strategies = dict[str, Callable[[Batch], None]]
FIRST_UID = 70_001


def from_shells(batch: Batch) -> list[Child]:
    """Each job is started by another user, from a shell of theirs that has job control."""
    batch.scratch.chmod(0o1777)
    shells = []
    for uid, command in enumerate(batch.commands, FIRST_UID):
        become = ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
        shell = f"echo $$ >{batch.scratch}/shell{uid}; {command}"
        terminal = ["script", "-qec", f"bash --norc -ic {shlex.quote(shell)}", "/dev/null"]
        shells.append(batch.start([*become, *terminal], stdin=subprocess.PIPE))
    return shells


def wait_for(shells: list[Child]) -> None:
    for shell in shells:
        shell.wait()


def with_auto(batch: Batch) -> None:
    batch.start([str(BINARY), "auto", "--below", str(os.getpid())])
    wait_for(from_shells(batch))


def by_hand(batch: Batch) -> None:
    """The shells run under `script`, and so only the freezer can pause them."""
    batch.start([str(BINARY), "daemon", "--gate", "freezer"])
    while not (batch.scratch / "runtime/socket").exists():
        time.sleep(0.005)
    shells = from_shells(batch)
    for uid in range(FIRST_UID, FIRST_UID + len(shells)):
        file = batch.scratch / f"shell{uid}"
        while not (file.exists() and (pid := file.read_text().strip())):
            time.sleep(0.005)
        register = [str(BINARY), "register", f"user{uid}", "--pid", pid]
        subprocess.run(register, env=batch.env, check=True, capture_output=True)
    wait_for(shells)


def compare(
    title: str,
    mixes: dict[str, Mix],
    strategies: Strategies,
    options: argparse.Namespace,
    rates: dict[str, float],
) -> None:
    """The last strategy is ours."""
    results: dict[str, dict[str, list[Result]]]
    results = {mix: {name: [] for name in strategies} for mix in mixes}
    for repeat in range(options.repeats):
        for mix in mixes:
            for name in list(strategies)[:: -1 if repeat % 2 else 1]:
                if not (repeat and name in options.once):
                    result = finish.measure(mixes[mix], strategies[name], options, rates)
                    results[mix][name].append(result)
                    finish.note(repeat, mix, name, result)
    *rivals, us = strategies
    rows = [
        [mix, *(finish.cell(by[name], "last") for name in strategies)]
        + [finish.ratio(by, (name,), us) for name in rivals]
        for mix, by in results.items()
    ]
    print_table(title, ["case", *strategies, *(f"{name} over {us}" for name in rivals)], rows)


def inside(options: argparse.Namespace, rates: dict[str, float]) -> None:
    mixes = {name: FIT_MIXES[name] for name in ("pool", "pytest", "make")}
    strategies: Strategies = {
        "linux": at_once,
        "one-thread": one_thread,
        "serial": one_after_another,
        "run": consolidator,
    }
    compare("Seconds for one job with gangs inside", mixes, strategies, options, rates)


def users(options: argparse.Namespace, rates: dict[str, float]) -> None:
    if os.geteuid() != 0:
        print("\nThe part users is left out, since it needs root.")
        return
    strategies: Strategies = {
        "linux": lambda batch: wait_for(from_shells(batch)),
        "serial": serial,
        "by hand": by_hand,
        "auto": with_auto,
    }
    mixes = {"lammps, gromacs, numpy": together("lammps gromacs numpy")}
    compare("Seconds to the last finish of three users", mixes, strategies, options, rates)
