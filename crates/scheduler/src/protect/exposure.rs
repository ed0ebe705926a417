//! From switch records: the share of each group's run time that it spent beside each other group,
//! in one core or on one cache.

use std::collections::BTreeMap;
use std::time::Duration;

use types::{GroupId, Topology};

/// Time together within one kind of domain.
#[derive(Debug, Default)]
struct Tally {
    /// By CPU.
    domains: BTreeMap<u32, u32>,
    /// By domain: on how many of its CPUs each group is running, and since when on any.
    present: BTreeMap<u32, BTreeMap<GroupId, (u32, Duration)>>,
    ran: BTreeMap<GroupId, Duration>,
    /// The lower id first.
    together: BTreeMap<(GroupId, GroupId), Duration>,
}

impl Tally {
    fn switch(&mut self, at: Duration, cpu: u32, out: Option<GroupId>, next: Option<GroupId>) {
        let Some(domain) = self.domains.get(&cpu) else { return };
        let present = self.present.entry(*domain).or_default();
        if let Some(next) = next {
            present.entry(next).or_insert((0, at)).0 += 1;
        }
        let Some((out, (cpus, since))) = out.and_then(|out| Some((out, present.remove(&out)?)))
        else {
            return;
        };
        if cpus > 1 {
            present.insert(out, (cpus - 1, since));
            return;
        }
        *self.ran.entry(out).or_default() += at.saturating_sub(since);
        for (other, (_, theirs)) in present {
            let pair = (out.min(*other), out.max(*other));
            *self.together.entry(pair).or_default() += at.saturating_sub(since.max(*theirs));
        }
    }

    fn shares(&self) -> impl Iterator<Item = (GroupId, GroupId, f64)> {
        let both_ways =
            self.together.iter().flat_map(|(&(a, b), time)| [(a, b, time), (b, a, time)]);
        both_ways.filter_map(|(group, other, time)| {
            let ran = self.ran.get(&group).filter(|ran| !ran.is_zero())?;
            Some((group, other, time.div_duration_f64(*ran).min(1.0)))
        })
    }
}

/// Who has run beside whom.
#[derive(Debug, Default)]
pub struct Exposure {
    running: BTreeMap<u32, GroupId>,
    cores: Tally,
    caches: Tally,
    latest: Duration,
}

impl Exposure {
    /// Nothing has run yet.
    pub fn new(topology: &Topology) -> Self {
        let mut exposure = Self::default();
        for (number, core) in (0..).zip(&topology.cores) {
            exposure.cores.domains.extend(core.cpus.iter().map(|cpu| (cpu, number)));
            exposure.caches.domains.extend(core.cpus.iter().map(|cpu| (cpu, core.cache)));
        }
        exposure
    }

    /// A CPU went to this group, or to none. Give switches in order of time.
    pub fn switch(&mut self, at: Duration, cpu: u32, next: Option<GroupId>) {
        self.latest = self.latest.max(at);
        let out = match next {
            Some(next) => self.running.insert(cpu, next),
            None => self.running.remove(&cpu),
        };
        if out != next {
            self.cores.switch(self.latest, cpu, out, next);
            self.caches.switch(self.latest, cpu, out, next);
        }
    }

    /// Counts the turns that are under way, and forgets the groups that fail `keep`.
    pub fn settle(&mut self, keep: impl Fn(GroupId) -> bool) {
        let running = self.running.clone();
        running.keys().for_each(|cpu| self.switch(self.latest, *cpu, None));
        running.into_iter().for_each(|(cpu, group)| self.switch(self.latest, cpu, Some(group)));
        for tally in [&mut self.cores, &mut self.caches] {
            tally.ran.retain(|group, _| keep(*group));
            tally.together.retain(|(a, b), _| keep(*a) && keep(*b));
        }
    }

    /// A group, another, and the part of the first's run time that both spent in one core.
    pub fn in_cores(&self) -> impl Iterator<Item = (GroupId, GroupId, f64)> {
        self.cores.shares()
    }

    /// The same, on one last-level cache.
    pub fn on_caches(&self) -> impl Iterator<Item = (GroupId, GroupId, f64)> {
        self.caches.shares()
    }

    /// The least that the worst pair's share can be, if this many groups of one thread each keep
    /// every CPU busy. It is (m - 1) / (n - 1), for caches of m CPUs.
    pub fn bound(&self, groups: usize) -> Option<f64> {
        let cpus = self.caches.domains.len();
        let caches = self.caches.domains.values().collect::<std::collections::BTreeSet<_>>().len();
        (groups > cpus && cpus > 0)
            .then(|| (cpus as f64 / caches as f64 - 1.0) / (groups - 1) as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use types::Core;

    #[test]
    fn shares_are_of_each_groups_own_run_time_and_by_domain() {
        let cores = [("0-1", 0), ("2", 0), ("3", 1)]
            .map(|(cpus, cache)| Core::new(cpus.parse().unwrap(), cache));
        let topology = Topology { cores: cores.into(), ways: None };
        let mut exposure = Exposure::new(&topology);
        // Group 1 runs for 10 s, on two CPUs for some of it. 2 is its sibling for 4 s, and then
        // runs for 4 s after it. 3 is on another cache.
        for (at, cpu, group) in
            [(0, 0, 1), (0, 3, 3), (2, 2, 1), (6, 1, 2), (8, 2, 0), (10, 0, 0), (14, 2, 0)]
        {
            exposure.switch(
                Duration::from_secs(at),
                cpu,
                Some(GroupId(group)).filter(|id| id.0 > 0),
            );
        }
        exposure.settle(|_| true);
        let [one, two] = [1, 2].map(GroupId);
        assert_eq!(exposure.on_caches().collect::<Vec<_>>(), [(one, two, 0.4), (two, one, 0.5)]);
        assert_eq!(exposure.in_cores().collect::<Vec<_>>(), [(one, two, 0.25), (two, one, 0.5)]);
        assert_eq!((exposure.bound(9), exposure.bound(4)), (Some(0.125), None));
    }
}
