//! Answers clients, each within what it may do.

use std::collections::BTreeSet;

use engine::report::{Phase, SURVEY_LIMIT};
use engine::{Event, GroupId};
use serde_json::{Value, to_value};

use super::socket::{Connection, Message};
use super::state::Daemon;
use crate::input::bad;
use crate::protocol::Request;
use crate::run::MOST_JOBS;

/// What lasts only as long as a client's connection.
#[derive(Default)]
pub struct Session {
    /// The ordinary user whose it is.
    user: Option<u32>,
    reserved: BTreeSet<String>,
    held: BTreeSet<GroupId>,
}

impl Daemon {
    pub fn receive(&mut self, message: Message) {
        match message {
            Message::Request(connection, peer, request, reply) => {
                // A passing `status` must not end the daemon before its starter has connected.
                self.has_had_work |= matches!(
                    *request,
                    Request::Register(_) | Request::Rule(_) | Request::Reserve { count: 1.. }
                );
                let user = peer.user(self.admin_gid);
                self.sessions.entry(connection).or_default().user = user;
                let _ = reply.send(self.answer(connection, user, *request).into());
            }
            Message::Closed(connection) => {
                let held = self.sessions.remove(&connection).unwrap_or_default().held;
                if !held.is_empty() {
                    held.into_iter().for_each(|id| self.tell_hold(id));
                    self.enforce();
                }
            }
            Message::Latency(id, reading) => self.hear(id, reading),
            Message::Scrape(reply) => drop(reply.send(self.report(None))),
        }
    }

    fn answer(
        &mut self,
        connection: Connection,
        user: Option<u32>,
        request: Request,
    ) -> anyhow::Result<Value> {
        let changed = match request {
            Request::Status => return Ok(to_value(self.report(user))?),
            Request::Explain => return Ok(to_value(self.engine.view(user).explain())?),
            Request::Matrix => return Ok(to_value(self.engine.view(user).matrix())?),
            Request::Timeline => return Ok(to_value(self.timeline(user))?),
            Request::Reserve { count } => {
                return Ok(to_value(self.reserve(connection, user, count)?)?);
            }
            Request::Enable { .. } | Request::Survey | Request::HandOver if user.is_some() => {
                return Err(bad(
                    "that acts on every user's groups, so it is for root and admin_group",
                ));
            }
            Request::Register(registration) => self.register(&registration, user).map(Value::from),
            Request::Rule(rule) => self.add_rule(rule, user).map(Value::from),
            Request::Unregister { name } => self.unregister(&name, user).map(Value::from),
            Request::Hold { names, held } => {
                self.hold(connection, user, &names, held);
                Ok(Value::Null)
            }
            Request::Enable { enabled } => self.enable(enabled).map(Value::from),
            Request::Survey => self.survey().map(Value::from),
            Request::HandOver => self.hand_over().map(Value::from),
        };
        // The reply promises that the change has been made.
        self.enforce();
        changed
    }

    fn hold(&mut self, connection: Connection, user: Option<u32>, names: &[String], held: bool) {
        let names: BTreeSet<&String> = names.iter().collect();
        let named =
            self.groups.iter().filter(|(_, g)| names.contains(&g.spec.name) && g.obeys(user));
        for id in named.map(|(id, _)| *id).collect::<Vec<_>>() {
            let holds = &mut self.sessions.entry(connection).or_default().held;
            holds.retain(|id| self.groups.contains_key(id));
            let _ = if held { holds.insert(id) } else { holds.remove(&id) };
            self.tell_hold(id);
        }
    }

    fn tell_hold(&mut self, id: GroupId) {
        let by_anyone = self.sessions.values().any(|session| session.held.contains(&id));
        self.step(Event::Hold(id, by_anyone));
    }

    fn enable(&mut self, enabled: bool) -> anyhow::Result<()> {
        self.step(Event::Enable(enabled));
        self.lost_isolation.take_if(|_| enabled);
        self.save_rules().map_err(|error| error.context("that is done, but only until a restart"))
    }

    fn survey(&mut self) -> anyhow::Result<()> {
        if self.config.scheduler.dry_run || self.engine.phase() == Phase::Off {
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
        Ok(())
    }

    fn hand_over(&mut self) -> anyhow::Result<()> {
        if !self.on_demand {
            return Err(bad("only a daemon that was started on demand gives way to another"));
        }
        self.ending = true;
        Ok(())
    }

    /// Whether another user's `run` is about to use this name.
    pub fn is_reserved(&self, name: &str, user: Option<u32>) -> bool {
        self.sessions.values().any(|s| s.user != user && s.reserved.contains(name))
    }

    fn reserve(
        &mut self,
        connection: Connection,
        user: Option<u32>,
        count: usize,
    ) -> anyhow::Result<Vec<String>> {
        let counted = |(other, session): &(&Connection, &Session)| {
            **other == connection || user.is_some() && session.user == user
        };
        let had: usize = self.sessions.iter().filter(counted).map(|(_, s)| s.reserved.len()).sum();
        if count.saturating_add(had) > MOST_JOBS {
            return Err(bad(format!("one client, or one user, may name at most {MOST_JOBS} jobs")));
        }
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut used: BTreeSet<&String> =
            self.sessions.values().flat_map(|s| &s.reserved).collect();
        used.extend(self.groups.values().map(|group| &group.spec.name));
        used.extend(self.rules.iter().map(|standing| &standing.rule.name));
        let names = (1..).map(|n| format!("job{n}")).filter(|name| !used.contains(name));
        let names: Vec<String> = names.take(count).collect();
        self.sessions.entry(connection).or_default().reserved.extend(names.iter().cloned());
        Ok(names)
    }
}
