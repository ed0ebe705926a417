//! Makes the differences between a plan and what is in force, in an order that never lets two slots,
//! or two tenants, overlap.

pub(crate) mod handover;
pub(crate) mod leases;
pub(crate) mod outer;
pub(crate) mod shares;
pub(crate) mod tenant_freezers;
pub(crate) mod weighing;

use std::time::Duration;

use types::{GroupId, Plan};

use crate::gate::gates::Gates;
use crate::gate::shim::ShimGroup;
use crate::groups::group::Group;
use crate::groups::table::GroupTable;
use handover::TenantSwitch;
use shares::ShareEnforcer;

/// Returns the groups that cannot be paused, and why; those are left running.
pub(crate) fn apply(
    table: &mut GroupTable,
    gates: &Gates,
    shares: &mut ShareEnforcer,
    isolation: &mut TenantSwitch,
    plan: &Plan,
) -> Vec<(GroupId, String)> {
    shares.vacate(table, plan);
    // Setting limits takes time, in which CPUs would be idle once the pauses have begun. But limits
    // that pass from a secret group to another must wait until they have been sanitised.
    let handover = isolation.is_handover(shares, plan);
    if !handover {
        shares.share_out(table, plan);
    }
    let strict = handover.then(|| isolation.for_handover(plan));
    let strict = strict.as_ref().unwrap_or(plan);
    let is_switched = |(id, group): (&GroupId, &Group)| {
        group.priority.is_some() && group.paused_at.is_some() != strict.paused.contains(id)
    };
    let switches = table.groups.iter().any(is_switched);
    if switches {
        weighing::choose_quotas(table, plan.exclusive);
    }
    pause(table, strict, gates.must_stop);
    if !strict.isolated.is_empty() || handover {
        switch_shim(table, gates);
    }
    isolation.see_off(table, &strict.isolated);
    isolation.sanitise(shares, plan);
    if handover {
        shares.share_out(table, plan);
    }
    // No tenant is let in beside one that cannot be held. The next plan says who runs.
    let is_unheld = table.faults.iter().any(|(id, _)| strict.isolated.contains(id));
    let waits = |id: &GroupId| is_unheld && plan.shares.get(id).is_some_and(|share| share.secret);
    resume(table, gates, |id| !plan.paused.contains(id) && !waits(id));
    if switches {
        weighing::weigh(table);
    }
    // Such a window is to show what the groups get without turns.
    if plan.measure && plan.paused.is_empty() {
        let gates = table.groups.values_mut().filter_map(|group| group.priority.as_mut());
        gates.for_each(|gate| gate.return_to_session(&table.procs));
    }
    for (id, group) in &mut table.groups {
        if let Err(error) = group.place(&table.procs, &mut table.log, plan.moves.get(id)) {
            tracing::warn!("cannot move {} to other CPUs: {error}", group.name);
        }
    }
    std::mem::take(&mut table.faults)
}

fn pause(table: &mut GroupTable, plan: &Plan, must_stop: bool) {
    let (procs, log) = (&table.procs, &mut table.log);
    for (id, group) in table.groups.iter_mut().filter(|(id, _)| plan.paused.contains(id)) {
        let strict = plan.isolated.contains(id);
        let is_lenient =
            group.is_held() || !group.stops.stops_all() && !group.family.members.is_empty();
        let again = strict && is_lenient;
        let resumed = (again && group.paused_at.is_some()).then(|| group.resume(procs, log));
        group.stops.strict |= strict;
        let paused = group.paused_at.is_none().then(|| match group.priority {
            Some(_) if !strict && !must_stop => group.hold(procs, log, &mut table.controllers),
            _ => group.stop(procs, log),
        });
        if paused.is_some() {
            let pids = group.pids();
            group.meter.scan_if_changed(procs, &table.scanner, pids);
        }
        if let Some(error) = [resumed, paused].into_iter().flatten().find_map(Result::err) {
            table.faults.push((*id, error.to_string()));
        }
    }
}

fn switch_shim(table: &mut GroupTable, gates: &Gates) {
    if let Err(error) = gates.switch_shim() {
        let in_shim = table.groups.iter().filter(|(_, group)| group.stops.shim_group.is_some());
        table.faults.extend(in_shim.map(|(id, _)| (*id, format!("the shim failed: {error}"))));
    }
}

/// Resumes the groups that pass `runs`, and those that could not be paused.
fn resume(table: &mut GroupTable, gates: &Gates, runs: impl Fn(&GroupId) -> bool) {
    let GroupTable { groups, procs, log, .. } = table;
    for (_, Group { stops, family, paused_at, .. }) in groups.iter_mut().filter(|(id, _)| runs(id))
    {
        match paused_at {
            None => stops.notices.follow_up(procs, family, log, Duration::ZERO),
            Some(_) if stops.shim_group.is_some() => stops.watch_parents(procs, family, log),
            Some(_) => {}
        }
        stops.shim_group.iter().for_each(ShimGroup::unpause);
    }
    switch_shim(table, gates);
    for (id, group) in &mut table.groups {
        if (runs(id) || table.faults.iter().any(|(faulty, _)| faulty == id))
            && group.paused_at.is_some()
            && let Err(error) = group.resume(&table.procs, &mut table.log)
        {
            table.faults.push((*id, error.to_string()));
        }
    }
}
