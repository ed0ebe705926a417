//! The machine as the scheduler meets it: processes, cgroups, signals and the undo log.
//! This is the only crate that changes anything, and it logs each change before making it.

mod admission;
mod affinity;
mod aside;
mod cgroups;
mod claim;
mod containers;
mod cookies;
mod enrolment;
mod family;
mod finder;
mod foreign;
mod forks;
mod freezer;
mod gang;
mod group;
mod groups;
mod isolation;
mod knobs;
mod limits;
mod machine;
mod masks;
mod process;
mod procs;
mod resctrl;
mod scope;
mod shares;
mod stops;
mod topology;
mod undo;
mod vms;
mod workers;

pub use admission::{Gate, Refusal, Root, Target, is_orphaned};
pub use aside::keep_off;
pub use containers::pod_cgroups;
pub use cookies::core_scheduling;
pub use finder::{Finder, Kind, Match, Selector};
pub use groups::{Host, controls};
pub use isolation::Handovers;
pub use machine::{IdleClock, Memory, cpus, memory, prepare_daemon, raise_descriptor_limit};
pub use process::Process;
pub use procs::{descendants, threads};
pub use scope::enter_scope;
pub use shares::cache_ways;
pub use undo::{Lock, Restored, UndoError, boot_id, restore};
pub use vms::{is_migrating, is_vm};
