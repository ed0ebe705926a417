"""The profile meter against the truth, on live windows.

Each partition is enforced with `--schedule --measure` for a whole run. A job's true speed is its
time alone over its time in that run, and the meter's figure is its mean over the same run.
"""

import argparse
import statistics
from typing import Any

from batch import batch
from mixes import together
from strategies import consolidator, serial
from tables import print_table

PAIRS = ("lammps", "gromacs", "numpy", "stencil", "sysbench")
# For ranking: a mix, and partitions of it from good to bad.
RANKED = "lammps gromacs narrow narrow"
PARTITIONS = ("job1/job2/job3,job4", "job1/job2/job3/job4", "job1,job2/job3,job4")
PATIENCE = 100


def alone(program: str, seconds: float, rates: dict[str, float]) -> float:
    with batch(together(program), seconds, rates, PATIENCE * seconds) as running:
        serial(running)
        return running.finishes()[0] or float("nan")


def under(programs: str, schedule: str, seconds: float, rates: dict[str, float]) -> list[Any]:
    with batch(together(programs), seconds, rates, PATIENCE * seconds) as running:
        consolidator(running, f"--schedule={schedule}", "--measure")
        return list((running.summary() or {})["groups"])


def spread(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f} ±{(max(values) - min(values)) / 2:.2f}"


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    speeds: dict[str, list[tuple[float, float]]] = {program: [] for program in PAIRS}
    throughputs: dict[str, list[tuple[float, float]]] = {slots: [] for slots in PARTITIONS}
    for _ in range(options.repeats):
        solo = {program: alone(program, options.seconds, rates) for program in (*PAIRS, "narrow")}
        for program in PAIRS:
            jobs = under(f"{program} {program}", "job1,job2", options.seconds, rates)
            # Only the first to finish had company throughout.
            first = min(jobs, key=lambda job: float(job["wall_s"]))
            speeds[program].append((solo[program] / first["wall_s"], first["speed"]))
        for slots in PARTITIONS:
            jobs = under(RANKED, slots, options.seconds, rates)
            work = sum(
                job["solo_cpus"] * solo[p] for job, p in zip(jobs, RANKED.split(), strict=True)
            )
            metered = sum(job["solo_cpus"] * job["speed"] for job in jobs)
            throughputs[slots].append((work / max(job["wall_s"] for job in jobs), metered))
    for title, heading, figures in (
        ("Speed beside a copy of itself", "program", speeds),
        (f"Useful CPUs of {RANKED}", "partition", throughputs),
    ):
        rows = []
        for name, runs in figures.items():
            true, metered = [run[0] for run in runs], [run[1] for run in runs]
            rows.append(
                [name, spread(true), spread(metered), f"{sum(metered) / sum(true) - 1:+.0%}"]
            )
        print_table(title, [heading, "true", "meter", "error"], rows)
