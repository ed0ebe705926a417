#!/usr/bin/env python3
"""memcached beside stress-ng: the SLO controller and a reserved core, against their baselines.

Run it as root, on an idle machine. The load generator runs on this machine, and is treated as part
of the service under every strategy.
"""

import argparse
import os
import re
import shlex
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from processes import cpu_seconds, started
from rounds import interleave
from tables import print_table, spread

ROOT = Path(__file__).resolve().parent.parent
CPUS = sorted(os.sched_getaffinity(0))
SERVICE_CPU, OTHER_CPUS = str(CPUS[-1]), ",".join(map(str, CPUS[:-1]))
NEIGHBOURS = {
    "slo": f"--cpu {len(CPUS)} --cpu-method matrixprod --stream 1 --stream-l3-size 4M",
    "reserved": f"--cpu {len(CPUS) * 2} --cache {len(CPUS)} --switch {len(CPUS)} --fork 1",
}
# What the service's and the neighbours' commands begin with.
PREFIXES = {
    "nice 19": ("", "nice -n 19"),
    "SCHED_IDLE": ("", "chrt --idle 0"),
    "static split": (f"taskset -c {SERVICE_CPU}", f"taskset -c {OTHER_CPUS}"),
}
# Each round also times the neighbours with no service, as the measure of their work.
NEIGHBOURS_ALONE = "neighbours alone"
# The controller starts with the most protection, and takes this long to give it all back.
WARM_UP = 6
LEAST_REQUESTS = 4000
# A stall takes a CPU from everything on it, as a busy hypervisor does. All CPUs stall together, in
# bursts that come at the same times under every strategy.
STALLER = """
import os, random, sys, time
os.sched_setaffinity(0, [int(sys.argv[1])])
os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(50))
draw, at = random.Random(1), float(sys.argv[2])
while True:
    at += draw.uniform(2, 6)
    for _ in range(draw.randint(1, 5)):
        at += 0.1
        time.sleep(max(0, at - time.monotonic()))
        while time.monotonic() < at + 0.025:
            pass
"""


@dataclass(frozen=True)
class Run:
    """Latencies are in microseconds."""

    windows: list[float] = field(default_factory=list)
    p95: float = 0
    p99: float = 0
    rate: float = 0
    service_cpus: float = 0
    batch: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Load:
    seconds: float
    low: int
    high: int
    stalls: bool = False


def bogo_rates(log: Path) -> list[float]:
    pattern = r"\] [a-z]+ +\d+ +[\d.]+ +[\d.]+ +[\d.]+ +([\d.]+)"
    return [float(rate) for rate in re.findall(pattern, log.read_text())]


class Bench:
    def __init__(self, binary: str, scratch: Path) -> None:
        self.binary, self.scratch = binary, scratch
        os.environ["CONSOLIDATOR_RUNTIME_DIR"] = str(scratch / "runtime")
        source = ROOT / "benches/workloads/load.c"
        subprocess.run(["gcc", "-O2", source, "-o", scratch / "load", "-lm"], check=True)

    def neighbours(self, part: str, seconds: float) -> str:
        return f"stress-ng {NEIGHBOURS[part]} -t {seconds:.0f} --metrics-brief --temp-path /tmp"

    def batch_alone(self, seconds: float) -> list[float]:
        with started(self.neighbours("slo", seconds), self.scratch / "batch") as batch:
            batch.wait()
        return bogo_rates(self.scratch / "batch")

    def run(self, part: str, strategy: str, load: Load, options: str = "") -> Run:
        service, batch = PREFIXES.get(strategy, ("", ""))
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        with ExitStack() as stack:

            def start(command: str, name: str) -> "subprocess.Popen[bytes]":
                return stack.enter_context(started(command, self.scratch / name))

            def drive(load: Load) -> list[list[float]]:
                arguments = f"{port} {load.seconds} {load.low} {load.high} {self.scratch}/latency"
                if start(f"{service} {self.scratch}/load {arguments}", "report").wait():
                    raise SystemExit((self.scratch / "report").read_text())
                # `exec` may have warned that the file of latencies is not there yet.
                lines = (self.scratch / "report").read_text().splitlines()
                figures = [line for line in lines if line[0].isdigit()]
                return [[float(word) for word in line.split()] for line in figures]

            memcached = start(f"{service} memcached -u nobody -l 127.0.0.1 -p {port} -t 1", "log")
            if options:
                start(f"{self.binary} daemon", "daemon")
            time.sleep(0.5)
            if options:
                register = f"{self.binary} register service --pid {memcached.pid} {options}"
                subprocess.run(register, shell=True, check=True)
                service, batch = (f"{self.binary} exec {name} --" for name in ("service", "batch"))
            drive(Load(WARM_UP if "--slo" in options else 0.5, load.low, load.low))
            hostile = None
            if strategy != "alone":
                hostile = start(f"{batch} {self.neighbours(part, load.seconds)}", "batch")
            staller, now = f"{sys.executable} -c {shlex.quote(STALLER)}", time.monotonic()
            for cpu in CPUS if load.stalls else []:
                start(f"{staller} {cpu} {now}", "stalls")
            before = cpu_seconds(memcached.pid)
            *windows, (p95, p99, count) = drive(load)
            used = (cpu_seconds(memcached.pid) - before) / load.seconds
            memcached.send_signal(signal.SIGKILL)
            if hostile:
                hostile.wait()
        rates = bogo_rates(self.scratch / "batch") if hostile else []
        return Run([window[0] for window in windows], p95, p99, count / load.seconds, used, rates)


