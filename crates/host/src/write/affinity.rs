//! Reads and moves threads' CPU affinity.

use std::io;

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{self, sched_getaffinity, sched_setaffinity};
use types::{CpuSet, Move};

use crate::read::procs::Procs;

/// Where a thread may run. Zero is the calling thread.
pub(crate) fn of(tid: i32) -> Option<CpuSet> {
    let mask = sched_getaffinity(Pid::from_raw(tid)).ok()?;
    let cpus = (0..thread::CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    Some(cpus.take(mask.count() as usize).map(|cpu| cpu as u32).collect())
}

/// `None` is anywhere. That the thread has gone is no error.
pub(crate) fn set(tid: i32, cpus: Option<&CpuSet>) -> io::Result<()> {
    let mut mask = thread::CpuSet::new();
    let wanted = |cpu: &usize| cpus.is_none_or(|cpus| cpus.contains(*cpu as u32));
    (0..thread::CpuSet::MAX_CPU).filter(wanted).for_each(|cpu| mask.set(cpu));
    match sched_setaffinity(Pid::from_raw(tid), &mask) {
        Err(Errno::SRCH) => Ok(()),
        set => Ok(set?),
    }
}

/// Moves the threads that are pinned within `from`. Returns whether there were any.
pub(crate) fn apply(procs: &Procs, pid: i32, Move { from, to }: &Move) -> io::Result<bool> {
    let mut any = false;
    for tid in procs.threads(pid) {
        let Some(now) = of(tid).filter(|now| now.shared(from) == now.len()) else { continue };
        let mut mask = thread::CpuSet::new();
        let moved = from.iter().zip(to.iter()).filter(|(old, _)| now.contains(*old));
        moved.for_each(|(_, new)| mask.set(new as usize));
        match sched_setaffinity(Pid::from_raw(tid), &mask) {
            Err(Errno::SRCH) => {}
            set => any = set.map(|()| true)?,
        }
    }
    Ok(any)
}

pub(crate) fn undo(procs: &Procs, pid: i32, moved: &Move) -> io::Result<bool> {
    apply(procs, pid, &Move { from: moved.to.clone(), to: moved.from.clone() })
}
