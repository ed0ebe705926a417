//! Measures who runs beside whom, from the kernel's switch records.

use std::collections::{BTreeMap, HashMap};

use api::protocol::{Beside, ExposureReport};
use pmu::Switches;
use scheduler::Exposure;
use types::{CpuSet, GroupId, Topology};

pub struct Neighbours {
    switches: Switches,
    exposure: Exposure,
    slots: u64,
}

impl Neighbours {
    /// It is slow. The error says why nothing can be measured.
    pub fn open(cpus: &CpuSet, mut topology: Topology) -> Result<Self, String> {
        let switches = Switches::open(cpus).map_err(|error| {
            format!("who runs beside whom is not measured: {error}; it needs CAP_PERFMON")
        })?;
        topology.cores.iter_mut().for_each(|core| core.cpus = core.cpus.and(cpus));
        Ok(Self { switches, exposure: Exposure::new(&topology), slots: 0 })
    }

    /// Call as each slot ends, with every group's processes.
    pub fn read(&mut self, members: &BTreeMap<GroupId, Vec<i32>>) {
        let each = members.iter().flat_map(|(id, pids)| pids.iter().map(|pid| (*pid as u32, *id)));
        let owners: HashMap<u32, GroupId> = each.collect();
        for (at, cpu, pid) in self.switches.take() {
            self.exposure.switch(at, cpu, owners.get(&pid).copied());
        }
        self.exposure.settle(|id| members.contains_key(&id));
        self.slots += 1;
    }

    /// `busy` is the number of groups that use CPU time.
    pub fn report(&self, name: impl Fn(GroupId) -> Option<String>, busy: usize) -> ExposureReport {
        let table = |shares: &mut dyn Iterator<Item = (GroupId, GroupId, f64)>| {
            let mut table: BTreeMap<String, BTreeMap<String, f64>> = BTreeMap::new();
            for (group, other, share) in
                shares.filter_map(|(a, b, share)| Some((name(a)?, name(b)?, share)))
            {
                table.entry(group).or_default().insert(other, share);
            }
            table
        };
        let cache = table(&mut self.exposure.on_caches());
        let pairs = cache
            .iter()
            .flat_map(|(group, row)| row.iter().map(move |(other, share)| (group, other, *share)));
        let worst = pairs.max_by(|a, b| a.2.total_cmp(&b.2));
        ExposureReport {
            worst: worst.map(|(group, other, share)| Beside {
                group: group.clone(),
                other: other.clone(),
                share,
            }),
            bound: self.exposure.bound(busy),
            core: table(&mut self.exposure.in_cores()),
            cache,
            slots: self.slots,
            lost_records: self.switches.lost,
        }
    }
}
