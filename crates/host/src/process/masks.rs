//! Holds processes to CPUs by their threads' affinity, and remembers what that was. A cpuset
//! overwrites it too, so the record is needed either way.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use serde::{Deserialize, Serialize};
use types::CpuSet;

use super::{affinity, ourselves};
use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;

/// Where a process's threads could run. `None` is anywhere, on CPUs that are offline now too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Masks {
    pub who: Identity,
    /// That of its first thread, which stands for every thread and child that is not named.
    rest: Option<CpuSet>,
    threads: BTreeMap<i32, Option<CpuSet>>,
}

/// If all its own CPUs have gone offline, the kernel would let it run anywhere too.
fn put(tid: i32, original: Option<&CpuSet>) -> io::Result<()> {
    affinity::set(tid, original).or_else(|_| affinity::set(tid, None))
}

/// Where each of these threads may run now, leaving out those that have ended.
fn masks_of(tids: impl IntoIterator<Item = i32>) -> Vec<(i32, CpuSet)> {
    tids.into_iter().filter_map(|tid| Some((tid, affinity::of(tid)?))).collect()
}

/// Does something that moves tasks between cpusets. Before Linux 6.2 that unpins them all.
pub(crate) fn keeping_pins<T>(procs: &Procs, act: impl FnOnce() -> T) -> T {
    let before = masks_of(procs.all().into_iter().flat_map(|pid| procs.threads(pid)));
    let outcome = act();
    for (tid, cpus) in before {
        if affinity::of(tid).is_some_and(|now| now != cpus) {
            // One that we may not set, we could not have moved.
            let _ = affinity::set(tid, Some(&cpus));
        }
    }
    outcome
}

/// One group's threads.
#[derive(Debug, Default)]
pub(crate) struct Pins {
    /// Where each could run by its own choice, and where we left it.
    threads: BTreeMap<i32, (Option<CpuSet>, CpuSet)>,
    /// Our own CPUs at that time.
    ours: CpuSet,
}

impl Pins {
    /// Call before any change. A mask that we left, on this thread or on one that it may have
    /// inherited it from, is ours, and so is the whole `held` set. Any other is the thread's own.
    pub fn read(
        &mut self,
        procs: &Procs,
        pids: &BTreeSet<i32>,
        online: &CpuSet,
        held: Option<&CpuSet>,
    ) -> Vec<Masks> {
        let before = std::mem::take(&mut self.threads);
        let read = |stat: procfs::process::Stat| {
            let found = masks_of(procs.threads(stat.pid));
            // A CPU that is going offline leaves every mask, ours too, before it leaves `online`.
            // Ours is read last, so that it has lost any CPU that theirs have.
            let leaving = self.ours.without(&ourselves::ours().unwrap_or_default());
            let staying = online.without(&leaving);
            let mut threads = BTreeMap::new();
            for (tid, now) in found {
                let on_those = now.without(&leaving);
                let mut gang_members = [tid, stat.pid, stat.ppid]
                    .into_iter()
                    .filter_map(|id| before.get(&id))
                    .chain(before.values());
                let original = match gang_members.find(|(_, left)| left.and(&staying) == on_those) {
                    Some((original, _)) => original.clone(),
                    None if online.is_within(&now) || held == Some(&now) => None,
                    None => Some(now.clone()),
                };
                threads.insert(tid, original.clone());
                self.threads.insert(tid, (original, now));
            }
            let rest = threads.get(&stat.pid).cloned().flatten();
            threads.retain(|_, cpus| *cpus != rest);
            Masks { who: Identity { pid: stat.pid, start: stat.starttime }, rest, threads }
        };
        pids.iter().filter_map(|pid| procs.stat(*pid)).map(read).collect()
    }

    /// Every CPU that some thread could run on by its own choice.
    pub fn reach(&self, online: &CpuSet) -> CpuSet {
        let distinct: BTreeSet<&CpuSet> =
            self.threads.values().map(|(own, _)| own.as_ref().unwrap_or(online)).collect();
        distinct.into_iter().flat_map(CpuSet::iter).collect()
    }

    /// Call after a change.
    pub fn note(&mut self) {
        self.ours = ourselves::ours().unwrap_or_default();
        self.threads
            .iter_mut()
            .for_each(|(tid, (_, left))| *left = affinity::of(*tid).unwrap_or_default());
    }

    /// Returns every thread to its own choice.
    pub fn release(&mut self, online: &CpuSet) -> io::Result<()> {
        let mut outcome = Ok(());
        for (tid, (original, _)) in std::mem::take(&mut self.threads) {
            if affinity::of(tid).is_some_and(|now| now != *original.as_ref().unwrap_or(online)) {
                outcome = outcome.and(put(tid, original.as_ref()));
            }
        }
        outcome
    }
}

impl Masks {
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
            let wanted = both.as_ref().unwrap_or(cpus);
            if affinity::of(tid).as_ref() == Some(wanted) {
                Ok(())
            } else {
                affinity::set(tid, Some(wanted))
            }
        })
    }

    /// After a crash: puts its threads back, and those of its descendants that have what they
    /// inherited from it. The `recorded` ones speak for themselves.
    pub fn put_back(&self, procs: &Procs, recorded: &[i32]) -> io::Result<bool> {
        if procs.stat(self.who.pid).is_none_or(|stat| stat.starttime != self.who.start) {
            return Ok(false);
        }
        let held = affinity::of(self.who.pid);
        for pid in procs.tree(self.who.pid, recorded) {
            let ours = |tid: &i32| pid == self.who.pid || affinity::of(*tid) == held;
            for tid in procs.threads(pid).into_iter().filter(ours) {
                put(tid, self.original(tid))
                    .or_else(|error| if pid == self.who.pid { Err(error) } else { Ok(()) })?;
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_that_is_going_offline_is_not_taken_for_a_threads_own_pinning() {
        let (procs, pids) = (Procs::new("/proc".as_ref()), [std::process::id() as i32].into());
        let now = affinity::of(0).unwrap();
        // It is still online, and was in every mask that we left, but is in none now.
        let online: CpuSet = now.iter().chain([4096]).collect();
        let is_pinned = |we_lost_it_too: bool| {
            let mut pins = Pins::default();
            pins.read(&procs, &pids, &now, None);
            pins.note();
            pins.threads.values_mut().for_each(|(_, left)| left.clone_from(&online));
            pins.ours.extend(we_lost_it_too.then_some(4096));
            pins.read(&procs, &pids, &online, Some(&online))[0].is_pinned()
        };
        assert_eq!((is_pinned(true), is_pinned(false)), (false, true));
    }
}
