//! Makes groups of the gangs that the scanner finds, and lets them go when turns no longer serve them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use api::base::{proc_root, tame_line};
use api::protocol::LeftAlone;
use host::{FoundGang, NewGang, ScanResult};
use scheduler::{Class, Event, Gang, GroupSpec};
use types::{Cpus, GroupId};

use super::report::obstacle;
use super::subscriptions::Subscriptions;
use crate::blocking;
use crate::groups::cgroups;
use crate::groups::gang::{self, GangInfo, Subscriber};
use crate::groups::registry::Registered;
use crate::groups::state::{Shared, State};

/// The pause limit of a gang from which something may be waiting for an answer.
pub const BRIEF_PAUSE: Duration = Duration::from_millis(200);
/// A gang is let go when it has had no other to take turns with for this long.
const UNNEEDED: Duration = Duration::from_secs(3);

/// What is left of a split job is never paused. If it wants this many CPUs while others compete for them,
/// the job stays whole for this long.
const BUSY_REST: Cpus = Cpus(0.9);
const WHOLE_FOR: Duration = Duration::from_secs(30);

/// Whether a job's gangs may take turns. What measures, limits or exempts it does so for the whole.
pub fn may_split(state: &State, id: GroupId) -> bool {
    state.registry.groups.get(&id).is_some_and(
        |Registered { spec, has_gangs, whole_until, progress, .. }| {
            *has_gangs
                && whole_until.is_none_or(|until| Instant::now() >= until)
                && progress.is_none()
                && !spec.never_pause
                && !spec.spans_nodes
                && spec.turn.is_none()
                && spec.class == Class::Batch
                && !state.decider.plan().shares.contains_key(&id)
        },
    )
}

fn let_all_go(state: &mut State) {
    let all: Vec<GroupId> = state.registry.gangs().map(|(id, _)| id).collect();
    all.into_iter().for_each(|id| state.let_go(id, Some("no gangs are looked for at present")));
}

/// Lets go of the gangs that are no longer needed. Call it every second or so.
pub fn review(state: &mut State) {
    if obstacle(state).is_some() {
        return let_all_go(state);
    }
    let contending: BTreeSet<GroupId> =
        state.decider.scheduler().contending().iter().copied().collect();
    let gangs: Vec<(GroupId, Option<GroupId>)> =
        state.registry.gangs().map(|(id, found)| (id, found.job)).collect();
    let mut rivals: BTreeMap<Option<GroupId>, usize> = BTreeMap::new();
    gangs
        .iter()
        .filter(|(id, _)| contending.contains(id))
        .for_each(|(_, job)| *rivals.entry(*job).or_default() += 1);
    for (job, own) in rivals.iter().filter_map(|(job, own)| Some(((*job)?, *own))) {
        if contending.len() > own && state.decider.scheduler().demand(job) >= Some(BUSY_REST) {
            state
                .registry
                .groups
                .entry(job)
                .and_modify(|job| job.whole_until = Some(Instant::now() + WHOLE_FOR));
        }
    }
    for (id, job) in gangs {
        let is_allowed = job.is_none_or(|job| may_split(state, job));
        let is_paused = state.enforcer.paused().contains(&id);
        let Some(found) = state.registry.groups.get_mut(&id).and_then(|gang| gang.found.as_mut())
        else {
            continue;
        };
        if is_paused && !contending.contains(&id)
            || contending.contains(&id) && (job.is_none() || rivals[&job] > 1)
        {
            found.needed = Instant::now();
        }
        if !is_allowed || found.needed.elapsed() > UNNEEDED {
            state.let_go(id, Some("it no longer contends with another"));
        }
    }
}

fn subscribers_of(seen: &FoundGang, subscribers: &[Subscriber]) -> Vec<Subscriber> {
    seen.scopes.iter().map(|at| subscribers[*at].clone()).collect()
}

/// Such as `lmp (pids 310 and 3 more, uid 1000)`.
fn describe(name: &str, seen: &FoundGang) -> String {
    let pids = match seen.pids.len() {
        1 => format!("pid {}", seen.pids[0]),
        count => format!("pid {} and {} more", seen.pids[0], count - 1),
    };
    format!("{name} ({pids}, uid {})", seen.user)
}

pub fn leave_alone(
    auto: &Subscriptions,
    seen: &FoundGang,
    subscribers: &[Subscriber],
    reason: &str,
) {
    let left = LeftAlone {
        pids: seen.pids.clone(),
        process: seen.process.clone(),
        user: seen.user,
        reason: reason.into(),
    };
    if auto.leave(left) {
        let line = format!("left {} alone: {reason}", describe(&tame_line(&seen.process), seen));
        gang::announce(&subscribers_of(seen, subscribers), &line);
    }
}

