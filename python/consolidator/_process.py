"""What /proc says of this process."""

from __future__ import annotations

import os
import threading
import time
from pathlib import Path

FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
# OpenBLAS's threads spin for up to about a tenth of a second after a call.
PATIENCE_S = 0.5


def libraries() -> dict[str, int]:
    """Each file whose code is mapped, with an address in that code."""
    lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    rows = (line.split(maxsplit=5) for line in lines)
    return {row[5]: int(row[0].split("-")[0], 16) for row in rows if row[5:] and "x" in row[1]}


def _calls() -> dict[int, list[str]]:
    """The system call that each other thread is in, with its arguments."""
    calls = {}
    for tid in set(map(int, os.listdir("/proc/self/task"))) - {threading.get_native_id()}:
        try:
            calls[tid] = Path(f"/proc/self/task/{tid}/syscall").read_text().split()
        except OSError:
            calls[tid] = ["running"]
    return calls


def sleepers() -> tuple[dict[int, int], bool]:
    """The address that each sleeping thread waits on, and whether no other thread is running."""
    due = time.monotonic() + PATIENCE_S
    while True:
        calls = _calls()
        is_quiet = all(call != ["running"] for call in calls.values())
        if is_quiet or time.monotonic() > due:
            asleep = {tid: int(call[1], 16) for tid, call in calls.items() if call[0] == FUTEX}
            return asleep, is_quiet
        time.sleep(0.005)
