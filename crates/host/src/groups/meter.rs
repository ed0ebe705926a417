//! Reads what one group's threads have done, and what kind of job it is.

use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use types::{CpuSet, Reading};

use super::busy::{Busy, Done};
use crate::process::affinity;
use crate::procfs::files::{FileScanner, Kinds};
use crate::procfs::procs::Procs;
use crate::procfs::vms;

/// Threads are looked at this often even when nothing asks for it.
const THREADS_EVERY: Duration = Duration::from_secs(4);
/// Open files are searched for a GPU or a VM after as long again as the group has lived, up to this.
const FILES_EVERY: Duration = Duration::from_secs(20);
/// A thread is busy if it has this part of the busiest one's CPU time.
const BUSY: u32 = 10;
/// A group that waits this many times as long as it runs has its runnable threads counted, unless it
/// has more threads than this.
const STARVED: u32 = 3;
const MOST_COUNTED: usize = 64;

#[derive(Debug)]
pub(crate) struct ThreadMeter {
    /// Busiest first, as of the last look.
    pub threads: Vec<i32>,
    pub busy: Busy,
    /// CPU time since the last look, if that was one window ago or it has had the same company since.
    unlooked_cpu: Option<Duration>,
    born: Instant,
    files_due: Instant,
    /// The search of open files that is under way.
    scan: Option<Receiver<Kinds>>,
    /// Its processes and the number of threads of each, when a pause last began.
    shape: Vec<(i32, usize)>,
    /// Its virtual machines, as of the last search.
    vms: Vec<i32>,
    /// The process of its busiest thread.
    busiest: Option<i32>,
    /// Its own CPU quota, as of the last search.
    quota: Option<f64>,
    /// Whether its processes are ranks, as of the last search.
    are_ranks: bool,
    /// We have capped it since that search began, so what that finds may be our own doing.
    pub is_capped: bool,
}

impl Default for ThreadMeter {
    fn default() -> Self {
        let (now, (threads, busy, vms)) = (Instant::now(), Default::default());
        Self {
            threads,
            busy,
            unlooked_cpu: None,
            born: now,
            files_due: now,
            scan: None,
            shape: Vec::new(),
            vms,
            busiest: None,
            quota: None,
            are_ranks: false,
            is_capped: false,
        }
    }
}

impl ThreadMeter {
    /// Starts a search of open files. Once it has ended, `identify` or the next reading gives the result.
    pub fn scan(&mut self, scanner: &FileScanner, mut pids: Vec<i32>) {
        pids.sort_by_key(|pid| Some(*pid) != self.busiest);
        (self.scan, self.is_capped) = (Some(scanner.scan(pids)), false);
        self.files_due = Instant::now() + self.born.elapsed().min(FILES_EVERY);
    }

    /// Call as a pause begins. A VM or a GPU job that has started in its last turn has brought new threads, and
    /// the search then ends the pause early.
    pub fn scan_if_changed(&mut self, procs: &Procs, scanner: &FileScanner, pids: Vec<i32>) {
        let shape = Vec::from_iter(pids.iter().map(|&pid| (pid, procs.thread_count(pid))));
        if self.scan.is_none() && std::mem::replace(&mut self.shape, shape) != self.shape {
            self.scan(scanner, pids);
        }
    }

    pub fn wants_scan(&self) -> bool {
        self.scan.is_none() && Instant::now() >= self.files_due
    }

    pub fn wants_look(&self) -> bool {
        self.wants_scan() || self.busy.unseen() >= THREADS_EVERY
    }

    /// What kind of job the group is, if a search has ended since that was last said.
    pub fn identify(&mut self, procs: &Procs) -> Option<Reading> {
        let kinds = self.scan.as_ref()?.try_recv().ok()?;
        let mut reading = Reading::default();
        (reading.gpu, reading.vm) = (Some(kinds.gpu), Some(!kinds.vms.is_empty()));
        reading.program = kinds.program;
        self.quota = if self.is_capped { self.quota } else { kinds.quota };
        (self.vms, self.are_ranks, self.scan) = (kinds.vms, kinds.is_rank, None);
        reading.migrating = self.is_migrating(procs);
        Some(reading)
    }

