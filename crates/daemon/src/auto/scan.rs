//! Scans for gangs, as often as new ones are likely, and passes what it finds to the work queue.

use std::time::{Duration, Instant};

use api::base::proc_root;
use host::{FoundGang, GangScanner, Group, ScanRequest, ScanResult};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use types::GroupId;

use super::subscriptions::Subscriptions;
use super::{gangs, report};
use crate::blocking;
use crate::groups::gang::Subscriber;
use crate::groups::state::{Shared, State};

/// While the machine is not crowded, only that is checked: this often just after a job or a gang has come or
/// gone, and ever more seldom, up to this.
const SOON: Duration = Duration::from_millis(20);
const SELDOM: Duration = Duration::from_millis(500);

/// What a scan has found for these subscribers.
pub struct Scanned {
    pub result: ScanResult,
    pub subscribers: Vec<Subscriber>,
    /// For the gangs that could not be taken, and why.
    pub failures: oneshot::Sender<Vec<(FoundGang, String)>>,
}

fn request(state: &State, auto: &Subscriptions) -> (ScanRequest, Vec<Subscriber>) {
    let mut request = ScanRequest::of(&state.host);
    let groups = state.registry.groups.iter();
    for (id, job) in groups.filter(|(id, _)| gangs::may_split(state, **id)) {
        let keepers = job.roots.iter().flatten().filter(|root| root.keeper);
        request.jobs.extend(keepers.map(|keeper| (keeper.pid, *id)));
    }
    let subscribers;
    (subscribers, request.scopes) = auto.list().into_iter().unzip();
    let is_other = |id: &GroupId| {
        state
            .registry
            .groups
            .get(id)
            .is_some_and(|group| group.found.as_ref().is_none_or(|found| found.job.is_some()))
    };
    request.has_rivals =
        !request.scopes.is_empty() && state.decider.scheduler().pausable().iter().any(is_other);
    (request, subscribers)
}

fn is_asked_for(state: &State, auto: &Subscriptions) -> bool {
    !auto.is_empty() || state.registry.groups.values().any(|group| group.has_gangs)
}

/// A job of one process has no gangs to tell apart.
fn may_find(state: &State, auto: &Subscriptions) -> bool {
    let has_several = |id: &GroupId| {
        gangs::may_split(state, *id)
            && state.host.groups.get(*id).is_some_and(Group::may_have_several)
    };
    !auto.is_empty()
        || state.registry.gangs().next().is_some()
        || state.registry.groups.keys().any(has_several)
}

/// Ends when `submit` fails to hand a result to the work queue.
pub async fn run(shared: &Shared, auto: &Subscriptions, submit: impl Fn(Scanned) -> bool) {
    let (mut scanner, mut woken, mut looked) = (None, Instant::now(), Instant::now());
    loop {
        let has_gangs = shared.read().registry.gangs().next().is_some();
        let mut rest = (woken.elapsed() / 10).clamp(SOON, SELDOM);
        if !is_asked_for(&shared.read(), auto) {
            (scanner, rest) = (None, Duration::MAX);
        } else if report::obstacle(&shared.read()).is_none()
            && (has_gangs && looked.elapsed() >= SELDOM
                || host::is_crowded(proc_root())
                    && (rest < SELDOM || may_find(&shared.read(), auto)))
        {
            let cpus = shared.read().sensors.instruments.machine.cpus.len();
            let mut sent = scanner.take().unwrap_or_else(|| GangScanner::new(proc_root(), cpus));
            let (request, subscribers) = request(&shared.read(), auto);
            let (back, mut result) = blocking::run(move || {
                let result = sent.look(&request);
                (sent, result)
            })
            .await;
            (scanner, looked, rest) = (Some(back), Instant::now(), result.rest);
            for seen in std::mem::take(&mut result.left) {
                gangs::leave_alone(auto, &seen, &subscribers, seen.objection().unwrap_or_default());
            }
            let is_slow = |id: &GroupId| {
                shared.read().decider.scheduler().pause_limit(*id) > Some(gangs::BRIEF_PAUSE)
            };
            result.answering.retain(is_slow);
            if !result.is_empty() {
                let (failures, failed) = oneshot::channel();
                if !submit(Scanned { result, subscribers, failures }) {
                    return;
                }
                for (seen, reason) in failed.await.unwrap_or_default() {
                    scanner.iter_mut().for_each(|scanner| scanner.give_up(&seen, &reason));
                }
            }
            // No wake may cut short the rest that pays for the looks.
            sleep(scanner.as_ref().map_or(Duration::ZERO, GangScanner::debt).max(SOON)).await;
            rest = rest.saturating_sub(looked.elapsed());
        }
        if timeout(rest, auto.wake.notified()).await.is_ok() {
            woken = Instant::now();
        }
    }
}
