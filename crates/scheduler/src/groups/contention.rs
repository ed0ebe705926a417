//! Which CPUs are contended, judged on each group's own allowed CPUs.

use std::collections::BTreeMap;

use types::{CpuSet, Cpus, Machine};

use crate::input::tuning::ONSET;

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
    pub fn excess(&self, cpus: &CpuSet) -> f64 {
        let captive = |(set, demand): (&&CpuSet, &f64)| match set.shared(cpus) {
            0 => 0.0,
            shared => (demand - (set.len() - shared) as f64).max(0.0),
        };
        let own = self.by_set.iter().map(captive).sum::<f64>() - cpus.len() as f64;
        let under_quota = self.machine.capacity.0 < self.machine.cpus.len() as f64;
        if under_quota { own.max(self.total() - self.machine.capacity.0) } else { own }
    }

    /// How many times over these CPUs are wanted. It is 1 while there is room.
    pub fn load(&self, cpus: &CpuSet) -> f64 {
        1.0 + self.excess(cpus).max(0.0) / self.machine.capacity.0.min(cpus.len().max(1) as f64)
    }

    /// Every CPU that is contended. `already` says that some were, a moment ago.
    pub fn contended(&self, already: bool) -> CpuSet {
        // Contention ends at a lower level than it begins, so that noise cannot switch it on and off.
        let threshold = if already { ONSET / 3.0 } else { ONSET };
        let sets = self.by_set.keys().copied();
        sets.filter(|set| self.excess(set) > threshold).flat_map(CpuSet::iter).collect()
    }
}
