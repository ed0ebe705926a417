//! Lends the terminal to a job that has made a process group of its own, as `timeout` does.
//!
//! Started by a shell, such a job would lead the foreground group already, and nothing would change.
//! Started by us, it leaves that group, and with it the keyboard.

use std::fs::File;

use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, getpgid, getpgrp, getpid, getppid, getsid};
use rustix::termios::{tcgetpgrp, tcsetpgrp};

use crate::tree::Tree;

pub struct Terminal(File);

/// The job's process group, if it has left ours for another in this session.
pub fn own_group(job: Pid) -> Option<Pid> {
    getpgid(Some(job)).ok().filter(|group| *group != getpgrp() && getsid(Some(job)) == getsid(None))
}

/// Whether the shell has put other commands in our process group.
pub fn is_in_pipeline() -> bool {
    let shell = procfs::process::Process::new(getppid().as_raw());
    let children = shell.and_then(|shell| shell.task_main_thread()?.children()).unwrap_or_default();
    let mut siblings = children.into_iter().map(|pid| Pid::from_raw(pid as i32));
    siblings.any(|pid| pid != getpid() && getpgid(Some(pid)) == Ok(getpgrp()))
}

impl Terminal {
    /// `None` without one. Call it once the keeper has started, since it blocks a signal.
    pub fn open() -> Option<Self> {
        let terminal = File::open("/dev/tty").ok()?;
        // To take the terminal back would otherwise stop us.
        SigSet::from_iter([Signal::SIGTTOU]).thread_block().ok().map(|()| Self(terminal))
    }

    pub fn is_with(&self, group: Pid) -> bool {
        tcgetpgrp(&self.0).is_ok_and(|front| front.as_raw_pid() == group.as_raw())
    }

    /// Passes it from one process group to another, if the first has it.
    pub fn pass(&self, from: Pid, to: Pid) {
        if let Some(to) = rustix::process::Pid::from_raw(to.as_raw()).filter(|_| self.is_with(from))
        {
            let _ = tcsetpgrp(&self.0, to);
        }
    }

    /// Whether this group of the job's would have the terminal without us. The other commands of a
    /// pipeline may need it too, so they keep it until the job has stopped for want of it.
    pub fn is_owed_to(&self, group: Pid, job: impl FnOnce() -> Tree) -> bool {
        let has_asked = || {
            let members = job().only(|process| process.pgrp == group.as_raw()).0;
            // In a pause they would all be stopped.
            [true, false].iter().all(|is| members.iter().any(|m| (m.state == 'T') == *is))
        };
        getpgrp() == getpid() && self.is_with(getpgrp()) && (!is_in_pipeline() || has_asked())
    }
}
