//! Keeps groups that fight over a cache on different ones, and pens a group that forks wildly.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::{Core, CpuSet, GroupId, Sample};

use crate::estimate::knowledge::Knowledge;
use crate::input::protection::Protection;
use crate::input::tuning::LEAST_WINDOWS;

/// A storm is over after this long at under a quarter of the rate, which the pen alone could halve.
const CALM: Duration = Duration::from_secs(10);
/// A rate is judged over no less time than this.
const SHORTEST: f64 = 0.25;

#[derive(Debug, Default)]
pub(crate) struct Placement {
    /// Pairs, both ways round. They are remembered, since placing them hides the cause.
    foes: BTreeSet<(GroupId, GroupId)>,
    /// When each was last seen to storm.
    pub storms: BTreeMap<GroupId, Duration>,
}

impl Placement {
    pub fn forget(&mut self, id: GroupId) {
        self.foes.retain(|(a, b)| ![*a, *b].contains(&id));
        self.storms.remove(&id);
    }

    /// `running` is the slot that the sample measured.
    pub fn learn(
        &mut self,
        now: Duration,
        known: &Knowledge,
        running: &[GroupId],
        sample: &Sample,
        settings: &Protection,
    ) {
        let seconds = sample.length.as_secs_f64().max(SHORTEST);
        for (id, reading) in &sample.groups {
            let limit = settings.storm_forks / if self.storms.contains_key(id) { 4.0 } else { 1.0 };
            if f64::from(reading.forks.unwrap_or(0)) > limit * seconds {
                self.storms.insert(*id, now);
            }
        }
        self.storms.retain(|id, at| now < *at + CALM && known.snapshot.groups.contains_key(id));
        // Two that have CPUs enough, and still slow each other, can only be fighting over memory.
        if let [a, b] = *running
            && running.iter().all(|id| known.snapshot.groups.contains_key(id))
            && known.snapshot.cpus(running).0 <= known.snapshot.machine.capacity.0 + 0.1
            && let Some(pair) =
                known.estimate(running).filter(|e| e.windows >= LEAST_WINDOWS && !e.assumed)
            && pair.speeds.iter().any(|speed| speed.0 * settings.antagonism < 1.0)
        {
            self.foes.extend([(a, b), (b, a)]);
        }
    }

    /// The CPUs of one cache for each group that has foes, and fits on one where they are not.
    pub fn homes(
        &self,
        cores: &[Core],
        wants: impl Fn(GroupId) -> f64,
    ) -> BTreeMap<GroupId, CpuSet> {
        let mut caches: BTreeMap<u32, (CpuSet, Vec<GroupId>)> = BTreeMap::new();
        cores
            .iter()
            .for_each(|core| caches.entry(core.cache).or_default().0.extend(core.cpus.iter()));
        let groups: BTreeSet<GroupId> = self.foes.iter().map(|(id, _)| *id).collect();
        for id in
            groups.into_iter().filter(|_| cores.iter().any(|core| core.cache != cores[0].cache))
        {
            let room = |(cpus, there): &(CpuSet, Vec<GroupId>)| {
                let clear = there.iter().all(|other| !self.foes.contains(&(id, *other)));
                let load: f64 = there.iter().chain([&id]).map(|id| wants(*id)).sum();
                if clear { cpus.len() as f64 + 0.1 - load } else { -1.0 }
            };
            // The first that will do, so that a change in some group's demand seldom moves another.
            if let Some((_, there)) = caches.values_mut().find(|cache| room(cache) >= 0.0) {
                there.push(id);
            }
        }
        let each =
            caches.values().flat_map(|(cpus, there)| there.iter().map(|id| (*id, cpus.clone())));
        each.collect()
    }
}
