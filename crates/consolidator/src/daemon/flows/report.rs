//! Adds what only the daemon knows to the engine's status, for whoever may see it.

use std::time::Instant;

use engine::report::GroupStatus;
use engine::{GroupId, Secure};

use super::gang_report;
use super::state::Daemon;
use crate::daemon::parts::registry::Registered;
use crate::protocol::messages::{
    ExposureReport, GroupReport, Report, RuleReport, Timeline, VERSION,
};

/// Of one rule's refused matches, this many are shown.
const SHOWN_REFUSALS: usize = 3;

pub fn timeline(daemon: &Daemon, user: Option<u32>) -> Timeline {
    let now = Instant::now();
    let pauses = |(id, group): (&GroupId, &Registered)| {
        let each = daemon.enforcer.history(*id).map(|pauses| pauses.ms_ago(now));
        group.is_seen_by(user).then(|| (group.spec.name.clone(), each.unwrap_or_default()))
    };
    Timeline { pauses_ms_ago: daemon.registry.groups.iter().filter_map(pauses).collect() }
}

/// What keeps a group from having its share, or its signal from being read.
pub fn protection_faults(daemon: &Daemon, id: GroupId) -> Vec<String> {
    let Some(group) = daemon.registry.groups.get(&id) else { return Vec::new() };
    let (name, faults) = (&group.spec.name, daemon.host.limit_faults(id).into_iter().flatten());
    let unread = group.listener.iter().flat_map(|listener| &listener.fault);
    let unread = unread.map(|fault| format!("cannot read the latency of {name}: {fault}"));
    faults.map(|fault| format!("{name} is not held to its share: {fault}")).chain(unread).collect()
}

fn notes(daemon: &Daemon, user: Option<u32>) -> Vec<String> {
    let mut notes = Vec::from_iter(daemon.readers.instruments.blind());
    let seen = || daemon.registry.groups.iter().filter(|(_, group)| group.is_seen_by(user));
    for (_, Registered { spec, progress, warning, .. }) in seen() {
        notes.extend(warning.clone());
        if let Some(silent) = progress.as_ref().filter(|progress| !progress.seen) {
            let (name, file) = (&spec.name, silent.path.display());
            notes.push(format!("{name} has written no number to {file} yet"));
        }
    }
    notes.extend(seen().flat_map(|(id, _)| protection_faults(daemon, *id)));
    notes.extend(
        daemon
            .cluster
            .report()
            .into_iter()
            .flat_map(|turns| [turns.clock_doubt, turns.view_doubt])
            .flatten(),
    );
    for standing in daemon.rulebook.of(user) {
        let causes = standing.refused.values().take(SHOWN_REFUSALS);
        notes.extend(causes.map(|(_, cause)| format!("rule {}: {cause}", standing.rule.name)));
    }
    notes.extend(
        gang_report::warning(daemon, user).filter(|_| daemon.lookout.watches().next().is_some()),
    );
    notes.extend(user.is_none().then(|| operators_notes(daemon)).into_iter().flatten());
    notes
}

fn operators_notes(daemon: &Daemon) -> Vec<String> {
    let (readers, groups) = (&daemon.readers, || daemon.registry.groups.values());
    let mut notes = Vec::from_iter(daemon.isolation.lost.clone());
    notes.extend(daemon.host.notes());
    notes.extend(readers.instruments.notes());
    notes.extend(daemon.decider.recorder.as_ref().and_then(|recorder| recorder.failure()));
    notes.extend(readers.detector.as_ref().and_then(|watch| watch.note()));
    notes.extend(readers.neighbours.as_ref().and_then(|opened| opened.as_ref().err()).cloned());
    let needs = groups().any(|group| group.spec.secure == Secure::Full || group.penalised);
    let unsanitised = daemon.host.handovers().unsanitised.iter().filter(|_| needs);
    notes.extend(
        unsanitised.map(|cause| format!("cores and caches are handed over unsanitised: {cause}")),
    );
    let suspects = groups().filter(|group| group.suspect).map(|group| &group.spec.name);
    notes.extend(suspects.map(|name| format!("{name} is suspected of using a cache side channel")));
    let unserved = daemon.setup.config.metrics.address().filter(|_| daemon.exporter.is_none());
    notes.extend(unserved.map(|address| format!("cannot serve metrics on {address} yet")));
    let refused = daemon.setup.refused.iter();
    notes.extend(refused.map(|cause| format!("the old config stays in force: {cause}")));
    notes
        .extend(daemon.unsaved.iter().map(|cause| format!("a restart would lose groups: {cause}")));
    notes
}

