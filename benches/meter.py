"""The profile meter against the truth, on live windows.

Each partition is enforced with `--schedule --measure` for a whole run. A job's true speed is its
time alone over its time in that run, and the meter's figure is its mean over the same run. Both
times leave out the job's start-up, and the windows in which it was being evaluated alone.
"""

import argparse
import os
from dataclasses import dataclass
from typing import Any

from batch import batch
from mixes import together
from strategies import consolidator, serial
from tables import print_table, spread

# Lengths in job lengths. The stencil can be thirty times slower beside its copy.
PAIRS = {"lammps": 1.0, "gromacs": 1.0, "numpy": 1.0, "stencil": 0.4, "sysbench": 1.0}
# For ranking: a mix, and partitions of it.
RANKED = "lammps gromacs narrow narrow"
PARTITIONS = ("job1/job2/job3,job4", "job1/job2/job3/job4", "job1,job2/job3,job4")
SHORTEST = 0.1
LIMIT = 3600


@dataclass(frozen=True)
class Alone:
    start_up: float
    working: float
    # The CPU time of its work.
    cpu: float


def alone(program: str, seconds: float, rates: dict[str, float]) -> Alone:
    """Start-up is what a long run and a very short one have in common."""
    times, used = [], []
    for length in (SHORTEST, seconds):
        with batch(together(program), length, rates, LIMIT) as running:
            before = os.times()
            serial(running)
            times.append(running.finishes()[0] or float("nan"))
            used.append(sum(os.times()[2:4]) - sum(before[2:4]))
    working, cpu = (
        (long - short) * seconds / (seconds - SHORTEST) for short, long in (times, used)
    )
    return Alone(times[1] - working, working, cpu)


def under(programs: str, schedule: str, seconds: float, rates: dict[str, float]) -> dict[str, Any]:
    with batch(together(programs), seconds, rates, LIMIT) as running:
        consolidator(running, f"--schedule={schedule}", "--measure")
        return running.summary() or {}


def true_speed(solo: Alone, wall: float, summary: dict[str, Any]) -> float:
    evaluation = float(summary["exploring_s"])
    own_turns = evaluation / len(summary["groups"])
    return (solo.working - own_turns) / (wall - solo.start_up - evaluation)


def main(options: argparse.Namespace, rates: dict[str, float]) -> None:
    speeds: dict[str, list[tuple[float, float]]] = {program: [] for program in PAIRS}
    throughputs: dict[str, list[tuple[float, float]]] = {slots: [] for slots in PARTITIONS}
    for _ in range(options.repeats):
        solos = {"narrow": alone("narrow", options.seconds, rates)}
        for program, length in PAIRS.items():
            solos[program] = alone(program, options.seconds * length, rates)
            summary = under(f"{program} {program}", "job1,job2", options.seconds * length, rates)
            # Only the first to finish had company throughout.
            first = min(summary["groups"], key=lambda job: float(job["wall_s"]))
            true = true_speed(solos[program], first["wall_s"], summary)
            speeds[program].append((true, first["speed"]))
        for slots in PARTITIONS:
            jobs = under(RANKED, slots, options.seconds, rates)["groups"]
            work = sum(solos[program].cpu for program in RANKED.split())
            metered = sum(job["solo_cpus"] * job["speed"] for job in jobs)
            throughputs[slots].append((work / max(job["wall_s"] for job in jobs), metered))
    for title, heading, figures in (
        ("Speed beside a copy of itself", "program", speeds),
        (f"Useful CPUs of {RANKED}", "partition", throughputs),
    ):
        rows = []
        for name, runs in figures.items():
            truths, readings = [run[0] for run in runs], [run[1] for run in runs]
            errors = [100 * (reading / truth - 1) for truth, reading in runs]
            rows.append([name, spread(truths, 3), spread(readings, 3), spread(errors, 0)])
        print_table(title, [heading, "true", "meter", "error, %"], rows)
