"""`auto`, on the jobs of several users who register nothing."""

import argparse
import os
import shlex
import subprocess
import time
from collections.abc import Callable

import finish
from batch import BINARY, Batch, Child
from mixes import together
from result import Result
from rounds import interleave
from strategies import one_thread, serial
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
    batch.start([str(BINARY), "daemon"])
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


def users(options: argparse.Namespace, rates: dict[str, float]) -> None:
    if os.geteuid() != 0:
        print("\nThe part users is left out, since it needs root.")
        return
    strategies: Strategies = {
        "linux": lambda batch: wait_for(from_shells(batch)),
        "serial": serial,
        "one-thread": one_thread,
        "by hand": by_hand,
        "auto": with_auto,
    }
    mix = together("lammps gromacs numpy")

    def run(_case: str, name: str) -> Result:
        return finish.measure(mix, strategies[name], options, rates)

    (by,) = interleave(options.repeats, {"users": list(strategies)}, run, options.once).values()
    rows = [[name, finish.cell(by[name], "last"), finish.ratio(by, (name,), "auto")] for name in by]
    print_table("Three users' jobs", ["strategy", "seconds", "over `auto`"], rows)