def slo(bench: Bench, options: argparse.Namespace, stalls: bool = False) -> None:
    load = Load(options.day, options.rate // 5, options.rate)
    # The median second's, since one stall of the host would loosen the target many times over.
    target = 3 * statistics.median(bench.run("slo", "alone", load).windows)
    load = replace(load, stalls=stalls)
    flags = f"--slo {target:.0f}us --slo-source {bench.scratch}/latency"

    def measure(_case: str, name: str) -> Run:
        if name == NEIGHBOURS_ALONE:
            return Run(batch=bench.batch_alone(options.day / 3))
        return bench.run("slo", name, load, flags if name == "consolidator" else "")

    def batch_work(run: Run, alone: Run) -> float:
        parts = [ours / theirs for ours, theirs in zip(run.batch, alone.batch, strict=False)]
        return statistics.mean(parts or [0])

    cases = {"slo": [NEIGHBOURS_ALONE, *options.strategies]}
    runs = interleave(options.repeats, cases, measure)["slo"]
    alone = runs.pop(NEIGHBOURS_ALONE)
    rows = []
    for name, rounds in runs.items():
        met = [100 * statistics.mean(p95 <= target for p95 in run.windows) for run in rounds]
        tails = [spread([getattr(run, q) for run in rounds], 0) for q in ("p95", "p99")]
        work = list(map(batch_work, rounds, alone))
        emu = [run.rate / options.rate + done for run, done in zip(rounds, work, strict=True)]
        rows.append([name, spread(met, 0), *tails, spread(work, 2), spread(emu, 2)])
    heading = ["strategy", "% of windows met", "p95, µs", "p99, µs", "batch work", "EMU"]
    print_table(f"A p95 target of {target:.0f} µs{', with stalls' * stalls}", heading, rows)


def stalled(bench: Bench, options: argparse.Namespace) -> None:
    slo(bench, options, stalls=True)


def reserved(bench: Bench, options: argparse.Namespace) -> None:
    flags = {"alone": "", "plain Linux": "", "static split": "", "consolidator": "--cpus 1"}

    def measure(rate: str, name: str) -> Run:
        # With few requests, one stall of the host would be the whole of the slowest hundredth.
        load = Load(max(options.day / 5, LEAST_REQUESTS / int(rate)), int(rate), int(rate))
        return bench.run("reserved", name, load, flags[name])

    cases = {str(rate): list(flags) for rate in (options.rate, options.rate // 50)}
    rows = []
    for rate, by in interleave(options.repeats, cases, measure).items():
        for name, runs in by.items():
            used = spread([run.service_cpus for run in runs], 2)
            gains = [
                linux.p99 / run.p99 for linux, run in zip(by["plain Linux"], runs, strict=True)
            ]
            rows.append([rate, name, used, spread([run.p99 for run in runs], 0), spread(gains, 1)])
    heading = ["requests a second", "strategy", "memcached's CPUs", "p99, µs", "times lower"]
    print_table("A reserved core", heading, rows)


def main() -> None:
    parts = {"slo": slo, "stalls": stalled, "reserved": reserved}
    strategies = ["alone", "plain Linux", *PREFIXES, "consolidator"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=list(parts))
    add("--strategies", nargs="+", choices=strategies, default=strategies)
    add("--binary", default=str(ROOT / "target/release/consolidator"))
    add("--day", type=int, default=60, help="the seconds that a day is compressed into")
    add("--rate", type=int, default=20_000, help="requests a second at the day's peak")
    add("--repeats", type=int, default=3)
    options = parser.parse_args()
    for program in ("gcc", "memcached", "stress-ng", options.binary):
        if not shutil.which(program):
            parser.error(f"{program} is missing; install it, or run `cargo build --release`")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.binary, Path(scratch))
        for part in options.parts:
            parts[part](bench, options)


if __name__ == "__main__":
    main()
