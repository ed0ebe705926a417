//! Which groups compete for CPUs, judged on each group's own allowed CPUs, and which of them are
//! pinned there while other CPUs are free.

use std::collections::BTreeMap;

use crate::group::Group;
use crate::{CpuSet, Cpus, GroupId, Machine, Move};

/// CPUs are contended once demand passes them by `ONSET` CPUs, and until it falls below `END`.
/// These are amounts and not ratios: one thread too many stalls a barrier job of any width.
const ONSET: f64 = 0.15;
const END: f64 = 0.05;

/// The demand on each distinct set of allowed CPUs.
pub(crate) struct Demand<'a> {
    machine: &'a Machine,
    by_set: BTreeMap<&'a CpuSet, f64>,
}

impl<'a> Demand<'a> {
    pub fn new(machine: &'a Machine, groups: impl Iterator<Item = (&'a CpuSet, Cpus)>) -> Self {
        let mut by_set = BTreeMap::new();
        for (allowed, demand) in groups {
            *by_set.entry(allowed).or_default() += demand.0;
        }
        Self { machine, by_set }
    }

    fn total(&self) -> f64 {
        self.by_set.values().sum()
    }

    /// Demand that cannot be met on `cpus`, even if groups that may run elsewhere do so.
    fn excess(&self, cpus: &CpuSet) -> f64 {
        let captive = |(set, demand): (&&CpuSet, &f64)| match set.shared(cpus) {
            0 => 0.0,
            shared => (demand - (set.len() - shared) as f64).max(0.0),
        };
        let own = self.by_set.iter().map(captive).sum::<f64>() - cpus.len() as f64;
        let under_quota = self.machine.capacity.0 < self.machine.cpus.len() as f64;
        if under_quota { own.max(self.total() - self.machine.capacity.0) } else { own }
    }

    /// Every CPU that is contended. `already` says that some were, a moment ago.
    pub fn contended(&self, already: bool) -> CpuSet {
        let threshold = if already { END } else { ONSET };
        let sets = self.by_set.keys().copied();
        sets.filter(|set| self.excess(set) > threshold).flat_map(CpuSet::iter).collect()
    }
}

/// The youngest group that is pinned among others while enough CPUs are free for it.
pub(crate) fn misplaced(
    machine: &Machine,
    groups: &BTreeMap<GroupId, Group>,
    outside: Cpus,
) -> Option<(GroupId, Move)> {
    let wants = |group: &Group| group.demand.unwrap_or_default();
    let pinned = |group: &Group| group.allowed.len() < machine.cpus.len() && wants(group).0 > ONSET;
    if !groups.values().any(pinned) {
        return None;
    }
    let demand = Demand::new(machine, groups.values().map(|g| (&g.allowed, wants(g))));
    let taken: CpuSet =
        groups.values().filter(|g| pinned(g)).flat_map(|g| g.allowed.iter()).collect();
    let free: Vec<u32> = machine.cpus.iter().filter(|&cpu| !taken.contains(cpu)).collect();
    let floating: f64 = groups.values().filter(|g| !pinned(g)).map(|g| wants(g).0).sum();
    let room = (free.len() as f64 - floating - outside.0).round() as usize;
    let (&id, group) = groups.iter().rev().find(|(_, group)| {
        let excess = demand.excess(&group.allowed);
        let on_its_own = wants(group).0 - group.allowed.len() as f64;
        pinned(group)
            && group.moved.is_none()
            && group.allowed.len() <= room
            && excess > ONSET + on_its_own.max(0.0)
    })?;
    let to = free.into_iter().take(group.allowed.len()).collect();
    Some((id, Move { from: group.allowed.clone(), to }))
}
