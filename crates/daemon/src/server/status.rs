//! Adds what only the daemon knows to the scheduler's status, for whoever may see it.

use std::time::Instant;

use api::base::proc_root;
use api::protocol::{ExposureReport, GroupReport, Report, RuleReport, Timeline, VERSION};
use host::Group;
use scheduler::Secure;
use scheduler::report::GroupStatus;
use types::GroupId;

use crate::auto::report;
use crate::daemon::Daemon;
use crate::groups::checks;
use crate::groups::registry::Registered;
use crate::groups::state::State;

/// Of one rule's refused matches, this many are shown.
const SHOWN_REFUSALS: usize = 3;

pub fn timeline(state: &State, user: Option<u32>) -> Timeline {
    let now = Instant::now();
    let pauses = |(id, group): (&GroupId, &Registered)| {
        let each = state.enforcer.history(*id).map(|pauses| pauses.ms_ago(now));
        group.is_seen_by(user).then(|| (group.spec.name.clone(), each.unwrap_or_default()))
    };
    Timeline { pauses_ms_ago: state.registry.groups.iter().filter_map(pauses).collect() }
}

fn notes(daemon: &Daemon, state: &State, user: Option<u32>) -> Vec<String> {
    let mut notes = Vec::from_iter(state.sensors.instruments.blind());
    let seen = || state.registry.groups.iter().filter(|(_, group)| group.is_seen_by(user));
    for (_, Registered { spec, progress, warning, .. }) in seen() {
        notes.extend(warning.clone());
        if let Some(silent) = progress.as_ref().filter(|progress| !progress.seen) {
            let (name, file) = (&spec.name, silent.path.display());
            notes.push(format!("{name} has written no number to {file} yet"));
        }
    }
    notes.extend(seen().flat_map(|(id, _)| checks::protection_faults(state, *id)));
    notes.extend(
        state
            .cluster
            .report()
            .into_iter()
            .flat_map(|turns| [turns.clock_doubt, turns.view_doubt])
            .flatten(),
    );
    for active in daemon.rules.table.borrow().of(user) {
        let causes = active.refused.values().take(SHOWN_REFUSALS);
        notes.extend(causes.map(|(_, cause)| format!("rule {}: {cause}", active.rule.name)));
    }
    notes.extend(report::warning(state, user).filter(|_| !daemon.auto.is_empty()));
    notes.extend(user.is_none().then(|| operators_notes(state)).into_iter().flatten());
    notes
}

fn operators_notes(state: &State) -> Vec<String> {
    let (sensors, groups) = (&state.sensors, || state.registry.groups.values());
    let mut notes = Vec::from_iter(state.isolation.lost.clone());
    notes.extend(state.host.shares.outer.notes());
    notes.extend(sensors.instruments.notes());
    notes.extend(state.decider.recorder.as_ref().and_then(|recorder| recorder.failure()));
    notes.extend(sensors.detector.as_ref().and_then(|feed| feed.note()));
    notes.extend(sensors.neighbours.as_ref().and_then(|opened| opened.as_ref().err()).cloned());
    let needs = groups().any(|group| group.spec.secure == Secure::Full || group.penalised);
    let unsanitised = state.host.tenants.handovers.unsanitised.iter().filter(|_| needs);
    notes.extend(
        unsanitised.map(|cause| format!("cores and caches are handed over unsanitised: {cause}")),
    );
    let suspects = groups().filter(|group| group.suspect).map(|group| &group.spec.name);
    notes.extend(suspects.map(|name| format!("{name} is suspected of using a cache side channel")));
    let unserved = state.setup.config.metrics.address().filter(|_| !state.serves_metrics);
    notes.extend(unserved.map(|address| format!("cannot serve metrics on {address} yet")));
    let refused = state.setup.refused.iter();
    notes.extend(refused.map(|cause| format!("the old config stays in force: {cause}")));
    notes.extend(state.unsaved.iter().map(|cause| format!("a restart would lose groups: {cause}")));
    notes
}

fn exposure(state: &State, groups: &[GroupReport]) -> Option<ExposureReport> {
    let neighbours = state.sensors.neighbours.as_ref()?.as_ref().ok()?;
    let demands = groups.iter().filter_map(|group| group.status.demand_cpus);
    let busy = demands.filter(|cpus| cpus.0 >= state.setup.config.scheduler.min_cpus).count();
    Some(neighbours.report(|id| Some(state.registry.groups.get(&id)?.spec.name.clone()), busy))
}

pub fn status(daemon: &Daemon, state: &mut State, user: Option<u32>) -> Report {
    state.host.groups.follow_forks();
    let State { host, registry, sensors, enforcer, setup, .. } = &*state;
    let describe = |status: GroupStatus| {
        let (pids, group) = (host.groups.pids(status.id), &registry.groups[&status.id]);
        let (switches, preemptions) = host.groups.get(status.id).and_then(Group::switches).unzip();
        GroupReport {
            switches,
            preemptions,
            suspect: group.suspect,
            alerts: group.alerts,
            process: pids.first().and_then(|&pid| host::process_name(proc_root(), pid)),
            command: group.command.clone(),
            stopped: false,
            urgent: group.spec.urgent,
            pids,
            gate: host.groups.get(status.id).map_or("none", Group::gate).to_owned(),
            status,
        }
    };
    let status = state.decider.scheduler().view(user).status();
    let mut status = status.map_groups(|all| all.into_iter().map(describe).collect());
    status.notes.extend(notes(daemon, state, user));
    let gangs = report::set_apart(state, &mut status);
    let table = daemon.rules.table.borrow();
    let rules = table.of(user).map(|active| RuleReport {
        name: active.rule.name.clone(),
        matches: active.selector.to_string(),
        configured: active.configured,
        groups: registry.made_by(&active.rule.name).len(),
    });
    let is_operator = user.is_none();
    Report {
        version: VERSION,
        // It would tell a tenant when it has a victim beside it.
        exposure: is_operator.then(|| exposure(state, &status.groups)).flatten(),
        status,
        gangs,
        left_alone: daemon.auto.left_alone(user),
        auto: daemon
            .auto
            .list()
            .iter()
            .any(|(_, scope)| user.is_none() || scope.user.is_none() || scope.user == user),
        turns: state.cluster.report(),
        rules: rules.collect(),
        waiting: state.sessions.waiting(user),
        gate: Some(setup.config.gate),
        energy_source: sensors.instruments.energy_source().map(str::to_owned),
        watts: sensors.instruments.power.filter(|_| is_operator),
        sampling: sensors.instruments.sampling(),
        daemon_pid: std::process::id(),
        guardian_pid: enforcer.guardian_pid(),
        switch_late_p99_ms: enforcer.lateness().map(|late| late.as_secs_f64() * 1e3),
        max_pause_s: setup.config.scheduler.max_pause.as_secs_f64(),
        restore_failures: host.groups.restore_failures(),
        config_refused: setup.refused.is_some(),
        isolation_lost: state.isolation.lost.is_some(),
        handovers: is_operator.then(|| host.tenants.handovers.clone()),
        detector: sensors.detector.as_ref().filter(|_| is_operator).map(|feed| feed.state().into()),
    }
}
