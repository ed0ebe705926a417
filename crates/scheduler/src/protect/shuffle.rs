//! Draws who runs in a slot, and where, so that no group can count on running beside another.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;
use types::{Core, CpuSet, GroupId};

use crate::groups::snapshot::Snapshot;

/// A slot is full once less than this much of a CPU is free.
const ROOM: f64 = 0.25;
/// A group gets no CPU of which it has less than this part.
const SLIVER: f64 = 0.2;

#[derive(Debug, Default)]
pub(crate) struct Draw {
    /// A group that sits a slot out stays where it was.
    pub places: BTreeMap<GroupId, CpuSet>,
    pub benched: BTreeSet<GroupId>,
}

/// A slot is short enough that any group can sit it out.
pub(crate) fn length(snapshot: &Snapshot) -> Duration {
    let groups: Vec<GroupId> = snapshot.groups.keys().copied().collect();
    snapshot.settings.gamma.min(snapshot.pause_budget(&groups) / 2)
}

impl Draw {
    pub fn renew(&mut self, now: Duration, snapshot: &Snapshot, mut cores: Vec<Core>, seed: u64) {
        let (mut random, settings, slot) =
            (Pcg64::seed_from_u64(seed), &snapshot.settings, length(snapshot));
        let wants = |id: &GroupId| {
            snapshot.groups[id].demand.unwrap_or_default().0.min(snapshot.machine.capacity.0)
        };
        let takes_part = |id: &GroupId| {
            snapshot.groups.get(id).is_some_and(|g| !g.apart && g.world.is_none())
                && wants(id) >= settings.min_cpus
        };
        let mut order: Vec<GroupId> = snapshot.groups.keys().copied().filter(takes_part).collect();
        order.shuffle(&mut random);
        let must_run = |id: &GroupId| {
            let group = &snapshot.groups[id];
            let left = snapshot.pause_deadline(now, group);
            group.exemption(now, settings).is_some() || left < now + slot
        };
        let mut load: f64 = order.iter().filter(|id| must_run(id)).map(wants).sum();
        self.places.retain(|id, _| takes_part(id));
        self.benched.clear();
        for id in order.iter().filter(|id| !must_run(id)) {
            match load < snapshot.machine.capacity.0 - ROOM {
                true => load += wants(id),
                false => drop(self.benched.insert(*id)),
            }
        }
        // The CPUs are laid in a row, core by core, and each group gets a stretch by its size.
        cores.shuffle(&mut random);
        let mut row: Vec<u32> = cores.iter().flat_map(|core| core.cpus.iter()).collect();
        row.extend(snapshot.machine.cpus.without(&row.iter().copied().collect()).iter());
        let mut start = 0.0;
        for id in order.iter().filter(|id| !self.benched.contains(id)) {
            let end = start + wants(id) / load * row.len() as f64;
            let first = ((start + SLIVER) as usize).min(row.len() - 1);
            let last = ((end - SLIVER) as usize).clamp(first, row.len() - 1);
            self.places.insert(*id, row[first..=last].iter().copied().collect());
            start = end;
        }
    }
}
