//! The decisions. A [`Scheduler`] takes one [`Event`] at a time, and returns a [`Plan`](types::Plan).
//!
//! Its `Snapshot` has the groups as they are now. `Knowledge`, in `estimate`, adds what windows have shown, and
//! answers "how would this slot run?". From that the `Search` chooses a partition, and what to try next. The
//! choice is laid out as a `Timetable`, which the `Dispatcher` runs one window at a time. The `Policies` of
//! `protect` add CPUs, caps and cache ways, and [`report`] tells users about it all.
//!
//! The crate has no clock, file or unseeded randomness, so the daemon, the [`simulator`] and `replay`
//! all run this same code and reach the same decisions from the same events.
#![forbid(unsafe_code)]

mod estimate;
mod groups;
mod input;
mod protect;
pub mod report;
mod scheduler;
mod search;
pub mod simulator;
mod timetable;

pub use input::SettingError;
pub use input::event::{Event, Gang, ProgramRecord, ServiceReading};
pub use input::protection::{Protection, Shuffle};
pub use input::settings::{Meter, Objective, Order, SearchMode, Settings};
pub use input::spec::{Class, GroupSpec, Listing, Secure};
pub use input::turn::{Clock, Turn};
pub use protect::detector::{Detection, Detector, Thresholds};
pub use protect::exposure::Exposure;
pub use scheduler::Scheduler;
