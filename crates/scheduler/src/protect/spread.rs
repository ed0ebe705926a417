//! Finds a group that is pinned among others while other CPUs are free, and moves it there.

use std::collections::BTreeMap;
use std::time::Duration;

use types::{CpuSet, Cpus, GroupId, Machine, Move};

use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::tuning::ONSET;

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

/// Moves one misplaced group, if it is past its grace period. `outside` is unregistered load.
pub(crate) fn spread(now: Duration, snapshot: &mut Snapshot, outside: Cpus) {
    if let Some((id, to)) = misplaced(&snapshot.machine, &snapshot.groups, outside)
        && let Some(group) = snapshot.groups.get_mut(&id).filter(|group| now >= group.grace_until)
    {
        (group.allowed, group.moved) = (to.to.clone(), Some(to));
    }
}
