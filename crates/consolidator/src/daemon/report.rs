//! Adds what only the daemon knows to the engine's status, for whoever may see it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use engine::report::GroupStatus;

use super::registry::Registered;
use super::state::Daemon;
use crate::protocol::{GroupReport, Report, RuleReport, TIMELINE_SPAN, Timeline, VERSION};

const MOST_PAUSES: usize = 512;
/// Of one rule's refused matches, this many are shown.
const SHOWN_REFUSALS: usize = 3;

/// When a group's latest pauses began and ended.
#[derive(Default)]
pub struct Pauses(VecDeque<(Instant, Option<Instant>)>);

impl Pauses {
    /// How long the present pause has lasted, if there is one.
    pub fn so_far(&self) -> Duration {
        let present = self.0.back().filter(|(_, end)| end.is_none());
        present.map_or(Duration::ZERO, |(began, _)| began.elapsed())
    }

    pub fn note(&mut self, paused: bool) {
        match self.0.back_mut() {
            Some((_, end @ None)) => *end = (!paused).then(Instant::now),
            _ if paused => self.0.push_back((Instant::now(), None)),
            _ => {}
        }
        let old = |end: Instant| end.elapsed() > TIMELINE_SPAN;
        if self.0.len() > MOST_PAUSES || self.0.front().and_then(|pause| pause.1).is_some_and(old) {
            self.0.pop_front();
        }
    }
}

impl Daemon {
    fn groups_seen_by(&self, user: Option<u32>) -> impl Iterator<Item = &Registered> {
        self.groups.values().filter(move |group| user.is_none_or(|uid| group.spec.user == uid))
    }

    pub fn timeline(&self, user: Option<u32>) -> Timeline {
        let now = Instant::now();
        let ago = |then: Instant| (now - then).as_millis() as u64;
        let pauses = |group: &Registered| {
            let each = group.pauses.0.iter().map(|(from, to)| (ago(*from), to.map_or(0, ago)));
            (group.spec.name.clone(), each.collect())
        };
        Timeline { pauses_ms_ago: self.groups_seen_by(user).map(pauses).collect() }
    }

    fn notes(&self, user: Option<u32>) -> Vec<String> {
        let mut notes: Vec<String> = self.instruments.blind.iter().cloned().collect();
        for Registered { spec, progress, warning, .. } in self.groups_seen_by(user) {
            notes.extend(warning.clone());
            if let Some(silent) = progress.as_ref().filter(|progress| !progress.seen) {
                let (name, file) = (&spec.name, silent.path.display());
                notes.push(format!("{name} has written no number to {file} yet"));
            }
        }
        let seen =
            self.groups.iter().filter(|(_, group)| user.is_none_or(|uid| group.spec.user == uid));
        notes.extend(seen.flat_map(|(id, _)| self.protection_faults(*id)));
        for standing in self.rules.iter().filter(|rule| user.is_none() || rule.by == user) {
            let causes = standing.refused.values().take(SHOWN_REFUSALS);
            notes.extend(causes.map(|(_, cause)| format!("rule {}: {cause}", standing.rule.name)));
        }
        if user.is_none() {
            notes.extend(self.trust_notes());
            let unserved = self.config.metrics.address().filter(|_| self.exporter.is_none());
            notes.extend(unserved.map(|address| format!("cannot serve metrics on {address} yet")));
            let refused = self.refused_config.iter();
            notes.extend(refused.map(|cause| format!("the old config stays in force: {cause}")));
            notes.extend(
                self.unsaved.iter().map(|cause| format!("a restart would lose groups: {cause}")),
            );
        }
        notes
    }

    pub fn report(&mut self, user: Option<u32>) -> Report {
        self.host.follow_forks();
        let describe = |status: GroupStatus| {
            let pids = self.host.pids(status.id);
            let (switches, preemptions) = self.host.switches(status.id).unzip();
            GroupReport {
                switches,
                preemptions,
                suspect: self.groups[&status.id].suspect,
                alerts: self.groups[&status.id].alerts,
                process: pids.first().and_then(|&pid| self.host.process_name(pid)),
                pids,
                gate: self.host.gate(status.id).to_owned(),
                status,
            }
        };
        let status = self.engine.view(user).status();
        let mut status = status.map_groups(|all| all.into_iter().map(describe).collect());
        status.notes.extend(self.notes(user));
        let rules = self.rules.iter().filter(|standing| user.is_none() || standing.by == user);
        let rules = rules.map(|standing| RuleReport {
            name: standing.rule.name.clone(),
            matches: standing.selector.to_string(),
            configured: standing.configured,
            groups: self.groups_of(&standing.rule.name).len(),
        });
        let mut lateness: Vec<Duration> = self.lateness.iter().copied().collect();
        lateness.sort();
        Report {
            version: VERSION,
            status,
            rules: rules.collect(),
            energy_source: self.instruments.energy_source().map(str::to_owned),
            watts: self.instruments.power.filter(|_| user.is_none()),
            sampling: self.instruments.sampling(),
            daemon_pid: std::process::id(),
            guardian_pid: self.guardian.as_ref().map(|guardian| guardian.pid()),
            switch_late_p99_ms: lateness
                .get(lateness.len() * 99 / 100)
                .map(|late| late.as_secs_f64() * 1e3),
            max_pause_s: self.config.scheduler.max_pause.as_secs_f64(),
            restore_failures: self.host.restore_failures(),
            config_refused: self.refused_config.is_some(),
            isolation_lost: self.lost_isolation.is_some(),
            handovers: user.is_none().then(|| self.host.handovers().clone()),
            exposure: user.is_none().then(|| self.exposure()).flatten(),
            detector: self
                .watch
                .as_ref()
                .filter(|_| user.is_none())
                .map(|watch| watch.state().into()),
        }
    }
}
