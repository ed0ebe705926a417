//! Answers clients.

use std::collections::BTreeSet;

use engine::report::SURVEY_LIMIT;
use engine::{Event, GroupId, SearchMode};
use host::Root;
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};
use serde_json::{Value, to_value};

use super::progress::Progress;
use super::socket::{Connection, Message};
use super::state::{Daemon, Registered};
use crate::input::bad;
use crate::protocol::{GroupReport, Registration, Report, Request, VERSION};
use crate::run::MOST_JOBS;

const MOST_GROUPS: usize = 1024;

/// What lasts only as long as a client's connection.
#[derive(Default)]
pub struct Session {
    reserved: BTreeSet<String>,
    held: BTreeSet<GroupId>,
}

impl Daemon {
    pub fn receive(&mut self, message: Message) {
        match message {
            Message::Request(connection, request, reply) => {
                // A passing `status` must not end the daemon before its starter has connected.
                self.has_had_work |=
                    matches!(request, Request::Register(_) | Request::Reserve { count: 1.. });
                let answer = self.answer(connection, request);
                // The reply promises that the change has been made.
                self.enforce();
                let _ = reply.send(answer.into());
            }
            Message::Closed(connection) => {
                for id in self.sessions.remove(&connection).unwrap_or_default().held {
                    self.step(Event::Hold(id, false));
                }
                self.enforce();
            }
        }
    }

    fn find(&self, name: &str) -> Option<GroupId> {
        self.groups.iter().find(|(_, group)| group.spec.name == name).map(|(id, _)| *id)
    }

    fn answer(&mut self, connection: Connection, request: Request) -> anyhow::Result<Value> {
        self.sessions.entry(connection).or_default();
        match request {
            Request::Reserve { count } => return Ok(to_value(self.reserve(connection, count)?)?),
            Request::Register(registration) => return Ok(to_value(self.register(registration)?)?),
            Request::Status => return Ok(to_value(self.report())?),
            Request::Explain => return Ok(to_value(self.engine.explain())?),
            Request::Matrix => return Ok(to_value(self.engine.matrix())?),
            Request::Unregister { name } => {
                let unknown = || bad(format!("there is no group {name:?}; `status` lists them"));
                self.remove(self.find(&name).ok_or_else(unknown)?);
            }
            Request::Hold { names, held } => {
                for id in names.iter().filter_map(|name| self.find(name)).collect::<Vec<_>>() {
                    let holds = &mut self.sessions.entry(connection).or_default().held;
                    let _ = if held { holds.insert(id) } else { holds.remove(&id) };
                    let by_anyone =
                        self.sessions.values().any(|session| session.held.contains(&id));
                    self.step(Event::Hold(id, by_anyone));
                }
            }
            Request::Enable { enabled } => self.step(Event::Enable(enabled)),
            Request::Survey => {
                let settings = &self.config.scheduler;
                if settings.dry_run || self.engine.phase() == engine::report::Phase::Off {
                    return Err(bad(
                        "measuring pairs needs pauses, and this daemon is off or on a dry run",
                    ));
                }
                if self.groups.len() > SURVEY_LIMIT {
                    return Err(bad(format!(
                        "pairs are measured for at most {SURVEY_LIMIT} groups; leave out --measure to see predictions"
                    )));
                }
                self.step(Event::Survey);
            }
        }
        Ok(Value::Null)
    }

    fn reserve(&mut self, connection: Connection, count: usize) -> anyhow::Result<Vec<String>> {
        if count.saturating_add(self.sessions[&connection].reserved.len()) > MOST_JOBS {
            return Err(bad(format!("one client may name at most {MOST_JOBS} jobs")));
        }
        let free = |name: &String| {
            self.find(name).is_none() && self.sessions.values().all(|s| !s.reserved.contains(name))
        };
        let names: Vec<String> =
            (1..).map(|n| format!("job{n}")).filter(free).take(count).collect();
        self.sessions.entry(connection).or_default().reserved.extend(names.iter().cloned());
        Ok(names)
    }

    fn register(&mut self, registration: Registration) -> anyhow::Result<Vec<String>> {
        let existing = self.find(&registration.name);
        let mut spec = registration
            .onto(existing.map(|id| self.groups[&id].spec.clone()).unwrap_or_default())?;
        let count = self.groups.len() + usize::from(existing.is_none());
        if self.config.scheduler.search == SearchMode::Exhaustive && count > EXHAUSTIVE_LIMIT {
            return Err(bad(EnumerateError::Size(count)));
        }
        if count > MOST_GROUPS {
            return Err(bad(format!("a daemon holds at most {MOST_GROUPS} groups")));
        }
        if registration.pids.is_empty() {
            return Err(bad("a registration needs at least one PID"));
        }
        let root = |&pid| Root { pid, keeper: registration.keepers };
        let roots: Vec<Root> = registration.pids.iter().map(root).collect();
        let id = existing.unwrap_or(self.next_id);
        // Moving processes between cgroups can take longer than a pause has left.
        self.relax();
        let (owner, mut warnings) = self.host.register(id, &spec.name, &roots).map_err(bad)?;
        if existing.is_none() {
            (spec.user, self.next_id) = (owner, GroupId(id.0 + 1));
        }
        let earlier = self.groups.remove(&id).and_then(|group| group.progress);
        let progress = registration.progress_file.map(Progress::new).or(earlier);
        self.groups.insert(id, Registered { spec: spec.clone(), progress });
        self.step(Event::Arrive(id, spec));
        warnings.extend(self.instruments.blind.clone());
        Ok(warnings)
    }

    fn report(&mut self) -> Report {
        self.host.follow_forks();
        let describe = |status: engine::report::GroupStatus| GroupReport {
            pids: self.host.pids(status.id),
            gate: self.host.gate(status.id).to_owned(),
            status,
        };
        let mut status =
            self.engine.status().map_groups(|all| all.into_iter().map(describe).collect());
        status.notes.extend(self.instruments.blind.clone());
        for Registered { spec, progress } in self.groups.values() {
            if let Some(silent) = progress.as_ref().filter(|progress| !progress.seen) {
                status.notes.push(format!(
                    "{} has written no number to {} yet",
                    spec.name,
                    silent.path.display()
                ));
            }
        }
        let mut lateness: Vec<_> = self.lateness.iter().collect();
        lateness.sort();
        Report {
            version: VERSION,
            status,
            energy_source: self.instruments.energy_source().map(str::to_owned),
            daemon_pid: std::process::id(),
            guardian_pid: self.guardian.as_ref().map(|guardian| guardian.pid()),
            switch_late_p99_ms: lateness
                .get(lateness.len() * 99 / 100)
                .map(|late| late.as_secs_f64() * 1e3),
        }
    }
}
