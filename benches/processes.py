"""Starts the processes of a benchmark, and reads their CPU time."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def started(command: str, output: Path) -> Iterator["subprocess.Popen[bytes]"]:
    with output.open("w") as log:
        process = subprocess.Popen(["sh", "-c", f"exec {command}"], stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.terminate()
        process.wait()


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def cpus_used(pids: list[int], seconds: float) -> float:
    """Waits for this long, and gives the CPUs that these processes used meanwhile."""
    before = sum(map(cpu_seconds, pids))
    time.sleep(seconds)
    return (sum(map(cpu_seconds, pids)) - before) / seconds
