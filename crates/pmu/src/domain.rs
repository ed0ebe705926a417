//! What every source of energy readings gives: figures by domain, or an error.

use std::io;
use std::path::PathBuf;

use types::Joules;

/// Why energy cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum EnergyError {
    /// There is no source.
    #[error("no RAPL events in perf and no powercap zones; most virtual machines have none")]
    Absent,
    /// A source could not be read.
    #[error(
        "cannot read energy from {0}: {1}; run as root, or for perf's events, grant CAP_PERFMON"
    )]
    Unreadable(PathBuf, io::Error),
    /// A source reads, but does not count.
    #[error("the RAPL counters do not advance; a hypervisor or the firmware is hiding them")]
    Constant,
}

/// The energy that one RAPL domain has used.
#[derive(Clone, Debug, PartialEq)]
pub struct Domain {
    /// Such as `package-0`, `package-0/dram` or `psys`.
    pub name: String,
    /// Since the last reading.
    pub joules: Joules,
    /// It is a package or DRAM. Cores and uncore are inside their package, and psys overlaps all.
    pub in_total: bool,
}
