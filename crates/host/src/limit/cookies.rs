//! Core scheduling: the kernel runs tasks on a core's threads together only if they have the same
//! cookie. That keeps even unregistered processes from a secure group's sibling threads.

use std::io;

use rustix::process::Pid;
use rustix::thread::{
    CoreSchedulingScope as Scope, core_scheduling_cookie, create_core_scheduling_cookie, gettid,
};

use crate::process::cookie;
use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

/// Whether the kernel has it, and the machine has SMT.
pub fn core_scheduling() -> io::Result<()> {
    core_scheduling_cookie(gettid(), Scope::Thread).map(drop).map_err(|error| match error {
        rustix::io::Errno::NODEV => io::Error::other("this machine has no SMT"),
        _ => io::Error::other("this kernel lacks CONFIG_SCHED_CORE"),
    })
}

/// Gives these processes one new cookie, which their children inherit. A job that has cookies of
/// its own, as libvirt can give, keeps them: they could not be put back.
pub(crate) fn give(
    procs: &Procs,
    log: &mut UndoLog,
    settings: &mut LoggedSettings,
    pids: &[i32],
) -> io::Result<()> {
    let has_one = |pid| core_scheduling_cookie(pid, Scope::Thread).is_ok_and(|cookie| cookie != 0);
    if settings.changes().is_empty()
        && pids.iter().filter_map(|pid| Pid::from_raw(*pid)).any(has_one)
    {
        return Ok(());
    }
    for stat in
        pids.iter().filter_map(|pid| procs.stat(*pid)).filter(|stat| !pids.contains(&stat.ppid))
    {
        settings.record(log, Change::Cookie(Identity { pid: stat.pid, start: stat.starttime }))?;
    }
    // A cookie can be passed on only by a thread that has it.
    let giver = || {
        create_core_scheduling_cookie(gettid(), Scope::Thread)
            .map_err(Into::into)
            .and_then(|()| cookie::push(pids))
    };
    std::thread::scope(|scope| scope.spawn(giver).join())
        .unwrap_or_else(|_| Err(io::ErrorKind::Other.into()))
}

/// Takes our cookie from these processes, those among them whose parents have ended too.
pub(crate) fn withdraw(
    procs: &Procs,
    log: &mut UndoLog,
    settings: &mut LoggedSettings,
    pids: &[i32],
) {
    if let Err(error) = cookie::push(pids) {
        log.failures += 1;
        tracing::warn!("cannot take a core-scheduling cookie back: {error}");
    }
    settings.undo(procs, log, |_| true);
}
