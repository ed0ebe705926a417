//! Which CPUs share a core, which cores share a cache, and how that cache can be split.

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;

/// One physical core.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Core {
    /// Its online hardware threads.
    pub cpus: CpuSet,
    /// Names its last-level cache.
    pub cache: u32,
    /// Its NUMA node.
    #[serde(default)]
    pub node: u32,
}

impl Core {
    /// A core of these CPUs, on this cache and the first node.
    pub fn new(cpus: CpuSet, cache: u32) -> Self {
        Self { cpus, cache, node: 0 }
    }
}

/// How the last-level caches can be split.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ways {
    /// How many each has: 64 at most.
    pub count: u32,
    /// The fewest that a mask may have.
    pub least: u32,
    /// How many masks there may be, the default one apart.
    pub masks: u32,
    /// The mask of those that devices may fill too, whoever has them.
    #[serde(default)]
    pub shareable: u64,
}

/// The machine's cores and caches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    /// Lowest CPU first. While this is empty, each CPU is taken for a core, and all share a cache.
    pub cores: Vec<Core>,
    /// `None` without resctrl.
    pub ways: Option<Ways>,
}

impl Topology {
    /// These CPUs in an order in which neighbours share a core, and then a cache, and then a node. Each comes
    /// with its node and its cache. Those of no known core come last.
    pub fn in_order(&self, cpus: &CpuSet) -> Vec<(u32, [u32; 2])> {
        let mut cores = Vec::from_iter(&self.cores);
        cores.sort_by_key(|core| (core.node, core.cache));
        let known: CpuSet = cores.iter().flat_map(|core| core.cpus.iter()).collect();
        let places =
            cores.iter().flat_map(|it| it.cpus.iter().map(|cpu| (cpu, [it.node, it.cache])));
        let unknown = cpus.iter().filter(|cpu| !known.contains(*cpu)).map(|cpu| (cpu, [0; 2]));
        places.filter(|(cpu, _)| cpus.contains(*cpu)).chain(unknown).collect()
    }

    /// The cores that lie wholly within `cpus`, and share no CPU with an earlier one.
    pub fn whole_cores(&self, cpus: &CpuSet) -> Vec<Core> {
        if self.cores.is_empty() {
            return cpus.iter().map(|cpu| Core::new([cpu].into_iter().collect(), 0)).collect();
        }
        let mut left = cpus.clone();
        let whole = |core: &&Core| {
            let within = !core.cpus.is_empty() && core.cpus.is_within(&left);
            left = left.without(&core.cpus);
            within
        };
        self.cores.iter().filter(whole).cloned().collect()
    }
}
