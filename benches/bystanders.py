"""What `auto` costs: for programs that are no gangs, on an idle machine, and under many forks."""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from batch import BINARY, CPUS, PROGRAMS, Batch, batch
from mixes import Mix
from overhead import resident_mib, status
from processes import cpu_seconds, cpus_used
from tables import print_table, spread

# Each round of a bystander is this many pairs of short runs, since the machine's speed drifts.
PAIRS = 4
IDLERS = 5000
FORKER = """
import os, time
began, forks = time.monotonic(), 0
while True:
    os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
    forks += 1
    time.sleep(max(0, began + forks / 500 - time.monotonic()))
"""
NGINX = """daemon off; worker_processes auto; pid {0}/pid; events {{}}
http {{ access_log off; keepalive_requests 1000000;
        server {{ listen 127.0.0.1:{1}; return 200 hello; }} }}"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def auto(running: Batch) -> Iterator[list[int]]:
    """Gives its processes: the command, the daemon and the guardian."""
    argv = [str(BINARY), "auto", "--below", str(os.getpid())]
    command = subprocess.Popen(argv, env=running.env, stdout=subprocess.PIPE)
    assert command.stdout and command.stdout.readline()
    now = status(running)
    try:
        yield [command.pid, now["daemon_pid"], now["guardian_pid"]]
    finally:
        command.terminate()
        lines = command.communicate()[0].decode().splitlines()
        running.lines += lines


def timed(running: Batch, command: str) -> float:
    began = time.monotonic()
    if running.start(["sh", "-c", command]).wait():
        sys.exit(f"this failed: {command}")
    return time.monotonic() - began


def start_servers(running: Batch) -> dict[str, str]:
    """Returns a fixed amount of work for each bystander."""
    web, cache, config = free_port(), free_port(), running.scratch / "nginx.conf"
    config.write_text(NGINX.format(running.scratch, web))
    running.start(["/usr/sbin/nginx", "-e", "/dev/null", "-c", str(config)])
    running.start(["memcached", "-u", "nobody", "-l", "127.0.0.1", "-p", str(cache)])
    time.sleep(1)
    clients = f"--concurrency={4 * len(CPUS)} --execute-number=6000"
    return {
        "compile": f"{PROGRAMS}/compile 8",
        "nginx": f"ab -qk -c 32 -n 100000 http://127.0.0.1:{web}/",
        "memcached": f"memcslap --servers=127.0.0.1:{cache} --test=get {clients}",
        "JVM": f"java -cp {PROGRAMS} Churn 150",
    }


def throughput(options: argparse.Namespace, rates: dict[str, float]) -> None:
    rows = []
    with batch(Mix(()), 1, rates, 3600) as running:
        for name, command in start_servers(running).items():
            ratios, costs, running.lines = [], [], []
            for pair in range(PAIRS * options.repeats):
                plain = 0.0 if pair % 2 else timed(running, command)
                with auto(running) as pids:
                    before = sum(map(cpu_seconds, pids))
                    ours = timed(running, command)
                    costs.append(100 * (sum(map(cpu_seconds, pids)) - before) / ours)
                ratios.append((plain or timed(running, command)) / ours)
            error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
            found = sum(line.startswith("found") for line in running.lines)
            ratio = f"{statistics.mean(ratios):.3f} ±{error:.3f}"
            rows.append([name, ratio, spread(costs, 2), str(found)])
    heading = ["program", "throughput, ±2 standard errors", "% of one CPU", "gangs found"]
    print_table("With auto, against without", heading, rows)


def watching(options: argparse.Namespace, rates: dict[str, float]) -> None:
    hog = f"for _ in $(seq {2 * len(CPUS)}); do while :; do :; done & done; wait"
    loads = {
        f"{IDLERS:,} idle processes": [],
        "and 500 forks a second": [sys.executable, "-c", FORKER],
        "and two busy loops for each CPU": ["sh", "-c", hog],
    }
    rows = []
    with batch(Mix(()), 1, rates, 3600) as running:
        running.start(["sh", "-c", f"for _ in $(seq {IDLERS}); do sleep 3600 & done"]).wait()
        with auto(running) as pids:
            for name, load in loads.items():
                if load:
                    running.start(load)
                time.sleep(5)
                costs, sizes = [], []
                for _ in range(options.repeats):
                    costs.append(100 * cpus_used(pids, options.seconds))
                    sizes.append(resident_mib(pids[1]))
                rows.append([name, spread(costs, 3), spread(sizes, 1)])
    heading = ["machine", "% of one CPU", "the daemon's resident MiB"]
    print_table("What looking for gangs costs", heading, rows)
