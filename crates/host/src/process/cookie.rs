//! Passes the calling thread's core-scheduling cookie to other processes.

use std::io;

use rustix::process::Pid;
use rustix::thread::{CoreSchedulingScope as Scope, push_core_scheduling_cookie};

use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;

/// Gives these processes the calling thread's cookie. One that has ended needs none.
pub(crate) fn push(pids: &[i32]) -> io::Result<()> {
    pids.iter().filter_map(|pid| Pid::from_raw(*pid)).try_for_each(|pid| {
        match push_core_scheduling_cookie(pid, Scope::ThreadGroup) {
            Err(rustix::io::Errno::SRCH) => Ok(()),
            pushed => Ok(pushed?),
        }
    })
}

/// The caller has no cookie, so to pass its own on is to take theirs away.
pub(crate) fn take_back(procs: &Procs, who: Identity) -> io::Result<bool> {
    let alive = procs.stat(who.pid).is_some_and(|stat| stat.starttime == who.start);
    alive.then(|| push(&procs.tree(who.pid, &[]))).transpose().map(|_| alive)
}
