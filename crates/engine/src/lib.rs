//! The scheduler's decisions. Events go in, and a [`Plan`] comes out.
//!
//! The crate has no clock, file or unseeded randomness, so the daemon, the simulator and `replay`
//! all run this same code and reach the same decisions from the same events.
#![forbid(unsafe_code)]

mod allocator;
mod appraisal;
mod arbiter;
mod contention;
mod cycle;
mod detector;
mod event;
mod exposure;
mod group;
mod knowledge;
mod ledger;
mod policy;
mod profile;
pub mod report;
mod scheduler;
mod settings;
mod solo;
mod study;
mod tenancy;
mod topology;
mod trust;

pub use allocator::Share;
pub use detector::{CacheCounts, Detection, Detector, Thresholds};
pub use event::{Class, Event, GroupSpec, Machine, Move, Plan, Reading, Sample, Secure};
pub use exposure::Exposure;
pub use partitioner::{CpuSet, Cpus, GroupId, Joules, Speed, Watts};
pub use policy::{Protection, Shuffle, Signal};
pub use profile::{Place, Profile};
pub use scheduler::Engine;
pub use settings::{Meter, Objective, Order, SearchMode, SettingError, Settings};
pub use topology::{Core, Topology, Ways};

/// Slots of groups. Each slot is ascending, and the slots are ordered by their first group.
type Partition = Vec<Vec<GroupId>>;
