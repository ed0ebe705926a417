//! The choice of gate, and what all the groups behind one gate share.

use std::io;
use std::rc::{Rc, Weak};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::foreign::Writes;
use super::shim::{ShimGroup, ShimSession};

/// How groups are paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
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

/// What the groups behind one gate share.
#[derive(Debug)]
pub struct Gates {
    /// For what is registered from now on.
    pub choice: Gate,
    /// Tenants are being kept apart, which takes real stops for all.
    pub(crate) must_stop: bool,
    /// Opened with the first cgroup that needs it.
    writes: Option<Rc<Writes>>,
    /// The session with the shim, while some group is in it.
    session: Weak<ShimSession>,
    lease: Duration,
}

impl Gates {
    pub(crate) fn new(choice: Gate) -> Self {
        Self { choice, must_stop: false, writes: None, session: Weak::new(), lease: FIRST_LEASE }
    }

    /// From the next plan on: unless another comes within this time, the shim resumes every group.
    pub fn set_lease(&mut self, lease: Duration) {
        self.lease = lease;
        self.session.upgrade().into_iter().for_each(|session| session.lease.set(lease));
    }

    /// The watch on other people's cgroups.
    pub(crate) fn writes(&mut self) -> io::Result<Rc<Writes>> {
        let writes = self.writes.take().map_or_else(|| Writes::open().map(Rc::new), Ok)?;
        Ok(self.writes.insert(writes).clone())
    }

    /// A place for one more group in the session with the shim.
    pub(crate) fn shim_group(&mut self) -> io::Result<ShimGroup> {
        let session = self.session.upgrade().map_or_else(|| ShimSession::open(self.lease), Ok)?;
        self.session = Rc::downgrade(&session);
        Ok(session.shim_group().ok_or(io::ErrorKind::QuotaExceeded)?)
    }

    /// Has the shim make the changes that its groups have asked for.
    pub(crate) fn switch_shim(&self) -> io::Result<()> {
        self.session.upgrade().map_or(Ok(()), |session| session.switch())
    }
}
