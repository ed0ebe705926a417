//! The scheduler's decisions. Events go in, and a [`Plan`] comes out.
//!
//! The crate has no clock, file or unseeded randomness, so the daemon, the simulator and `replay`
//! all run this same code and reach the same decisions from the same events.
#![forbid(unsafe_code)]

mod appraisal;
mod arbiter;
mod contention;
mod cycle;
mod event;
mod group;
mod knowledge;
mod ledger;
mod profile;
pub mod report;
mod scheduler;
mod settings;
mod solo;
mod study;
mod tenancy;

pub use event::{Event, GroupSpec, Machine, Move, Plan, Reading, Sample};
pub use partitioner::{CpuSet, Cpus, GroupId, Joules, Speed, Watts};
pub use profile::{Place, Profile};
pub use scheduler::Engine;
pub use settings::{Meter, Objective, Order, SearchMode, SettingError, Settings};

/// Slots of groups. Each slot is ascending, and the slots are ordered by their first group.
type Partition = Vec<Vec<GroupId>>;
