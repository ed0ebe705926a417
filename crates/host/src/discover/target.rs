//! What can be registered: a process with its descendants, or a cgroup.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::cgroup;
use crate::procfs::procs::Procs;

/// A process to register, with its descendants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Root {
    /// Its PID.
    pub pid: i32,
    /// It is one of our keepers: the job is its child, and it is not itself signalled.
    pub keeper: bool,
    /// It is never moved to a cgroup of ours in order to be paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub in_place: bool,
    /// The start time that it must have, in clock ticks since boot.
    pub(crate) start: Option<u64>,
    /// An operator's rule found it, so its user will see no warning.
    #[serde(skip)]
    pub(crate) unasked: bool,
}

impl Root {
    /// Whichever process has this PID when it is registered.
    pub fn new(pid: i32) -> Self {
        Self { pid, keeper: false, in_place: false, start: None, unasked: false }
    }
}

/// Something to register.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    /// A process, with its descendants.
    Process(Root),
    /// A cgroup, with all that is in it or below it.
    Cgroup {
        /// Its directory.
        dir: PathBuf,
        /// A runtime takes a frozen container for one that its user has paused, and runs no health
        /// check in it. So signals are the better gate for one.
        container: bool,
    },
}

impl Target {
    /// The uid whose it is. `None` if it has ended.
    pub fn owner(&self, proc_root: &Path) -> Option<u32> {
        match self {
            Self::Process(root) => Procs::new(proc_root)
                .status(root.pid)
                .filter(|s| s.state != 'Z')
                .map(|s| s.real_uid),
            Self::Cgroup { dir, .. } => cgroup::freezer_owner(dir),
        }
    }
}