fn exposure(daemon: &Daemon, groups: &[GroupReport]) -> Option<ExposureReport> {
    let neighbours = daemon.readers.neighbours.as_ref()?.as_ref().ok()?;
    let demands = groups.iter().filter_map(|group| group.status.demand_cpus);
    let busy = demands.filter(|cpus| cpus.0 >= daemon.setup.config.scheduler.min_cpus).count();
    Some(neighbours.report(|id| Some(daemon.registry.groups.get(&id)?.spec.name.clone()), busy))
}

pub fn status(daemon: &mut Daemon, user: Option<u32>) -> Report {
    daemon.host.follow_forks();
    let Daemon { host, registry, readers, enforcer, setup, .. } = &*daemon;
    let describe = |status: GroupStatus| {
        let (pids, group) = (host.pids(status.id), &registry.groups[&status.id]);
        let (switches, preemptions) = host.switches(status.id).unzip();
        GroupReport {
            switches,
            preemptions,
            suspect: group.suspect,
            alerts: group.alerts,
            process: pids.first().and_then(|&pid| host.process_name(pid)),
            command: group.command.clone(),
            stopped: false,
            urgent: group.spec.urgent,
            pids,
            gate: host.gate(status.id).to_owned(),
            status,
        }
    };
    let status = daemon.decider.engine().view(user).status();
    let mut status = status.map_groups(|all| all.into_iter().map(describe).collect());
    status.notes.extend(notes(daemon, user));
    let gangs = gang_report::set_apart(daemon, &mut status);
    let rules = daemon.rulebook.of(user).map(|standing| RuleReport {
        name: standing.rule.name.clone(),
        matches: standing.selector.to_string(),
        configured: standing.configured,
        groups: registry.made_by(&standing.rule.name).len(),
    });
    let is_operator = user.is_none();
    Report {
        version: VERSION,
        // It would tell a tenant when it has a victim beside it.
        exposure: is_operator.then(|| exposure(daemon, &status.groups)).flatten(),
        status,
        gangs,
        left_alone: daemon.lookout.left_alone(user),
        auto: daemon
            .lookout
            .watches()
            .any(|(_, remit)| user.is_none() || remit.user.is_none() || remit.user == user),
        turns: daemon.cluster.report(),
        rules: rules.collect(),
        waiting: daemon.sessions.waiting(user),
        gate: Some(setup.config.gate),
        energy_source: readers.instruments.energy_source().map(str::to_owned),
        watts: readers.instruments.power.filter(|_| is_operator),
        sampling: readers.instruments.sampling(),
        daemon_pid: std::process::id(),
        guardian_pid: enforcer.guardian_pid(),
        switch_late_p99_ms: enforcer.lateness().map(|late| late.as_secs_f64() * 1e3),
        max_pause_s: setup.config.scheduler.max_pause.as_secs_f64(),
        restore_failures: host.restore_failures(),
        config_refused: setup.refused.is_some(),
        isolation_lost: daemon.isolation.lost.is_some(),
        handovers: is_operator.then(|| host.handovers().clone()),
        detector: readers
            .detector
            .as_ref()
            .filter(|_| is_operator)
            .map(|watch| watch.state().into()),
    }
}
