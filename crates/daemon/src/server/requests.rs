//! Answers clients, each within what it may do. What may take long is passed to the work queue.

use std::collections::BTreeSet;

use api::base::{bad, proc_root};
use api::protocol::rule::Rule;
use api::protocol::{Registration, Reply, Request};
use scheduler::report::SURVEY_LIMIT;
use scheduler::{Event, Listing};
use serde_json::{Value, to_value};
use types::GroupId;

use super::socket::{Answer, Message};
use super::status;
use crate::auto::report;
use crate::daemon::Daemon;
use crate::groups::checks;
use crate::groups::sessions::{Connection, Sessions};
use crate::groups::state::State;

/// A request that may take long.
pub enum SlowRequest {
    Reserve(Connection, usize),
    Register(Box<Registration>, Option<Listing>),
    AddRule(Box<Rule>),
    Unregister(String),
    /// The daemon has been switched on or off.
    SaveSwitch,
    StartShared,
}

/// One of those, with the ordinary user who waits for it.
pub struct Pending {
    pub request: SlowRequest,
    pub user: Option<u32>,
    pub answer: Answer,
}

enum Handling {
    Done(Value),
    Later(SlowRequest),
}

/// Returns what is left for the work queue to do, if anything.
pub fn receive(daemon: &Daemon, message: Message) -> Option<Pending> {
    let state = &mut *daemon.state.pass();
    match message {
        Message::Request(connection, peer, request, answer) => {
            // A passing `status` must not end the daemon before its starter has connected.
            state.lifecycle.has_had_work |= matches!(
                *request,
                Request::Register(_)
                    | Request::Rule(_)
                    | Request::Auto { .. }
                    | Request::Reserve { count: 1.. }
            );
            let user = peer.user(state.setup.admin_gid);
            state.sessions.open(connection, user);
            let handling = handle(daemon, state, connection, peer.uid, user, *request);
            // The reply promises that the change has been made.
            state.end_pass();
            let _ = match handling {
                Ok(Handling::Later(request)) => return Some(Pending { request, user, answer }),
                Ok(Handling::Done(value)) => answer.send(Reply::Ok(value)),
                Err(error) => answer.send(Err(error).into()),
            };
        }
        Message::Closed(connection) => {
            daemon.auto.set(state, Some(connection), None);
            state.sessions.close(connection).into_iter().for_each(|id| tell_hold(state, id));
        }
        Message::Scrape(answer) => drop(answer.send(status::status(daemon, state, None))),
    }
    None
}

fn handle(
    daemon: &Daemon,
    state: &mut State,
    connection: Connection,
    uid: u32,
    user: Option<u32>,
    request: Request,
) -> anyhow::Result<Handling> {
    use Handling::{Done, Later};
    Ok(match request {
        Request::Status => Done(to_value(status::status(daemon, state, user))?),
        Request::Explain => Done(to_value(state.last_explanation.explain(
            state.decider.scheduler(),
            &state.registry,
            user,
        ))?),
        Request::Gains => Done(to_value(
            state.decider.scheduler().view(user).gains(Some(Sessions::list(connection))),
        )?),
        Request::Matrix => Done(to_value(state.decider.scheduler().view(user).matrix())?),
        Request::Timeline => Done(to_value(status::timeline(state, user))?),
        // Every client begins with this, to see that the daemon answers.
        Request::Reserve { count: 0 } => Done(Value::Array(Vec::new())),
        Request::Reserve { count } => Later(SlowRequest::Reserve(connection, count)),
        Request::Register(registration) => {
            let listing = state.sessions.listing(connection, &registration.name);
            Later(SlowRequest::Register(registration.into(), listing))
        }
        Request::Rule(rule) => Later(SlowRequest::AddRule(rule.into())),
        Request::Unregister { name } => Later(SlowRequest::Unregister(name)),
        Request::Hold { names, held } => {
            let names: BTreeSet<String> = names.into_iter().collect();
            let groups = state.registry.groups.iter();
            let named =
                groups.filter(|(_, group)| names.contains(&group.spec.name) && group.obeys(user));
            for id in named.map(|(id, _)| *id).collect::<Vec<_>>() {
                if held {
                    state.look_back(id, false);
                }
                state.sessions.hold(connection, id, held);
                tell_hold(state, id);
            }
            Done(Value::Null)
        }
        Request::Auto { below, gate } => {
            daemon.auto.wake.notify_one();
            if let Some(pid) = below.filter(|pid| host::process_name(proc_root(), *pid).is_none()) {
                return Err(bad(format!("there is no process {pid}")));
            }
            let mut scope = state.setup.scope.clone();
            // An operator who names a process means all that is below it, whoever's it is.
            (scope.user, scope.below) = (user.or(below.is_none().then_some(uid)), below);
            scope.gate = gate;
            gate.map(checks::check_gate).transpose()?;
            daemon.auto.set(state, Some(connection), Some(scope));
            let ungated = checks::ungated(gate.unwrap_or(state.setup.config.gate));
            let obstacle = report::warning(state, user);
            Done(
                obstacle
                    .into_iter()
                    .chain(ungated)
                    .chain(state.sensors.instruments.blind())
                    .collect(),
            )
        }
        Request::News => Done(daemon.auto.take_news(connection).into()),
        Request::Queue(queue) => {
            state.sessions.set_queue(connection, queue);
            Done(Value::Null)
        }
        Request::Enable { .. }
        | Request::Turns(_)
        | Request::Survey
        | Request::HandOver
        | Request::StartShared
            if user.is_some() =>
        {
            return Err(bad("that acts on every user's groups, so it is for root and admin_group"));
        }
        // It takes effect at once, whatever the work queue is busy with.
        Request::Enable { enabled } => {
            state.tell(Event::Enable(enabled));
            state.isolation.lost.take_if(|_| enabled);
            Later(SlowRequest::SaveSwitch)
        }
        Request::Turns(assignment) => {
            state.cluster.hear(assignment);
            state.follow_cluster();
            Done(Value::Null)
        }
        Request::StartShared => Later(SlowRequest::StartShared),
        Request::Survey => Done(survey(state)?.into()),
        Request::HandOver if !state.lifecycle.on_demand => {
            return Err(bad("only a daemon that was started on demand gives way to another"));
        }
        Request::HandOver => {
            state.lifecycle.ending = true;
            Done(Value::Null)
        }
    })
}

fn tell_hold(state: &mut State, id: GroupId) {
    state.tell(Event::Hold(id, state.sessions.is_held(id)));
}

fn survey(state: &mut State) -> anyhow::Result<()> {
    if state.setup.config.scheduler.dry_run || state.decider.is_off() {
        return Err(bad("measuring pairs needs pauses, and this daemon is off or on a dry run"));
    }
    if state.registry.groups.len() > SURVEY_LIMIT {
        return Err(bad(format!(
            "pairs are measured for at most {SURVEY_LIMIT} groups; leave out --measure to see predictions"
        )));
    }
    state.tell(Event::Survey);
    Ok(())
}
