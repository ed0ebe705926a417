//! The choice of gate, and what all the groups behind one gate share.

use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::foreign::Writes;
use super::shim::{Gang, Seat};

/// How groups are paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gate {
    /// The CPU controller, which only withholds CPU time. All the others stop a job, and so can cut a
    /// system call short.
    #[default]
    Priority,
    /// The freezer for jobs that we launch, for cgroups and units, and for jobs that signals would
    /// upset, where it can be had; else the shim if it is loaded, or signals.
    Auto,
    /// SIGSTOP and SIGCONT.
    Signal,
    /// The cgroup v2 freezer.
    Freezer,
    /// SIGSTOP and SIGCONT from the kernel shim, which resumes everything if we die.
    Shim,
}

impl Gate {
    /// As users write them.
    pub const NAMES: &[&str] = &["priority", "signal", "freezer", "shim", "auto"];

    /// Whether it stops a job.
    pub fn stops(self) -> bool {
        self != Self::Priority
    }
}

/// Until a lease is set: more than the longest pause that can be configured.
const FIRST_LEASE: Duration = Duration::from_secs(601);

#[derive(Debug)]
pub(crate) struct Gates {
    /// For what is registered from now on.
    pub choice: Gate,
    /// Tenants are being kept apart, which takes real stops for all.
    pub must_stop: bool,
    /// Opened with the first cgroup that needs it.
    writes: Option<Rc<Writes>>,
    /// The session with the shim, while some group has a seat in it.
    gang: Weak<Gang>,
    lease: Duration,
}

impl Gates {
    pub fn new(choice: Gate) -> Self {
        Self { choice, must_stop: false, writes: None, gang: Weak::new(), lease: FIRST_LEASE }
    }

    pub fn set_lease(&mut self, lease: Duration) {
        self.lease = lease;
        self.gang.upgrade().into_iter().for_each(|gang| gang.lease.set(lease));
    }

    /// The watch on other people's cgroups.
    pub fn writes(&mut self) -> io::Result<Rc<Writes>> {
        let writes = self.writes.take().map_or_else(|| Writes::open().map(Rc::new), Ok)?;
        Ok(self.writes.insert(writes).clone())
    }

    /// A place for one more group in the session with the shim.
    pub fn seat(&mut self) -> io::Result<Seat> {
        let gang = self.gang.upgrade().map_or_else(|| Gang::open(self.lease), Ok)?;
        self.gang = Rc::downgrade(&gang);
        Ok(gang.seat().ok_or(io::ErrorKind::QuotaExceeded)?)
    }

    /// Has the shim make the changes that its seats have asked for.
    pub fn switch_gang(&self) -> io::Result<()> {
        self.gang.upgrade().map_or(Ok(()), |gang| gang.switch())
    }
}
