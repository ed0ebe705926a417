//! Measures who runs beside whom, from the kernel's switch records.

use std::collections::{BTreeMap, HashMap};

use engine::{Exposure, GroupId, Shuffle};
use pmu::Switches;

use super::state::Daemon;
use crate::protocol::{Beside, ExposureReport};

pub struct Survey {
    switches: Switches,
    exposure: Exposure,
    slots: u64,
}

impl Daemon {
    /// Starts afresh, or stops, as the config says.
    pub fn renew_survey(&mut self) {
        let open = || {
            let switches = Switches::open(&self.instruments.machine.cpus).map_err(|error| {
                format!("who runs beside whom is not measured: {error}; it needs CAP_PERFMON")
            })?;
            let mut topology = self.topology.clone();
            topology
                .cores
                .iter_mut()
                .for_each(|core| core.cpus = core.cpus.and(&self.instruments.machine.cpus));
            Ok(Survey { switches, exposure: Exposure::new(&topology), slots: 0 })
        };
        self.survey = (self.config.protect.shuffle != Shuffle::Off).then(open);
    }

    /// Call as each slot ends.
    pub fn read_switches(&mut self) {
        let Some(Ok(survey)) = &mut self.survey else { return };
        let members = self
            .groups
            .keys()
            .flat_map(|id| self.host.pids(*id).into_iter().map(|pid| (pid as u32, *id)));
        let owners: HashMap<u32, GroupId> = members.collect();
        for (at, cpu, pid) in survey.switches.take() {
            survey.exposure.switch(at, cpu, owners.get(&pid).copied());
        }
        survey.exposure.settle(|id| self.groups.contains_key(&id));
        survey.slots += 1;
    }

    /// For operators only: it would tell a tenant when it has a victim beside it.
    pub fn exposure(&self) -> Option<ExposureReport> {
        let survey = self.survey.as_ref()?.as_ref().ok()?;
        let name = |id| Some(self.groups.get(&id)?.spec.name.clone());
        let table = |shares: &mut dyn Iterator<Item = (GroupId, GroupId, f64)>| {
            let mut table: BTreeMap<String, BTreeMap<String, f64>> = BTreeMap::new();
            for (group, other, share) in
                shares.filter_map(|(a, b, share)| Some((name(a)?, name(b)?, share)))
            {
                table.entry(group).or_default().insert(other, share);
            }
            table
        };
        let cache = table(&mut survey.exposure.on_caches());
        let pairs = cache
            .iter()
            .flat_map(|(group, row)| row.iter().map(move |(other, share)| (group, other, *share)));
        let worst = pairs.max_by(|a, b| a.2.total_cmp(&b.2));
        let busy = self.engine.status().groups.into_iter().filter_map(|group| group.demand_cpus);
        Some(ExposureReport {
            worst: worst.map(|(group, other, share)| Beside {
                group: group.clone(),
                other: other.clone(),
                share,
            }),
            bound: survey
                .exposure
                .bound(busy.filter(|cpus| cpus.0 >= self.config.scheduler.min_cpus).count()),
            core: table(&mut survey.exposure.in_cores()),
            cache,
            slots: survey.slots,
            lost_records: survey.switches.lost,
        })
    }
}
