//! Holds processes to CPUs by their threads' affinity, and remembers what that was. A cpuset
//! overwrites it too, so the record is needed either way.

use std::collections::BTreeMap;
use std::io;

use engine::CpuSet;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{self, sched_setaffinity};
use serde::{Deserialize, Serialize};

use crate::affinity;
use crate::process::Identity;
use crate::procs::Procs;

/// Where a process's threads could run. `None` is anywhere, on CPUs that are offline now too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Masks {
    pub who: Identity,
    /// That of its first thread, which stands for every thread and child that is not named.
    rest: Option<CpuSet>,
    threads: BTreeMap<i32, Option<CpuSet>>,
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

impl Masks {
    pub fn read(procs: &Procs, pid: i32, online: &CpuSet) -> Option<Self> {
        let of = |tid| affinity::of(tid).filter(|cpus| !online.is_within(cpus));
        let (who, rest) = (Identity { pid, start: procs.stat(pid)?.starttime }, of(pid));
        let threads = procs.threads(pid).into_iter().map(|tid| (tid, of(tid)));
        Some(Self { who, threads: threads.filter(|(_, cpus)| *cpus != rest).collect(), rest })
    }

    /// For a child that was born while its parent was held.
    pub fn inherited(&self, who: Identity) -> Self {
        Self { who, rest: self.rest.clone(), threads: BTreeMap::new() }
    }

    pub fn is_pinned(&self) -> bool {
        self.rest.is_some() || !self.threads.is_empty()
    }

    fn original(&self, tid: i32) -> Option<&CpuSet> {
        self.threads.get(&tid).unwrap_or(&self.rest).as_ref()
    }

    /// A thread keeps its own pinning as far as that lies within `cpus`.
    pub fn hold(&self, procs: &Procs, cpus: &CpuSet) -> io::Result<()> {
        procs.threads(self.who.pid).into_iter().try_for_each(|tid| {
            let both = self.original(tid).map(|own| own.and(cpus)).filter(|both| !both.is_empty());
            set(tid, Some(both.as_ref().unwrap_or(cpus)))
        })
    }

    /// Puts its threads back, and its descendants where they still have what they inherited from it.
    pub fn put_back(&self, procs: &Procs) -> io::Result<bool> {
        if procs.stat(self.who.pid).is_none_or(|stat| stat.starttime != self.who.start) {
            return Ok(false);
        }
        let held = affinity::of(self.who.pid);
        for pid in procs.tree(self.who.pid, &[]) {
            let ours = |tid: &i32| pid == self.who.pid || affinity::of(*tid) == held;
            for tid in procs.threads(pid).into_iter().filter(ours) {
                // If all its own CPUs have gone offline, the kernel would let it run anywhere too.
                let outcome = set(tid, self.original(tid)).or_else(|_| set(tid, None));
                outcome.or_else(|error| if pid == self.who.pid { Err(error) } else { Ok(()) })?;
            }
        }
        Ok(true)
    }
}
