"""Load that comes and goes, of both kinds that `fit` tells apart: peers, and outside load."""

import os
import random
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

#: A command that starts with this dies with us, even if we are killed while it is stopped.
MORTAL = ["setpriv", "--pdeathsig", "KILL"]
MOST_PEERS = 3
LOOP = ": >loop.$$; while :; do :; done"


@dataclass(frozen=True)
class Phase:
    peers: int
    loops: int
    seconds: float


def phases(seed: int, peers: int, loops: int) -> Iterator[Phase]:
    """For ever, each phase with another load than the last."""
    choices = random.Random(seed)
    last = Phase(0, 0, 0)
    while True:
        if last.peers == last.loops == 0 and choices.random() < 0.2:
            # Outside load counts only once it has lasted 0.2 s.
            last = Phase(0, choices.randint(1, loops), choices.uniform(0.3, 0.5))
        else:
            counts = [0] if last.loops else [n for n in range(peers + 1) if n != last.peers]
            count = choices.choice(counts)
            last = Phase(count, 0, choices.uniform(0.06, 0.15 if count else 0.3))
        yield last


@dataclass
class Load:
    peers: list[subprocess.Popen[bytes]]
    loops: list[subprocess.Popen[bytes]]

    def set(self, peers: int, loops: int) -> None:
        """Lets so many of each kind run, and stops the others."""
        for processes, running in (self.peers, peers), (self.loops, loops):
            for number, process in enumerate(processes):
                process.send_signal(signal.SIGCONT if number < running else signal.SIGSTOP)

    def has_lost_a_peer(self) -> bool:
        """Peers check their own products, and abort at a wrong one."""
        return any(peer.poll() is not None for peer in self.peers)


@contextmanager
def started(peer: list[str], directory: Path, environment: dict[str, str]) -> Iterator[Load]:
    """`peer` is the command that runs tests/programs/blas.c under `fit`. All start stopped."""
    cpus = len(os.sched_getaffinity(0))
    with ExitStack() as stack:

        def start(command: list[str], sign: str) -> subprocess.Popen[bytes]:
            """Stops it once it has made the file `sign.PID`."""
            process = subprocess.Popen([*MORTAL, *command], cwd=directory, env=environment)
            stack.callback(process.wait)
            stack.callback(process.kill)
            deadline = time.monotonic() + 60
            while not os.path.lexists(directory / f"{sign}.{process.pid}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"`{' '.join(command)}` did not start")
                time.sleep(0.005)
            process.send_signal(signal.SIGSTOP)
            return process

        peers = [
            start([*peer, "until", "never"], "width") for _ in range(min(cpus - 1, MOST_PEERS))
        ]
        loops = [start(["sh", "-c", LOOP], "loop") for _ in range(cpus)]
        yield Load(peers, loops)
