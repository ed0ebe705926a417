//! The machine as the scheduler meets it: processes, cgroups, signals and the undo log.
//! This is the only crate that changes anything, and it logs each change before making it.

mod discover;
mod front;
mod gangs;
mod gate;
mod groups;
mod limit;
mod members;
mod read;
mod undo;
mod write;

pub use discover::containers::pod_cgroups;
pub use discover::finder::{Finder, Kind, Match, Selector};
pub use discover::target::{Root, Target};
pub use front::{Host, controls, salvage};
pub use gangs::capture::Capture;
pub use gangs::remit::{Filter, Remit};
pub use gangs::scout::{Scout, is_crowded};
pub use gangs::sighting::{Brief, Findings, Sighting, Strays};
pub use gate::freezer::freezer_of;
pub use gate::gates::Gate;
pub use gate::leftovers::Leftovers;
pub use gate::priority::lacking;
pub use gate::scope::{enter_scope, leave_session, priority_gate};
pub use groups::admission::{is_orphaned, our_holder};
pub use groups::cages::Caging;
pub use groups::enrolment::Enrolment;
pub use groups::handover::Handovers;
pub use groups::refusal::Refusal;
pub use groups::shares::{cache_ways, try_resctrl};
pub use limit::cookies::core_scheduling;
pub use read::clock::clock_error;
pub use read::machine::{IdleClock, Memory, memory};
pub use read::process::Process;
pub use read::procs::{descendants, threads};
pub use read::topology::read as topology;
pub use read::vms::{is_migrating, is_vm};
pub use undo::lock::{Lock, UndoError};
pub use undo::log::boot_id;
pub use undo::restore::{Restored, restore};
pub use write::affinity::{affinity_mask, replace_affinity};
pub use write::aside::keep_off;
pub use write::ourselves::{cpus, prepare_daemon, quirks, raise_descriptor_limit};
