//! The ways to pause processes. Each has a file, and implements [`Pause`]. A group can be behind several at once.

pub(crate) mod foreign;
pub(crate) mod freezer;
pub(crate) mod gates;
pub(crate) mod managed;
mod notices;
pub(crate) mod priority;
pub(crate) mod salvage;
pub(crate) mod scope;
pub(crate) mod shim;
pub(crate) mod signal;
pub(crate) mod stale;

use std::io;
use std::time::Duration;

use crate::members::family::Family;
use crate::procfs::procs::Procs;
use crate::undo::log::UndoLog;

/// What a gate works with.
pub(crate) struct Context<'a> {
    pub procs: &'a Procs,
    pub log: &'a mut UndoLog,
    /// The group's processes that no cgroup encloses.
    pub family: &'a Family,
}

pub(crate) trait Pause {
    /// It changes nothing that the undo log does not cover.
    fn pause(&mut self, context: &mut Context) -> io::Result<()>;

    /// It may be called when nothing is paused. After an error, the next plan calls it again.
    fn resume(&mut self, context: &mut Context) -> io::Result<()>;

    /// Whether a pause of this age has held. `None` if that cannot be told yet.
    fn confirm(&mut self, context: &mut Context, age: Duration) -> Option<bool>;
}
