//! Sets what the priority gate needs to know of all the groups together.

use std::collections::BTreeMap;

use super::roster::Roster;

/// Call before a group is paused. A low weight holds a group back only for its siblings' sake.
pub(crate) fn choose_quotas(roster: &mut Roster) {
    let busy = roster.groups.values().filter(|group| group.gauge.busy.to_hold().next().is_some());
    // Where a group behind another gate runs is not known.
    let mut homes = busy.flat_map(|group| {
        let known = group.priority.iter().flat_map(|gate| gate.homes().map(Some));
        known.chain(group.priority.is_none().then_some(None))
    });
    let first = homes.next();
    let are_scattered = homes.any(|home| Some(home) != first);
    drop(homes);
    let gates = roster.groups.values_mut().filter_map(|group| group.priority.as_mut());
    gates.for_each(|gate| gate.needs_quota = are_scattered);
}

/// Call after a switch. The threads that run get the weight of those that are held in the same cgroup
/// too. So against other work our groups together keep the share that plain Linux would give them, and
/// the held ones get next to nothing however many they are.
pub(crate) fn weigh(roster: &mut Roster) {
    let mut homes: BTreeMap<u64, (u32, u32)> = BTreeMap::new();
    let gates = roster.groups.values().filter_map(|group| group.priority.as_ref());
    for (home, threads, is_running) in gates.flat_map(|gate| gate.counts()) {
        let (all, running) = homes.entry(home).or_default();
        (*all, *running) = (*all + threads, *running + if is_running { threads } else { 0 });
    }
    let factor = |home| f64::from(homes[&home].0.max(1)) / f64::from(homes[&home].1.max(1));
    for (id, group) in &mut roster.groups {
        if let Some(Err(error)) = group.priority.as_mut().map(|gate| gate.weigh(factor)) {
            roster.faults.push((*id, error.to_string()));
        }
    }
}
