//! The machine as the daemon meets it. This is the only crate that pauses or limits a job, and it logs each
//! change before making it.
//!
//! A [`Host`] holds the [`GroupTable`], in which each [`Group`] has its processes, cgroups and gates.
//! [`NewMembers`] takes processes into a group, and [`Host::apply`] makes a plan true. A [`Gate`] is a way to
//! pause. [`Finder`] looks for what a rule names, and [`GangScanner`] for gangs; both only read. The undo log is
//! guarded by a [`Lock`], and after a crash [`restore`] plays it back.

mod apply;
mod cgroup;
mod discover;
mod gangs;
mod gate;
mod groups;
mod host;
mod limit;
mod members;
mod process;
mod procfs;
mod register;
mod undo;

pub use apply::handover::{Handovers, TenantSwitch};
pub use apply::outer::OuterCgroups;
pub use apply::shares::{ShareEnforcer, cache_ways, try_resctrl};
pub use apply::tenant_freezers::TenantFreezers;
pub use discover::containers::pod_cgroups;
pub use discover::finder::{Finder, Kind, Match, Selector};
pub use discover::steps::{SlurmSteps, SlurmTask};
pub use discover::target::{Root, Target};
pub use gangs::capture::{NewGang, gangs_in_the_way};
pub use gangs::found::{FoundGang, ScanRequest, ScanResult, Strays};
pub use gangs::scan_scope::{Filter, ScanScope};
pub use gangs::scanner::{GangScanner, is_crowded};
pub use gate::freezer::freezer_of;
pub use gate::gates::{Gate, Gates};
pub use gate::priority::lacking;
pub use gate::scope::{enter_scope, leave_session, priority_gate};
pub use gate::stale::StaleCgroups;
pub use groups::group::Group;
pub use groups::offload::Offload;
pub use groups::table::GroupTable;
pub use host::{Host, controls, salvage};
pub use limit::cookies::core_scheduling;
pub use process::affinity::{affinity_mask, replace_affinity};
pub use process::ourselves::{cpus, keep_off, prepare_daemon, quirks, raise_descriptor_limit};
pub use procfs::machine::{IdleClock, Memory, clock_error, memory};
pub use procfs::process::Process;
pub use procfs::procs::{descendants, process_name, threads};
pub use procfs::sockets::peer_of;
pub use procfs::topology::read as topology;
pub use procfs::vms::{is_migrating, is_vm};
pub use register::NewMembers;
pub use register::admission::Refusal;
pub use register::admission::{is_orphaned, our_holder};
pub use undo::lock::{Lock, UndoError};
pub use undo::log::boot_id;
pub use undo::restore::{Restored, restore};
