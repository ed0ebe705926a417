//! Makes the differences between a plan and what is in force, in an order that never lets two slots,
//! or two tenants, overlap.

use std::time::Duration;

use types::{GroupId, Plan};

use super::group::Group;
use super::handover::Isolation;
use super::roster::Roster;
use super::shares::Shares;
use super::weighing;
use crate::gate::gates::Gates;
use crate::gate::shim::Seat;

/// Returns the groups that cannot be paused, and why; those are left running.
pub(crate) fn apply(
    roster: &mut Roster,
    gates: &Gates,
    shares: &mut Shares,
    isolation: &mut Isolation,
    plan: &Plan,
) -> Vec<(GroupId, String)> {
    shares.vacate(roster, plan);
    // Setting limits takes time, in which CPUs would be idle once the pauses have begun. But limits
    // that pass from a secret group to another must wait until they have been sanitised.
    let handover = isolation.is_handover(shares, plan);
    if !handover {
        shares.share_out(roster, plan);
    }
    let strict = handover.then(|| isolation.for_handover(plan));
    let strict = strict.as_ref().unwrap_or(plan);
    let is_switched = |(id, group): (&GroupId, &Group)| {
        group.priority.is_some() && group.paused_at.is_some() != strict.paused.contains(id)
    };
    let switches = roster.groups.iter().any(is_switched);
    if switches {
        weighing::choose_quotas(roster, plan.exclusive);
    }
    pause(roster, strict, gates.must_stop);
    if !strict.isolated.is_empty() || handover {
        switch_gang(roster, gates);
    }
    isolation.see_off(roster, &strict.isolated);
    isolation.sanitise(shares, plan);
    if handover {
        shares.share_out(roster, plan);
    }
    // No tenant is let in beside one that cannot be held. The next plan says who runs.
    let is_unheld = roster.faults.iter().any(|(id, _)| strict.isolated.contains(id));
    let waits = |id: &GroupId| is_unheld && plan.shares.get(id).is_some_and(|share| share.secret);
    resume(roster, gates, |id| !plan.paused.contains(id) && !waits(id));
    if switches {
        weighing::weigh(roster);
    }
    for (id, group) in &mut roster.groups {
        if let Err(error) = group.place(&roster.procs, &mut roster.log, plan.moves.get(id)) {
            tracing::warn!("cannot move {} to other CPUs: {error}", group.name);
        }
    }
    std::mem::take(&mut roster.faults)
}

fn pause(roster: &mut Roster, plan: &Plan, must_stop: bool) {
    let (procs, log) = (&roster.procs, &mut roster.log);
    for (id, group) in roster.groups.iter_mut().filter(|(id, _)| plan.paused.contains(id)) {
        let strict = plan.isolated.contains(id);
        let is_lenient =
            group.is_held() || !group.stops.stops_all() && !group.family.members.is_empty();
        let again = strict && is_lenient;
        let resumed = (again && group.paused_at.is_some()).then(|| group.resume(procs, log));
        group.stops.strict |= strict;
        let paused = group.paused_at.is_none().then(|| match group.priority {
            Some(_) if !strict && !must_stop => group.hold(procs, log, &mut roster.controllers),
            _ => group.stop(procs, log),
        });
        if let Some(error) = [resumed, paused].into_iter().flatten().find_map(Result::err) {
            roster.faults.push((*id, error.to_string()));
        }
    }
}

fn switch_gang(roster: &mut Roster, gates: &Gates) {
    if let Err(error) = gates.switch_gang() {
        let seated = roster.groups.iter().filter(|(_, group)| group.stops.seat.is_some());
        roster.faults.extend(seated.map(|(id, _)| (*id, format!("the shim failed: {error}"))));
    }
}

/// Resumes the groups that pass `runs`, and those that could not be paused.
fn resume(roster: &mut Roster, gates: &Gates, runs: impl Fn(&GroupId) -> bool) {
    let Roster { groups, procs, log, .. } = roster;
    for (_, Group { stops, family, paused_at, .. }) in groups.iter_mut().filter(|(id, _)| runs(id))
    {
        match paused_at {
            None => stops.notices.follow_up(procs, family, log, Duration::ZERO),
            Some(_) if stops.seat.is_some() => stops.watch_parents(procs, family, log),
            Some(_) => {}
        }
        stops.seat.iter().for_each(Seat::unpause);
    }
    switch_gang(roster, gates);
    for (id, group) in &mut roster.groups {
        if (runs(id) || roster.faults.iter().any(|(faulty, _)| faulty == id))
            && group.paused_at.is_some()
            && let Err(error) = group.resume(&roster.procs, &mut roster.log)
        {
            roster.faults.push((*id, error.to_string()));
        }
    }
}
