"""What `fit` did, from its log. The records are those of crates/fit/src/width_log.rs."""

import struct
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

VARIABLE = "CONSOLIDATOR_FIT_LOG"
RECORD = struct.Struct("=6Q")
VERSION = 1
PEERS, OUTSIDE, ASKED, IDLE = 2, 3, 5, 8


class Blas(IntEnum):
    """Each one's bit in a record."""

    OPENBLAS = 2
    MKL = 3


@dataclass
class Widths:
    #: How often the load made a running BLAS narrower or wider.
    changes: int = 0
    #: The widths between which it did so.
    used: set[int] = field(default_factory=set)
    #: Some process's OpenMP has started, and one started narrow because of the load.
    has_openmp: bool = False
    narrow_openmp: bool = False


def read(log: Path, blas: Blas | None) -> Widths:
    """Changes count only in processes that have this BLAS."""
    found = Widths()
    last: dict[int, tuple[int, int]] = {}
    records = log.read_bytes()
    whole = len(records) - len(records) % RECORD.size
    for version, _, pid, _, _, state in RECORD.iter_unpack(records[:whole]):
        if version != VERSION:
            raise ValueError(f"{log} has a record of version {version}, not {VERSION}")
        found.has_openmp |= state >> 16 & 0xFFFF != 0
        found.narrow_openmp |= state >> 16 & 15 in (PEERS, OUTSIDE)
        threads, reason = divmod(state & 0xFFFF, 16)
        if blas is None or not state >> 32 + blas & 1 or threads == 0:
            continue
        before, reason_before = last.get(pid, (threads, reason))
        last[pid] = threads, reason
        # A program's own limits and forks change its width too, on an idle machine.
        if threads != before and not {reason, reason_before} & {ASKED, IDLE}:
            found.changes += 1
            found.used |= {before, threads}
    return found
