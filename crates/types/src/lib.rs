//! The values that pass between the engine, the host and the instruments, so that neither of those
//! two needs the engine. `engine` and `partitioner` re-export them. Traces store these types, so a
//! change to their serialised form needs a new trace version.
#![forbid(unsafe_code)]

mod counts;
mod cpuset;
mod plan;
mod profile;
mod sample;
mod topology;
mod units;

pub use counts::CacheCounts;
pub use cpuset::{CpuListError, CpuSet};
pub use plan::{Lease, Move, Plan, Share};
pub use profile::{Place, Profile};
pub use sample::{Machine, Reading, Sample, Strain, Team};
pub use topology::{Core, Topology, Ways};
pub use units::{Cpus, GroupId, Joules, Speed, Watts};
