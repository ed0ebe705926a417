//! Measures what a service has had to put up with between two readings of its latency.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use types::{CpuSet, GroupId, Strain};

use super::machine::IdleClock;
use super::procs::Procs;

/// Of a service's threads, this many are looked at.
const MOST_THREADS: usize = 128;

/// Running totals at one moment.
#[derive(Debug)]
pub(crate) struct StrainCounters {
    at: Instant,
    /// Each of the service's threads' time run and time waited.
    threads: BTreeMap<i32, (Duration, Duration)>,
    /// Every group's CPU time.
    groups: BTreeMap<GroupId, Duration>,
    idle_and_stolen: [Duration; 2],
}

impl StrainCounters {
    /// The busiest `threads` come first.
    pub fn take(
        procs: &Procs,
        cpus: &CpuSet,
        threads: impl Iterator<Item = i32>,
        groups: BTreeMap<GroupId, Duration>,
    ) -> Option<Self> {
        let threads = threads
            .take(MOST_THREADS)
            .filter_map(|tid| Some((tid, procs.run_and_wait(tid, tid)?)))
            .collect();
        let idle_and_stolen = IdleClock::new(procs.root()).idle_and_stolen(cpus)?;
        Some(Self { at: Instant::now(), threads, groups, idle_and_stolen })
    }

    pub fn since(&self, before: &Self, cpus: &CpuSet) -> Strain {
        let mut strain = Strain { span: self.at - before.at, ..Strain::default() };
        for (now, then) in
            self.threads.iter().filter_map(|(tid, now)| Some((now, before.threads.get(tid)?)))
        {
            strain.ran += now.0.saturating_sub(then.0);
            strain.waited += now.1.saturating_sub(then.1);
        }
        let grown = |(id, now): (&GroupId, &Duration)| {
            now.saturating_sub(before.groups.get(id).copied().unwrap_or(*now))
        };
        let [idle, stolen] =
            [0, 1].map(|at| self.idle_and_stolen[at].saturating_sub(before.idle_and_stolen[at]));
        let accounted = idle + self.groups.iter().map(grown).sum::<Duration>();
        // Some kernels charge stolen time to whatever was running.
        strain.lost = (strain.span * cpus.len() as u32).saturating_sub(accounted).max(stolen);
        strain
    }
}
