"""The batches that the benchmark runs."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Job:
    """One of the programs that `prepare` installs. Times are in job lengths."""

    program: str
    length: float = 1.0
    arrival: float = 0.0


@dataclass(frozen=True)
class Mix:
    jobs: tuple[Job, ...]
    # An unregistered busy loop runs beside the jobs.
    hog: bool = False
    # The jobs are in a cgroup with a quota of half the CPUs. Making it needs root.
    quota: bool = False


def together(programs: str, length: float = 1.0, hog: bool = False) -> Mix:
    return Mix(tuple(Job(program, length) for program in programs.split()), hog)


# Those of the thesis's ten that need neither a disk nor much memory.
STRESSORS = ("matrix-3d", "bsearch", "cpu", "cache", "fork", "matrix", "qsort")

MIXES: dict[str, Mix] = {
    "2-lammps": together("lammps lammps"),
    "2-gromacs": together("gromacs gromacs"),
    "2-numpy": together("numpy numpy"),
    "4-barrier": together("lammps gromacs numpy stencil"),
    "barrier-narrow-bursty": together("lammps gromacs narrow narrow bursty bursty"),
    "two-runs": Mix((Job("gromacs"), Job("lammps", arrival=0.5))),
    "2-sysbench": together("sysbench sysbench"),
    "2-static": together("static static"),
    "2-narrow": together("narrow narrow"),
    "alone": together("lammps"),
    "beside-hog": together("sysbench sysbench", hog=True),
    "8-jobs": together("lammps gromacs numpy stencil sysbench narrow narrow bursty", 0.5),
    "staggered": Mix((Job("numpy"), Job("gromacs", arrival=0.25), Job("lammps", arrival=0.75))),
    "phase-change": together("phased phased"),
    "cache-pair": together("chase chase"),
    "build-and-compress": together("compile xz gromacs"),
    "long-then-short": Mix((Job("gromacs", 3), Job("lammps", 0.4, 0.5), Job("numpy", 0.4, 1.2))),
    "stressors": together(" ".join(f"stress-{name}" for name in STRESSORS), 0.4),
}

# The scoreboard's cases. Jobs spin in all but the last two.
SCORED: dict[str, Mix] = {
    **{name: MIXES[name] for name in ("2-lammps", "2-gromacs", "2-numpy")},
    "2-lammps-literal": together("lammps-literal lammps-literal"),
    "2-gromacs-literal": together("gromacs-literal gromacs-literal"),
    "lammps-gromacs": together("lammps gromacs"),
    "long-and-short": Mix((Job("lammps-literal", 1.6), Job("gromacs-literal", 0.4))),
    "2-stencils": together("stencil stencil"),
    "llvm-mkl": together("stencil-llvm mkl"),
    "2-mpich": together("mpich mpich"),
    "booster-messages": together("booster messages"),
    "2-static": MIXES["2-static"],
    "mixed": together("lammps gromacs narrow narrow bursty bursty", 0.7),
    "two-runs": MIXES["two-runs"],
    "alone": together("gromacs", 1.5),
    "stressors": together(" ".join(f"stress-{name}" for name in STRESSORS), 0.3),
    "everyday": together("compile xz pipeline", 0.7),
}

# These programs collapse on plain Linux, so they are sized by their time with one thread each.
NESTED = (
    "pool",
    "threads",
    "pytest",
    "make",
    "forked-openmp",
    "tail",
    "alternate",
    "torch-pool",
    "two-pools",
)

FIT_MIXES: dict[str, Mix] = {
    **{program: together(program) for program in NESTED},
    "late-arrivals": Mix((Job("gemm"), Job("numpy", 0.3, 0.1), Job("numpy", 0.3, 0.6))),
    "quota-numpy": Mix((Job("numpy"),), quota=True),
    "quota-stencil": Mix((Job("stencil", 0.5),), quota=True),
    **{f"alone-{name}": together(name) for name in ("gemm", "numpy", "stencil", "lammps")},
}

RUNTIMES = ("onnx", "llama", "torch", "jax", "numba", "numexpr", "opencv", "lightgbm", "data-table")
REFITTED = ("onnx", "llama", "torch", "lightgbm", "forest")


def uneven(program: str) -> Mix:
    return Mix((Job(program, 1.5), Job(program, 0.3)))


# The scoreboard's cases for `fit` and `run --fit`. In the first part, all jobs are equal.
SCORED_FIT: dict[str, Mix] = {
    **{name: SCORED[name] for name in ("2-lammps", "2-gromacs", "2-numpy", "2-mpich")},
    **{f"2-{name}": together(f"{name} {name}") for name in RUNTIMES},
    **{
        name: together(name)
        for name in ("pool", "pytest", "torch-pool", "torch-loader", "two-pools")
    },
    **{f"quota-{name}": Mix((Job(name, 0.7),), quota=True) for name in ("onnx", "llama", "lammps")},
    **{name: SCORED[name] for name in ("2-lammps-literal", "2-static", "everyday", "alone")},
    "alone-torch": together("torch"),
    **{name: FIT_MIXES[name] for name in ("tail", "late-arrivals", "alternate")},
    "alternate-mkl": together("alternate-mkl", 2),
    **{f"refit-{name}": together(f"refit-{name}", 2) for name in REFITTED},
    "three-gemm": together("gemm gemm gemm", 0.7),
    **{f"uneven-{name}": uneven(name) for name in ("gemm", "gemm-mkl", "torch", "steps")},
    "late-torch": Mix((Job("torch", 1.5), Job("numpy", 0.3, 0.2), Job("numpy", 0.3, 0.9))),
}
