//! The values that pass between the scheduler, the host and the instruments, so that none needs another.
//!
//! A [`Sample`] goes to the scheduler at the end of each window, with a [`Reading`] for each group that ran, which
//! may have a [`Profile`] of its code. A [`Plan`] comes back, with the groups to pause, and the [`Share`] and the
//! [`Lease`] of each. [`Machine`] and [`Topology`] describe what there is to divide.
//!
//! Traces store these types, so a change to their serialised form needs a new trace version.
#![forbid(unsafe_code)]

mod cpuset;
mod plan;
mod profile;
mod sample;
mod topology;
mod units;

pub use cpuset::{CpuListError, CpuSet};
pub use plan::{Lease, Move, Plan, Share};
pub use profile::{Place, Profile};
pub use sample::CacheCounts;
pub use sample::{Machine, Reading, Sample, Strain, Team};
pub use topology::{Core, Topology, Ways};
pub use units::{Cpus, GroupId, Joules, Speed, Watts};
