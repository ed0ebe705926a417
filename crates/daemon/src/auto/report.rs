//! To the scheduler, a gang is a group. In a report, the groups are only what was registered, each job whole,
//! and the gangs are listed apart. It also says why none are looked for, if that is so.

use std::collections::BTreeMap;

use api::protocol::{GangReport, GroupReport};
use scheduler::report::Status;
use scheduler::{SearchMode, Secure, Shuffle};
use types::Cpus;

use crate::groups::state::State;

/// Gives a job the processes and the figures of its gangs too.
fn add_up(job: &mut GroupReport, gangs: &[&GangReport]) {
    let each = || gangs.iter().map(|gang| &gang.group);
    job.pids.extend(each().flat_map(|gang| &gang.pids));
    job.pids.sort();
    job.pids.dedup();
    let demands = each().map(|gang| gang.status.demand_cpus).chain([job.status.demand_cpus]);
    let demand = demands.flatten().map(|cpus| cpus.0).sum();
    (job.status.demand_cpus, job.status.solo_cpus) = (Some(Cpus(demand)), None);
    job.status.exempt = each().map(|gang| gang.status.exempt.clone()).min().flatten();
}

/// Takes the gangs out of a status. Wherever one was named, its job is.
pub fn set_apart(state: &State, status: &mut Status<GroupReport>) -> Vec<GangReport> {
    let groups = &state.registry.groups;
    let describe = |group: GroupReport| {
        let (id, slots) = (group.status.id, status.schedule.iter().enumerate());
        GangReport {
            job: groups[&id]
                .found
                .as_ref()
                .and_then(|found| Some(groups.get(&found.job?)?.spec.name.clone())),
            slots: slots
                .filter(|(_, slot)| slot.contains(&group.status.name))
                .map(|(at, _)| at)
                .collect(),
            max_pause_s: state
                .decider
                .scheduler()
                .pause_limit(id)
                .unwrap_or_default()
                .as_secs_f64(),
            group,
        }
    };
    let found = status.groups.extract_if(.., |group| groups[&group.status.id].found.is_some());
    let gangs: Vec<GangReport> = found.map(describe).collect();
    let jobs: BTreeMap<&String, Option<&String>> =
        gangs.iter().map(|gang| (&gang.group.status.name, gang.job.as_ref())).collect();
    for names in
        status.schedule.iter_mut().chain([&mut status.contending]).filter(|_| !gangs.is_empty())
    {
        // What is left of a job runs in every slot, and does next to nothing there.
        names.retain(|name| !jobs.values().any(|job| *job == Some(name)));
        for name in std::mem::take(names) {
            let shown = jobs.get(&name).map_or(Some(&name), |job| *job);
            names.extend(shown.filter(|shown| !names.contains(shown)).cloned());
        }
    }
    for job in &mut status.groups {
        let its: Vec<&GangReport> =
            gangs.iter().filter(|gang| gang.job.as_ref() == Some(&job.status.name)).collect();
        if !its.is_empty() {
            add_up(job, &its);
        }
    }
    gangs
}

/// Why no gangs are looked for at present, if none are.
pub fn obstacle(state: &State) -> Option<&'static str> {
    let (config, mut groups) = (&state.setup.config, state.registry.groups.values());
    match &config.scheduler.schedule[..] {
        _ if state.decider.is_off() => Some("the daemon is off"),
        [_, ..] => Some("the schedule is fixed"),
        _ if config.scheduler.search == SearchMode::Exhaustive => Some("the search is exhaustive"),
        _ if config.protect.shuffle == Shuffle::On => Some("slots are drawn at random"),
        _ if groups.any(|group| group.spec.secure != Secure::Off || group.penalised) => {
            Some("tenants are being kept apart")
        }
        _ => None,
    }
}

/// A note of that. Only operators learn the reason, as it could tell a tenant who is beside it.
pub fn warning(state: &State, user: Option<u32>) -> Option<String> {
    let why = obstacle(state)?;
    Some(user.map_or(format!("no gangs are looked for while {why}"), |_| {
        "no gangs are looked for at present".into()
    }))
}
