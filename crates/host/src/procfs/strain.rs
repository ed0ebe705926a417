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
    /// The time that went to no group in the span that ended here.
    lost: Duration,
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
        Some(Self { at: Instant::now(), threads, groups, idle_and_stolen, lost: Duration::ZERO })
    }

    /// A reading tells of a stall up to one period late, since the service reports by a clock of its own, and has
    /// a backlog to clear. So the lost time is that of this span or of the one before, whichever is more.
    pub fn since(&mut self, before: &Self, cpus: &CpuSet) -> Strain {
        let mut strain = Strain { span: self.at - before.at, ..Strain::default() };
        for (now, then) in
            self.threads.iter().filter_map(|(tid, now)| Some((now, before.threads.get(tid)?)))
        {
            strain.ran += now.0.saturating_sub(then.0);
            strain.waited += now.1.saturating_sub(then.1);
        }
        // A new group's time all counts, or its start would look like a stall.
        let grown = |(id, now): (&GroupId, &Duration)| {
            now.saturating_sub(before.groups.get(id).copied().unwrap_or_default())
        };
        let [idle, stolen] =
            [0, 1].map(|at| self.idle_and_stolen[at].saturating_sub(before.idle_and_stolen[at]));
        let accounted = idle + self.groups.iter().map(grown).sum::<Duration>();
        // Some kernels charge stolen time to whatever was running.
        self.lost = (strain.span * cpus.len() as u32).saturating_sub(accounted).max(stolen);
        strain.lost = self.lost.max(before.lost);
        strain
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_counts_for_two_readings_and_a_new_group_is_no_stall() {
        let (began, cpus, ms) = (Instant::now(), CpuSet::from_iter([0]), Duration::from_millis);
        let counters = |at, times: &[u64]| StrainCounters {
            at: began + ms(at),
            threads: BTreeMap::new(),
            groups: (0..).map(GroupId).zip(times.iter().copied().map(ms)).collect(),
            idle_and_stolen: [Duration::ZERO; 2],
            lost: Duration::ZERO,
        };
        let mut before = counters(0, &[0]);
        let spans = [(100, &[70][..]), (200, &[170]), (300, &[270]), (400, &[290, 80])];
        let lost = spans.map(|(at, times)| {
            let mut now = counters(at, times);
            let lost = now.since(&before, &cpus).lost;
            before = now;
            lost
        });
        assert_eq!(lost, [30, 30, 0, 0].map(ms));
    }
}
