//! Sends the scout out, as often as new gangs are likely, and passes what it finds to the desk.

use std::rc::Rc;
use std::time::{Duration, Instant};

use engine::GroupId;
use host::{Brief, Scout};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::desk::Job;
use super::state::{Daemon, Shared};
use super::{gang_report, gangs};
use crate::base::paths::proc_root;
use crate::daemon::aside;
use crate::daemon::parts::lookout::Watch;

/// While the machine is not crowded, only that is checked: this often just after a job or a gang has come or
/// gone, and ever more seldom, up to this.
const SOON: Duration = Duration::from_millis(20);
const SELDOM: Duration = Duration::from_millis(500);

fn brief(daemon: &Daemon) -> (Brief, Vec<Watch>) {
    let mut brief = daemon.host.brief();
    let groups = daemon.registry.groups.iter();
    for (id, job) in groups.filter(|(id, _)| gangs::may_split(daemon, **id)) {
        let keepers = job.roots.iter().flatten().filter(|root| root.keeper);
        brief.jobs.extend(keepers.map(|keeper| (keeper.pid, *id)));
    }
    let watches;
    (watches, brief.remits) =
        daemon.lookout.watches().map(|(watch, remit)| (watch, remit.clone())).unzip();
    let is_other = |id: &GroupId| {
        daemon
            .registry
            .groups
            .get(id)
            .is_some_and(|group| group.found.as_ref().is_none_or(|found| found.job.is_some()))
    };
    brief.has_rivals =
        !brief.remits.is_empty() && daemon.decider.engine().pausable().iter().any(is_other);
    (brief, watches)
}

fn is_asked_for(daemon: &Daemon) -> bool {
    daemon.lookout.watches().next().is_some()
        || daemon.registry.groups.values().any(|group| group.has_gangs)
}

/// A job of one process has no gangs to tell apart.
fn may_find(daemon: &Daemon) -> bool {
    let has_several =
        |id: &GroupId| gangs::may_split(daemon, *id) && daemon.host.may_have_several(*id);
    daemon.lookout.watches().next().is_some()
        || daemon.registry.gangs().next().is_some()
        || daemon.registry.groups.keys().any(has_several)
}

/// Ends when the desk does.
pub async fn run(shared: Rc<Shared>, desk: mpsc::UnboundedSender<Job>) {
    let (mut scout, mut stirred, mut looked) = (None, Instant::now(), Instant::now());
    loop {
        let has_gangs = shared.read().registry.gangs().next().is_some();
        let mut rest = (stirred.elapsed() / 10).clamp(SOON, SELDOM);
        if !is_asked_for(&shared.read()) {
            (scout, rest) = (None, Duration::MAX);
        } else if gang_report::obstacle(&shared.read()).is_none()
            && (has_gangs && looked.elapsed() >= SELDOM
                || host::is_crowded(proc_root()) && (rest < SELDOM || may_find(&shared.read())))
        {
            let cpus = shared.read().readers.instruments.machine.cpus.len();
            let mut sent = scout.take().unwrap_or_else(|| Scout::new(proc_root(), cpus));
            let (brief, watches) = brief(&shared.read());
            let (back, mut findings) = aside::run(move || {
                let findings = sent.look(&brief);
                (sent, findings)
            })
            .await;
            (scout, looked, rest) = (Some(back), Instant::now(), findings.rest);
            for seen in std::mem::take(&mut findings.left) {
                gangs::leave_alone(
                    &mut shared.pass(),
                    &seen,
                    &watches,
                    seen.objection().unwrap_or_default(),
                );
            }
            let is_slow = |id: &GroupId| {
                shared.read().decider.engine().pause_limit(*id) > Some(gangs::BRIEF_PAUSE)
            };
            findings.answering.retain(is_slow);
            if !findings.is_empty() {
                let (done, failed) = oneshot::channel();
                let Ok(()) = desk.send(Job::Gangs(findings.into(), watches, done)) else { return };
                for (seen, reason) in failed.await.unwrap_or_default() {
                    scout.iter_mut().for_each(|scout| scout.give_up(&seen, &reason));
                }
            }
            // No stir may cut short the rest that pays for the looks.
            sleep(scout.as_ref().map_or(Duration::ZERO, Scout::debt).max(SOON)).await;
            rest = rest.saturating_sub(looked.elapsed());
        }
        if timeout(rest, shared.stirred.notified()).await.is_ok() {
            stirred = Instant::now();
        }
    }
}
