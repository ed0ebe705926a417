//! The scheduler's decisions. Events go in, and a [`Plan`] comes out.
//!
//! The crate has no clock, file or unseeded randomness, so the daemon, the simulator and `replay`
//! all run this same code and reach the same decisions from the same events.
#![forbid(unsafe_code)]

mod decide;
mod estimate;
mod groups;
mod input;
mod policy;
pub mod report;
mod scheduler;
mod timetable;

pub use input::check::SettingError;
pub use input::event::{Event, Gang, Lesson, Signal};
pub use input::protection::{Protection, Shuffle};
pub use input::settings::{Meter, Objective, Order, SearchMode, Settings};
pub use input::spec::{Class, GroupSpec, Listing, Secure};
pub use input::turn::{Clock, Turn};
pub use policy::detector::{Detection, Detector, Thresholds};
pub use policy::exposure::Exposure;
pub use scheduler::Engine;
pub use types::{
    CacheCounts, Core, CpuSet, Cpus, GroupId, Joules, Lease, Machine, Move, Place, Plan, Profile,
    Reading, Sample, Share, Speed, Strain, Team, Topology, Watts, Ways,
};
