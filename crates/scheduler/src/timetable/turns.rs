//! Deals out the turns on the wall clock. The groups whose turn it is go first. Local groups are let in
//! beside them while they fit, and then the jobs that a cluster manager has given another turn.

use std::collections::BTreeSet;
use std::time::Duration;

use types::GroupId;

use super::table::SLIVER;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::turn::{Clock, Turn};

/// The present turn.
#[derive(Debug)]
pub(crate) struct Deal {
    pub waiting: BTreeSet<GroupId>,
    /// Some local groups wait, so their own timetable must too.
    pub is_taken: bool,
    pub ends: Duration,
}

/// Gives each group the turn that is in force. It has none if the clock is in doubt, or if turns are
/// not `allowed`. A turn that a user has asked for is kept on a clock that is merely not synchronised.
pub(crate) fn settle(snapshot: &mut Snapshot, allowed: bool) {
    let skew =
        snapshot.clock.filter(|_| allowed && !snapshot.isolates()).map(|(_, clock)| clock.skew);
    for group in snapshot.groups.values_mut() {
        group.turn = match skew {
            Some(Some(skew)) if skew <= Clock::MOST_SKEW => group.spec.turn.or(group.assigned),
            Some(None) => group.spec.turn,
            _ => None,
        };
    }
}

/// Whether `group` can run beside `others`, and take no CPU time from them.
fn fits<'a>(snapshot: &'a Snapshot, group: &'a Group, others: &[&'a Group]) -> bool {
    let demands = others.iter().chain([&group]).map(|group| (&group.allowed, group.cpus()));
    let contended = Demand::new(&snapshot.machine, demands).contended(false);
    let meets = |group: &&Group| group.allowed.shared(&contended) > 0;
    !(meets(&group) && others.iter().any(meets))
}

/// `None` if no group has a turn.
pub(crate) fn deal(now: Duration, snapshot: &Snapshot) -> Option<Deal> {
    let (read_at, clock) = snapshot.clock?;
    snapshot.groups.values().find(|group| group.turn.is_some())?;
    let wall = clock.wall + (now - read_at);
    let tick = ((wall + SLIVER).as_nanos() / Turn::LENGTH.as_nanos()) as u64;
    let end = Duration::from_nanos((tick + 1) * Turn::LENGTH.as_nanos() as u64);
    let mut deal = Deal { waiting: BTreeSet::new(), is_taken: false, ends: now + (end - wall) };

    let free = snapshot
        .groups
        .iter()
        .filter(|(_, group)| group.exemption(now, &snapshot.settings).is_none());
    let (mut turned, mut local): (Vec<_>, Vec<_>) =
        free.partition(|(_, group)| group.turn.is_some());
    let holds = |group: &Group, tick| group.turn.is_some_and(|turn| turn.wait(tick) == 0);
    // Nobody gains time from another user by asking for a turn.
    let ahead_of = |local: &Group, tick| -> Vec<&Group> {
        let counts = |it: &&Group| it.spec.turn.is_none() || it.spec.user == local.spec.user;
        turned.iter().map(|(_, it)| *it).filter(|it| holds(it, tick)).filter(counts).collect()
    };

    // Those that have waited longest go first.
    local.sort_by_key(|(_, group)| group.paused_since.unwrap_or(Duration::MAX));
    let mut running: Vec<&Group> = Vec::new();
    for (id, group) in local {
        let ahead = ahead_of(group, tick);
        // One that no turn has room for would never run.
        let has_room = || {
            (tick..tick + u64::from(Turn::MOST))
                .any(|at| fits(snapshot, group, &ahead_of(group, at)))
        };
        if ahead.is_empty()
            || fits(snapshot, group, &[&ahead[..], &running].concat())
            || !has_room()
        {
            running.push(group);
        } else {
            deal.waiting.insert(*id);
            deal.is_taken = true;
        }
    }

    turned.sort_by_key(|(_, group)| {
        (!holds(group, tick), group.turn.map(|turn| turn.precedence(tick)))
    });
    for (id, group) in turned {
        if holds(group, tick) || group.spec.turn.is_none() && fits(snapshot, group, &running) {
            running.push(group);
        } else {
            deal.waiting.insert(*id);
        }
    }
    Some(deal)
}
