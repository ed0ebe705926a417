//! Says how each group that can be calmed is to wait, and gives the calmed ones CPUs of their own.

use std::collections::BTreeMap;

use types::{CpuSet, Cpus, GroupId, Lease, Topology};

use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::tuning::{ALIKE_CPUS, WIDE};
use crate::timetable::table::{Way, Window};

type Places = BTreeMap<GroupId, CpuSet>;

/// Under a quota there are CPUs enough, and only time is short.
fn has_quota(snapshot: &Snapshot, cpus: &CpuSet) -> bool {
    snapshot.machine.capacity.0 < cpus.shared(&snapshot.machine.cpus) as f64
}

/// The most that any of these groups gets, if all get the same unless they want less.
fn level(capacity: f64, groups: &[(GroupId, &Group)]) -> f64 {
    let mut wanted: Vec<f64> =
        groups.iter().map(|(_, group)| group.wants() / group.stake).collect();
    wanted.sort_by(f64::total_cmp);
    let mut left = capacity;
    for (at, wish) in wanted.iter().enumerate() {
        let equal = left / (wanted.len() - at) as f64;
        if *wish > equal {
            return equal;
        }
        left -= wish;
    }
    f64::INFINITY
}

/// Whole CPUs for the calmable ones of a `crowd`, from among those that each has already. A group keeps
/// the number that it had `before` while that is nearly right, so that noise moves no thread.
fn place(
    snapshot: &Snapshot,
    topology: &Topology,
    crowd: &[(GroupId, &Group)],
    before: &Places,
) -> Places {
    let all: CpuSet = crowd.iter().flat_map(|(_, group)| group.allowed.iter()).collect();
    if has_quota(snapshot, &all) {
        return Places::new();
    }
    let level = level(all.len() as f64, crowd);
    let mut loads = Vec::from_iter(topology.in_order(&all).into_iter().map(|(cpu, _)| (cpu, 0.0)));
    let (mut places, mut owed) = (Places::new(), 0.0);
    let share_of = |group: &Group| group.wants().min(level * group.stake);
    // A group that is not moved is somewhere on the CPUs that it has.
    let stay = |loads: &mut [(u32, f64)], group: &Group| {
        let theirs = loads.iter_mut().filter(|(cpu, _)| group.allowed.contains(*cpu));
        theirs.for_each(|(_, load)| *load += share_of(group) / group.allowed.len() as f64);
    };
    let (mut calmed, others): (Vec<_>, Vec<_>) =
        crowd.iter().partition(|(_, group)| group.is_calmable());
    others.into_iter().for_each(|(_, group): &(GroupId, &Group)| stay(&mut loads, group));
    // Those with the least choice go first.
    calmed.sort_by_key(|(_, group)| group.allowed.len());
    for (id, group) in calmed {
        let share = share_of(group);
        let kept = before.get(id).map(|cpus| cpus.len() as f64);
        let kept = kept.filter(|count| (count - share - owed).abs() < 1.0 - ALIKE_CPUS);
        let count = kept.unwrap_or((share + owed).round()).max(1.0);
        owed = (owed + share - count).max(-0.5);
        if count as usize >= group.allowed.len() {
            stay(&mut loads, group);
            continue;
        }
        let mut free =
            Vec::from_iter(loads.iter_mut().filter(|(cpu, _)| group.allowed.contains(*cpu)));
        free.sort_by(|a, b| a.1.total_cmp(&b.1));
        free.truncate(count as usize);
        free.iter_mut().for_each(|(_, load)| *load += 1.0);
        places.insert(*id, free.iter().map(|(cpu, _)| *cpu).collect());
    }
    places
}

