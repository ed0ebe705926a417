//! Urgent groups go first. Their user's other groups give way, as far as they would be in the way.
//! Other users' groups do not, so nobody gains time from anyone else by asking.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::{Cpus, GroupId};

use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;

/// The groups that must give way now. The others are let in, oldest first, while they fit.
/// In a test for a service's sake, all give way that can.
pub(crate) fn giving_way(now: Duration, snapshot: &Snapshot) -> BTreeSet<GroupId> {
    if snapshot.hushed {
        let is_free = |group: &Group| group.exemption(now, &snapshot.settings).is_none();
        let batch =
            snapshot.groups.iter().filter(|(_, group)| !group.apart && group.world.is_none());
        return batch.filter(|(_, group)| is_free(group)).map(|(id, _)| *id).collect();
    }
    let sharing =
        || snapshot.groups.iter().filter(|(_, group)| !group.apart && group.world.is_none());
    // Until an urgent group has been measured, it is taken to need all that it may use.
    let need = |group: &Group| group.demand.unwrap_or(Cpus(group.allowed.len() as f64));
    let mut running: BTreeMap<u32, Vec<&Group>> = BTreeMap::new();
    for (_, group) in sharing().filter(|(_, group)| group.spec.urgent) {
        if need(group).0 >= snapshot.settings.min_cpus {
            running.entry(group.spec.user).or_default().push(group);
        }
    }
    let mut waiting = BTreeSet::new();
    for (id, group) in sharing().filter(|(_, group)| !group.spec.urgent) {
        let Some(beside) = running.get_mut(&group.spec.user) else { continue };
        if group.exemption(now, &snapshot.settings).is_some() || group.turn.is_some() {
            continue;
        }
        beside.push(group);
        let demands = beside.iter().map(|group| (&group.allowed, need(group)));
        let contended = Demand::new(&snapshot.machine, demands).contended(false);
        let meets = |other: &&Group| other.spec.urgent && other.allowed.shared(&contended) > 0;
        if group.allowed.shared(&contended) > 0 && beside.iter().any(meets) {
            beside.pop();
            waiting.insert(*id);
        }
    }
    waiting
}
