//! Reads what the groups have done.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use types::{CpuSet, GroupId, Reading, Strain};

use super::table::GroupTable;
use crate::procfs::strain::StrainCounters;

impl GroupTable {
    /// What a group has done since the last call. `plain` says that no group was paused
    /// meanwhile, and `closely` asks for its threads' waits and CPUs, which costs more.
    pub fn read(&mut self, id: GroupId, plain: bool, closely: bool) -> Option<Reading> {
        Some(self.groups.get_mut(&id)?.read(&self.procs, &self.scanner, plain, closely))
    }

    /// The CPU time that a paused group has had since the last call. No reading will have it.
    pub fn skip(&mut self, id: GroupId) -> Duration {
        self.groups.get_mut(&id).map_or(Duration::ZERO, |group| group.take_cpu(&self.procs).0)
    }

    /// What kind of job a group is, if a search of its open files has ended since its last reading.
    pub fn identify(&mut self, id: GroupId) -> Option<Reading> {
        self.groups.get_mut(&id)?.meter.identify(&self.procs)
    }

    /// Wakes an edge-triggered poll whenever such a search has found a GPU or a virtual machine.
    pub fn search_alarm(&self) -> BorrowedFd<'_> {
        self.scanner.alarm.as_fd()
    }

    /// Whether a pause is holding. `None` if there is none, or it is too young to tell.
    pub fn confirm(&mut self, id: GroupId) -> Option<bool> {
        self.groups.get_mut(&id)?.confirm(&self.procs, &mut self.log, &mut self.controllers)
    }

    /// What a service has had to put up with on these CPUs since the last call. `None` at the first.
    pub fn strain(&mut self, id: GroupId, cpus: &CpuSet) -> Option<Strain> {
        // A job's clocks count its gangs' time too.
        let whole = self.groups.iter_mut().filter(|(_, group)| group.job.is_none());
        let times = whole.map(|(id, group)| (*id, group.cpu_time(&self.procs))).collect();
        let service = self.groups.get_mut(&id)?;
        let all = service.pids().into_iter().flat_map(|pid| self.procs.threads(pid));
        let busiest = &service.meter.threads;
        let threads = busiest.iter().copied().chain(all.filter(|tid| !busiest.contains(tid)));
        let mut now = StrainCounters::take(&self.procs, cpus, threads, times)?;
        let strain = service.strain.as_ref().map(|before| now.since(before, cpus));
        service.strain = Some(now);
        strain
    }
}