/// The leases for the groups that are `running` together. `way` is that of the contenders among them.
fn for_company(
    snapshot: &Snapshot,
    topology: &Topology,
    running: &[(GroupId, &Group)],
    way: impl Fn(&GroupId) -> Option<Way>,
    before: &Places,
) -> Vec<(GroupId, Lease)> {
    let demands = running.iter().map(|(_, group)| (&group.allowed, Cpus(group.wants())));
    let contended = Demand::new(&snapshot.machine, demands).contended(!before.is_empty());
    let is_crowded = |group: &Group| group.allowed.shared(&contended) > 0;
    let crowd = Vec::from_iter(running.iter().copied().filter(|(_, group)| is_crowded(group)));
    let mut places = place(snapshot, topology, &crowd, before);
    let is_the_only = |id: &GroupId| {
        running.iter().all(|(other, group)| other == id || group.wants() < ALIKE_CPUS)
    };
    let lease = |(id, group): &(GroupId, &Group)| {
        // Whatever company it has, a group can crowd itself.
        let is_too_wide = group.team_size() > WIDE * snapshot.room_for(group);
        match way(id) {
            Some(Way::Plain) => {
                // Among paused threads that still want CPUs, Linux is slow to spread a team that has them all.
                let has_all =
                    is_the_only(id) && !is_too_wide && !has_quota(snapshot, &group.allowed);
                Some(Lease { calm: is_too_wide, cpus: has_all.then(|| group.allowed.clone()) })
            }
            Some(Way::Calm) => Some(Lease { calm: true, cpus: places.remove(id) }),
            None => (is_crowded(group) && crowd.len() > 1)
                .then(|| Lease { calm: true, cpus: places.remove(id) }),
        }
        .map(|lease| (*id, lease))
    };
    running.iter().filter(|(_, group)| group.is_calmable()).filter_map(lease).collect()
}

/// The leases from now on. `windows` begin with the present one. A contender that is waiting has
/// the lease of its next turn, so that it is ready by then.
pub(crate) fn leases<'a>(
    snapshot: &Snapshot,
    topology: &Topology,
    contenders: &[GroupId],
    windows: impl Iterator<Item = &'a Window>,
    before: &BTreeMap<GroupId, Lease>,
) -> BTreeMap<GroupId, Lease> {
    let is_calmable = |id: &GroupId| snapshot.groups.get(id).is_some_and(Group::is_calmable);
    let mut leases = BTreeMap::new();
    if !snapshot.groups.values().any(Group::is_calmable) {
        return leases;
    }
    let calmed = before.iter().filter(|(_, lease)| lease.calm);
    let placed = calmed.filter_map(|(id, lease)| Some((*id, lease.cpus.clone()?))).collect();
    let is_outside = |(id, group): &(&GroupId, &Group)| {
        contenders.binary_search(id).is_err() && group.paused_since.is_none() && !group.apart
    };
    let outside =
        Vec::from_iter(snapshot.groups.iter().filter(is_outside).map(|(id, it)| (*id, it)));
    for (at, window) in windows.enumerate() {
        let is_new = |id: &GroupId| is_calmable(id) && !leases.contains_key(id);
        if at > 0 && !window.running.iter().any(is_new) {
            continue;
        }
        let members = window.running.iter().filter_map(|id| Some((*id, snapshot.groups.get(id)?)));
        let mut running =
            Vec::from_iter(members.filter(|(id, _)| contenders.binary_search(id).is_ok()));
        running.extend(&outside);
        running.sort_by_key(|(id, _)| *id);
        let way = |id: &GroupId| contenders.binary_search(id).is_ok().then_some(window.way);
        for (id, lease) in for_company(snapshot, topology, &running, way, &placed) {
            if at == 0 || contenders.binary_search(&id).is_ok() {
                leases.entry(id).or_insert(lease);
            }
        }
    }
    // One that has had its turn in this cycle will most likely have the same again.
    let waiting =
        before.iter().filter(|(id, _)| is_calmable(id) && contenders.binary_search(id).is_ok());
    waiting.for_each(|(id, lease)| _ = leases.entry(*id).or_insert_with(|| lease.clone()));
    leases
}
