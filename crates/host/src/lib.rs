//! The machine as the scheduler meets it: processes, cgroups, signals and the undo log.
//! This is the only crate that changes anything, and it logs each change before making it.

mod admission;
mod affinity;
mod claim;
mod family;
mod forks;
mod freezer;
mod group;
mod groups;
mod machine;
mod process;
mod procs;
mod stops;
mod undo;

pub use admission::{Gate, Refusal, Root, is_orphaned};
pub use groups::{Host, controls};
pub use machine::{IdleClock, Memory, cpus, memory, prepare_daemon};
pub use process::Process;
pub use undo::{Lock, Restored, UndoError, restore};
