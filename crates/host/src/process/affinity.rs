//! Reads and moves threads' CPU affinity.

use std::io;
use std::path::Path;

use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{self, sched_getaffinity, sched_setaffinity};
use types::{CpuSet, Move};

use crate::procfs::procs::Procs;

/// Where a thread may run. Zero is the calling thread.
pub(crate) fn of(tid: i32) -> Option<CpuSet> {
    let mask = sched_getaffinity(Pid::from_raw(tid)).ok()?;
    let cpus = (0..thread::CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu));
    Some(cpus.take(mask.count() as usize).map(|cpu| cpu as u32).collect())
}

/// These CPUs, as the kernel takes them.
pub fn affinity_mask(cpus: &CpuSet) -> thread::CpuSet {
    let mut mask = thread::CpuSet::new();
    let possible = cpus.iter().map(|cpu| cpu as usize).filter(|cpu| *cpu < thread::CpuSet::MAX_CPU);
    possible.for_each(|cpu| mask.set(cpu));
    mask
}

/// Gives the CPUs `to` to each thread of a process that has just the CPUs `from`. One that may not be changed stays.
pub fn replace_affinity(proc_root: &Path, pid: i32, from: &CpuSet, to: &CpuSet) {
    let chosen = Procs::new(proc_root).threads(pid).into_iter();
    chosen.filter(|tid| of(*tid).as_ref() == Some(from)).for_each(|tid| _ = set(tid, Some(to)));
}

/// `None` is anywhere. That the thread has gone is no error.
pub(crate) fn set(tid: i32, cpus: Option<&CpuSet>) -> io::Result<()> {
    let anywhere = || affinity_mask(&(0..thread::CpuSet::MAX_CPU as u32).collect());
    let mask = cpus.map_or_else(anywhere, affinity_mask);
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
