//! Answers clients, each within what it may do. What may take long is passed to the desk.

use std::collections::BTreeSet;

use engine::report::SURVEY_LIMIT;
use engine::{Event, GroupId};
use serde_json::{Value, to_value};

use super::desk::{Errand, Job};
use super::state::Daemon;
use super::{checks, gang_report, report};
use crate::base::input::bad;
use crate::daemon::doors::socket::{Connection, Message};
use crate::daemon::parts::sessions::Sessions;
use crate::protocol::messages::{Reply, Request};

enum Handling {
    Done(Value),
    Later(Errand),
}

/// Returns the job that the desk is to do for it, if any.
pub fn receive(daemon: &mut Daemon, message: Message) -> Option<Job> {
    match message {
        Message::Request(connection, peer, request, answer) => {
            // A passing `status` must not end the daemon before its starter has connected.
            daemon.life.has_had_work |= matches!(
                *request,
                Request::Register(_)
                    | Request::Rule(_)
                    | Request::Auto { .. }
                    | Request::Reserve { count: 1.. }
            );
            let user = peer.user(daemon.setup.admin_gid);
            daemon.sessions.open(connection, user);
            let handling = handle(daemon, connection, peer.uid, user, *request);
            // The reply promises that the change has been made.
            daemon.end_pass();
            let _ = match handling {
                Ok(Handling::Later(errand)) => return Some(Job::Errand(errand, user, answer)),
                Ok(Handling::Done(value)) => answer.send(Reply::Ok(value)),
                Err(error) => answer.send(Err(error).into()),
            };
        }
        Message::Closed(connection) => {
            daemon.set_watch(Some(connection), None);
            daemon.sessions.close(connection).into_iter().for_each(|id| tell_hold(daemon, id));
        }
        Message::Scrape(answer) => drop(answer.send(report::status(daemon, None))),
    }
    None
}

fn handle(
    daemon: &mut Daemon,
    connection: Connection,
    uid: u32,
    user: Option<u32>,
    request: Request,
) -> anyhow::Result<Handling> {
    use Handling::{Done, Later};
    Ok(match request {
        Request::Status => Done(to_value(report::status(daemon, user))?),
        Request::Explain => Done(to_value(daemon.hindsight.explain(
            daemon.decider.engine(),
            &daemon.registry,
            user,
        ))?),
        Request::Gains => Done(to_value(
            daemon.decider.engine().view(user).gains(Some(Sessions::list(connection))),
        )?),
        Request::Matrix => Done(to_value(daemon.decider.engine().view(user).matrix())?),
        Request::Timeline => Done(to_value(report::timeline(daemon, user))?),
        // Every client begins with this, to see that the daemon answers.
        Request::Reserve { count: 0 } => Done(Value::Array(Vec::new())),
        Request::Reserve { count } => Later(Errand::Reserve(connection, count)),
        Request::Register(registration) => {
            let listing = daemon.sessions.listing(connection, &registration.name);
            Later(Errand::Register(registration.into(), listing))
        }
        Request::Rule(rule) => Later(Errand::AddRule(rule.into())),
        Request::Unregister { name } => Later(Errand::Unregister(name)),
        Request::Hold { names, held } => {
            let names: BTreeSet<String> = names.into_iter().collect();
            let groups = daemon.registry.groups.iter();
            let named =
                groups.filter(|(_, group)| names.contains(&group.spec.name) && group.obeys(user));
            for id in named.map(|(id, _)| *id).collect::<Vec<_>>() {
                if held {
                    daemon.look_back(id, false);
                }
                daemon.sessions.hold(connection, id, held);
                tell_hold(daemon, id);
            }
            Done(Value::Null)
        }
        Request::Auto { below, gate } => {
            if let Some(pid) = below.filter(|pid| daemon.host.process_name(*pid).is_none()) {
                return Err(bad(format!("there is no process {pid}")));
            }
            let mut remit = daemon.setup.remit.clone();
            // An operator who names a process means all that is below it, whoever's it is.
            (remit.user, remit.below) = (user.or(below.is_none().then_some(uid)), below);
            remit.gate = gate;
            gate.map(checks::check_gate).transpose()?;
            daemon.set_watch(Some(connection), Some(remit));
            let ungated = checks::ungated(gate.unwrap_or(daemon.setup.config.gate));
            let obstacle = gang_report::warning(daemon, user);
            Done(
                obstacle
                    .into_iter()
                    .chain(ungated)
                    .chain(daemon.readers.instruments.blind())
                    .collect(),
            )
        }
        Request::News => Done(daemon.lookout.take_news(connection).into()),
        Request::Queue(queue) => {
            daemon.sessions.set_queue(connection, queue);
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
        // It takes effect at once, whatever the desk is busy with.
        Request::Enable { enabled } => {
            daemon.tell(Event::Enable(enabled));
            daemon.isolation.lost.take_if(|_| enabled);
            Later(Errand::SaveSwitch)
        }
        Request::Turns(assignment) => {
            daemon.cluster.hear(assignment);
            daemon.follow_cluster();
            Done(Value::Null)
        }
        Request::StartShared => Later(Errand::StartShared),
        Request::Survey => Done(survey(daemon)?.into()),
        Request::HandOver if !daemon.life.on_demand => {
            return Err(bad("only a daemon that was started on demand gives way to another"));
        }
        Request::HandOver => {
            daemon.life.ending = true;
            Done(Value::Null)
        }
    })
}

fn tell_hold(daemon: &mut Daemon, id: GroupId) {
    daemon.tell(Event::Hold(id, daemon.sessions.is_held(id)));
}

fn survey(daemon: &mut Daemon) -> anyhow::Result<()> {
    if daemon.setup.config.scheduler.dry_run || daemon.decider.is_off() {
        return Err(bad("measuring pairs needs pauses, and this daemon is off or on a dry run"));
    }
    if daemon.registry.groups.len() > SURVEY_LIMIT {
        return Err(bad(format!(
            "pairs are measured for at most {SURVEY_LIMIT} groups; leave out --measure to see predictions"
        )));
    }
    daemon.tell(Event::Survey);
    Ok(())
}