    fn is_migrating(&self, procs: &Procs) -> Option<bool> {
        self.vms.iter().filter_map(|&pid| vms::is_migrating(procs.root(), pid)).max()
    }

    /// A window's reading, given the group's `cpu` time in it. `plain` says that it had the same
    /// company as in its last window, and with `threads_of`, every thread of those processes is looked at.
    pub fn read(
        &mut self,
        procs: &Procs,
        cpu: Duration,
        plain: bool,
        threads_of: Option<&[i32]>,
    ) -> Reading {
        let mut reading = self.identify(procs).unwrap_or_default();
        reading.cpu = cpu;
        self.busy.note_cpu(cpu);
        reading.migrating = reading.migrating.or_else(|| self.is_migrating(procs));
        self.unlooked_cpu = self
            .unlooked_cpu
            .filter(|before| plain || (threads_of.is_some() && before.is_zero()))
            .map(|before| before + cpu);
        let Some(pids) = threads_of else { return reading };
        let (wait, allowed, runnable) = self.look_at_threads(procs, pids);
        reading.runnable = runnable;
        // The look may span several windows; this one gets its part of the wait.
        reading.wait = self.unlooked_cpu.map(|all| match all {
            Duration::ZERO => wait,
            _ => wait.mul_f64(cpu.div_duration_f64(all)),
        });
        reading.allowed = Some(allowed);
        reading.team = Some(self.busy.team(self.are_ranks));
        self.unlooked_cpu = Some(Duration::ZERO);
        reading
    }

    /// Looks at its threads between two windows.
    pub fn look(&mut self, procs: &Procs, pids: &[i32]) {
        self.look_at_threads(procs, pids);
        self.unlooked_cpu = Some(Duration::ZERO);
    }

    /// Time waited since the last look, and where the busy threads may run. An idle `mpirun` may
    /// run anywhere, while its ranks are bound. In a crowd, also how many threads want a CPU now.
    fn look_at_threads(&mut self, procs: &Procs, pids: &[i32]) -> (Duration, CpuSet, Option<u32>) {
        let (span, done) = (self.busy.unseen(), self.busy.look(procs, pids));
        let mut waited: Duration = done.iter().map(|done| done.waited).sum();
        let mut ran =
            Vec::from_iter(done.into_iter().map(|Done { ran, tid, pid, .. }| (ran, tid, pid)));
        ran.sort_by(|a, b| b.cmp(a));
        self.threads = ran.iter().map(|(_, tid, _)| *tid).collect();
        self.busiest = ran.first().map(|(.., pid)| *pid);
        let least = ran.first().map_or(Duration::ZERO, |(most, ..)| *most / BUSY);
        let busy =
            ran.iter().filter(|(run, tid, _)| *run > least || self.busy.sleeps_at_barriers(*tid));
        let mut allowed = CpuSet::default();
        busy.filter_map(|(_, tid, _)| affinity::of(*tid))
            .for_each(|set| allowed.extend(set.iter()));
        let used: Duration = ran.iter().map(|(run, ..)| *run).sum();
        // The kernel counts a throttled thread as waiting, though no free CPU would serve it.
        if let Some(quota) = self.quota {
            waited = waited.min(span.mul_f64(quota).saturating_sub(used));
        }
        let is_starved = waited >= STARVED * used;
        let most = self.quota.map_or(u32::MAX, |quota| quota.ceil() as u32);
        let runnable = || {
            most.min(ran.iter().filter(|(_, tid, pid)| procs.is_runnable(*pid, *tid)).count() as u32)
        };
        (waited, allowed, (is_starved && ran.len() <= MOST_COUNTED).then(runnable))
    }
}
