//! Sets what the priority gate needs to know of all the groups together.

use std::collections::BTreeMap;

use crate::cgroup::throttle::IDLE_WEIGHT;
use crate::groups::group::Group;
use crate::groups::table::GroupTable;

/// Call before a group is paused. A low weight holds a group back only for its siblings' sake. It also keeps a
/// CPU from looking idle, so that Linux is slow to move a thread there, which an `exclusive` turn cannot bear.
pub(crate) fn choose_quotas(table: &mut GroupTable, exclusive: bool) {
    let busy = table.groups.values().filter(|group| group.meter.busy.to_hold().next().is_some());
    // Where a group behind another gate runs is not known.
    let mut homes = busy.flat_map(|group| {
        let known = group.priority.iter().flat_map(|gate| gate.homes().map(Some));
        known.chain(group.priority.is_none().then_some(None))
    });
    let first = homes.next();
    let are_scattered = homes.any(|home| Some(home) != first);
    drop(homes);
    for Group { priority, meter, .. } in table.groups.values_mut() {
        if let Some(gate) = priority {
            gate.needs_quota = are_scattered;
            gate.wants_quota = exclusive && meter.busy.only_computes();
        }
    }
}

/// The most that held groups get of the time of those that run.
const LEAK: f64 = 0.02;
/// The most weight that is taken for that. More would starve other work, and the daemon with it.
const MOST_RAISED: f64 = 2.0;

/// The weights of our groups in one cgroup, in ordinary threads.
#[derive(Default)]
struct Home {
    /// What they would have under plain Linux, and of that, what those that run would.
    all: f64,
    running: f64,
    held: f64,
    is_autogrouped: bool,
}

impl Home {
    fn factor(&self) -> f64 {
        // All the threads of a session have one weight between them.
        let due = if self.is_autogrouped { self.all.min(1.0) } else { self.all };
        due.max((self.held / LEAK).min(MOST_RAISED)) / self.running
    }
}

/// Call after a switch. The threads that run get the weight of those that are held in the same cgroup
/// too. So against other work our groups together keep the share that plain Linux would give them, and
/// the held ones get little.
pub(crate) fn weigh(table: &mut GroupTable) {
    let mut homes: BTreeMap<u64, Home> = BTreeMap::new();
    let gates = table.groups.values().filter_map(|group| group.priority.as_ref());
    for claim in gates.flat_map(|gate| gate.claims()) {
        let home = homes.entry(claim.home).or_default();
        (home.all, home.is_autogrouped) = (home.all + claim.weight, claim.is_autogrouped);
        match claim.is_held {
            true => home.held += IDLE_WEIGHT,
            false => home.running += claim.weight,
        }
    }
    let factor = |home| homes[&home].factor();
    for (id, group) in &mut table.groups {
        if let Some(Err(error)) = group.priority.as_mut().map(|gate| gate.weigh(factor)) {
            table.faults.push((*id, error.to_string()));
        }
    }
}