/// A gang's name is its program's and its first PID, after its job's. No registered group can have it.
fn specify(state: &State, seen: &FoundGang) -> GroupSpec {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
    let own = format!("{}#{}", seen.process.chars().map(plain).collect::<String>(), seen.pids[0]);
    let job = seen.job.and_then(|job| state.registry.groups.get(&job));
    let mut spec = job.map(|job| job.spec.clone()).unwrap_or_default();
    (spec.name, spec.user) = match job {
        Some(job) => (format!("{}:{own}", job.spec.name), job.spec.user),
        None => (own, seen.user),
    };
    if seen.answers {
        shorten_pauses(&mut spec);
    }
    spec
}

fn shorten_pauses(spec: &mut GroupSpec) {
    spec.max_pause = Some(spec.max_pause.unwrap_or(BRIEF_PAUSE).min(BRIEF_PAUSE));
}

/// Whether it is still wanted, now that the look has taken its time.
fn is_wanted(
    state: &State,
    auto: &Subscriptions,
    seen: &FoundGang,
    subscribers: &[Subscriber],
) -> bool {
    let is_watched = || subscribers_of(seen, subscribers).iter().any(|it| auto.has(it));
    obstacle(state).is_none() && seen.job.map_or_else(is_watched, |job| may_split(state, job))
}

fn enter(
    state: &mut State,
    auto: &Subscriptions,
    seen: &FoundGang,
    new_gang: NewGang,
    subscribers: &[Subscriber],
) -> std::io::Result<()> {
    let (id, spec) = (state.registry.next_id(), specify(state, seen));
    new_gang.join(&mut state.host.groups, id, &spec.name)?;
    if !is_wanted(state, auto, seen, subscribers) || !state.registry.has_room_for_gang(spec.user) {
        state.host.release(id);
        return Ok(());
    }
    let mut subscribers = subscribers_of(seen, subscribers);
    subscribers.retain(|subscriber| auto.has(subscriber));
    let brief = if seen.answers { "; it answers on sockets, so its pauses are short" } else { "" };
    let (who, wanted, got) = (describe(&spec.name, seen), seen.wanted.0, seen.got.0);
    gang::announce(
        &subscribers,
        &format!("found {who}: it wants {wanted:.1} CPUs and gets {got:.1}{brief}"),
    );
    auto.forget_left(seen.pids[0]);
    state.registry.enter_gang(
        id,
        spec.clone(),
        GangInfo { job: seen.job, subscribers, needed: Instant::now() },
    );
    let (allowed, program) = (seen.allowed.clone(), seen.program);
    let gang = Gang { spec, job: seen.job, cpus: seen.wanted, allowed, program };
    state.tell(Event::Discover(id, gang.into()));
    Ok(())
}

/// Acts on what a look has found. `subscribers` are those whose scopes it was given. Returns the gangs that
/// could not be taken, and why.
pub async fn follow(
    shared: &Shared,
    auto: &Subscriptions,
    result: ScanResult,
    subscribers: Vec<Subscriber>,
) -> Vec<(FoundGang, String)> {
    let ScanResult { mut gangs, release, answering, strays, .. } = result;
    let mut failed = Vec::new();
    shared.edit(|state| {
        release.iter().for_each(|(id, why)| state.let_go(*id, Some(why)));
        for id in answering {
            let Some(mut spec) = state.registry.groups.get(&id).map(|gang| gang.spec.clone())
            else {
                continue;
            };
            shorten_pauses(&mut spec);
            state.respecify([(id, spec)]);
        }
        let surplus = gangs.extract_if(.., |seen| !state.registry.has_room_for_gang(seen.user));
        failed.extend(surplus.map(|seen| (seen, "there are too many gangs already".to_owned())));
    });
    // A gang may still be in the cgroup that it had before it was let go.
    cgroups::remove_stale(shared).await;
    let is_dry = shared.read().setup.config.scheduler.dry_run;
    let ready = blocking::run(move || {
        strays.evict();
        let make_way = |seen: &FoundGang| if is_dry { Ok(()) } else { seen.make_way(proc_root()) };
        gangs.into_iter().map(|seen| (make_way(&seen), seen)).collect::<Vec<_>>()
    })
    .await;
    let mut new_gangs = Vec::new();
    for (outcome, seen) in ready {
        match outcome {
            Ok(()) => new_gangs.push((
                shared.edit(|state| NewGang::admit(&mut state.host.groups, &seen, is_dry)),
                seen,
            )),
            Err(error) => failed.push((seen, format!("systemd gave it no scope: {error}"))),
        }
    }
    let new_gangs = blocking::run(move || {
        Vec::from_iter(new_gangs.into_iter().map(|(new_gang, seen)| (new_gang.enclose(), seen)))
    })
    .await;
    for (new_gang, seen) in new_gangs {
        if let Err(error) = shared.edit(|state| enter(state, auto, &seen, new_gang, &subscribers)) {
            failed.push((seen, format!("it cannot be held: {error}")));
        }
    }
    cgroups::remove_stale(shared).await;
    failed
}
