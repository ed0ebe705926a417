//! Makes groups of the gangs that the scout finds, and lets them go when turns no longer serve them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use engine::{Class, Cpus, Event, Gang, GroupId, GroupSpec};
use host::{Findings, Sighting};

use super::gang_report::obstacle;
use super::groups;
use super::state::{Daemon, Shared};
use crate::base::output::tame_line;
use crate::base::paths::proc_root;
use crate::daemon::aside;
use crate::daemon::parts::lookout::Watch;
use crate::daemon::parts::registry::{Found, Registered};
use crate::protocol::messages::LeftAlone;

/// The pause limit of a gang from which something may be waiting for an answer.
pub const BRIEF_PAUSE: Duration = Duration::from_millis(200);
/// A gang is let go when it has had no other to take turns with for this long.
const UNNEEDED: Duration = Duration::from_secs(3);

/// What is left of a split job is never paused. If it wants this many CPUs while others compete for them,
/// the job stays whole for this long.
const BUSY_REST: Cpus = Cpus(0.9);
const WHOLE_FOR: Duration = Duration::from_secs(30);

/// Whether a job's gangs may take turns. What measures, limits or exempts it does so for the whole.
pub fn may_split(daemon: &Daemon, id: GroupId) -> bool {
    daemon.registry.groups.get(&id).is_some_and(
        |Registered { spec, has_gangs, whole_until, progress, .. }| {
            *has_gangs
                && whole_until.is_none_or(|until| Instant::now() >= until)
                && progress.is_none()
                && !spec.never_pause
                && !spec.spans_nodes
                && spec.turn.is_none()
                && spec.class == Class::Batch
                && !daemon.decider.plan().shares.contains_key(&id)
        },
    )
}

fn let_all_go(daemon: &mut Daemon) {
    let all: Vec<GroupId> = daemon.registry.gangs().map(|(id, _)| id).collect();
    all.into_iter().for_each(|id| daemon.let_go(id, Some("no gangs are looked for at present")));
}

/// Lets go of the gangs that are no longer needed. Call it every second or so.
pub fn review(daemon: &mut Daemon) {
    if obstacle(daemon).is_some() {
        return let_all_go(daemon);
    }
    let contending: BTreeSet<GroupId> =
        daemon.decider.engine().contending().iter().copied().collect();
    let gangs: Vec<(GroupId, Option<GroupId>)> =
        daemon.registry.gangs().map(|(id, found)| (id, found.job)).collect();
    let mut rivals: BTreeMap<Option<GroupId>, usize> = BTreeMap::new();
    gangs
        .iter()
        .filter(|(id, _)| contending.contains(id))
        .for_each(|(_, job)| *rivals.entry(*job).or_default() += 1);
    for (job, own) in rivals.iter().filter_map(|(job, own)| Some(((*job)?, *own))) {
        if contending.len() > own && daemon.decider.engine().demand(job) >= Some(BUSY_REST) {
            daemon
                .registry
                .groups
                .entry(job)
                .and_modify(|job| job.whole_until = Some(Instant::now() + WHOLE_FOR));
        }
    }
    for (id, job) in gangs {
        let is_allowed = job.is_none_or(|job| may_split(daemon, job));
        let is_paused = daemon.enforcer.paused().contains(&id);
        let Some(found) = daemon.registry.groups.get_mut(&id).and_then(|gang| gang.found.as_mut())
        else {
            continue;
        };
        if is_paused && !contending.contains(&id)
            || contending.contains(&id) && (job.is_none() || rivals[&job] > 1)
        {
            found.needed = Instant::now();
        }
        if !is_allowed || found.needed.elapsed() > UNNEEDED {
            daemon.let_go(id, Some("it no longer contends with another"));
        }
    }
}

fn watches_of(seen: &Sighting, watches: &[Watch]) -> Vec<Watch> {
    seen.remits.iter().map(|at| watches[*at]).collect()
}

/// Such as `lmp (pids 310 and 3 more, uid 1000)`.
fn describe(name: &str, seen: &Sighting) -> String {
    let pids = match seen.pids.len() {
        1 => format!("pid {}", seen.pids[0]),
        count => format!("pid {} and {} more", seen.pids[0], count - 1),
    };
    format!("{name} ({pids}, uid {})", seen.user)
}

pub fn leave_alone(daemon: &mut Daemon, seen: &Sighting, watches: &[Watch], reason: &str) {
    let gang = LeftAlone {
        pids: seen.pids.clone(),
        process: seen.process.clone(),
        user: seen.user,
        reason: reason.into(),
    };
    if daemon.lookout.leave(gang) {
        let line = format!("left {} alone: {reason}", describe(&tame_line(&seen.process), seen));
        daemon.lookout.announce(&watches_of(seen, watches), &line);
    }
}

/// A gang's name is its program's and its first PID, after its job's. No registered group can have it.
fn specify(daemon: &Daemon, seen: &Sighting) -> GroupSpec {
    let plain = |c: char| if c.is_ascii_alphanumeric() || "._-".contains(c) { c } else { '_' };
    let own = format!("{}#{}", seen.process.chars().map(plain).collect::<String>(), seen.pids[0]);
    let job = seen.job.and_then(|job| daemon.registry.groups.get(&job));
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
fn is_wanted(daemon: &Daemon, seen: &Sighting, watches: &[Watch]) -> bool {
    let is_watched =
        || daemon.lookout.watches().any(|(watch, _)| watches_of(seen, watches).contains(&watch));
    obstacle(daemon).is_none() && seen.job.map_or_else(is_watched, |job| may_split(daemon, job))
}

fn enter(
    daemon: &mut Daemon,
    seen: &Sighting,
    capture: host::Capture,
    watches: &[Watch],
) -> std::io::Result<()> {
    let (id, spec) = (daemon.registry.next_id(), specify(daemon, seen));
    daemon.host.finish_capture(capture, id, &spec.name)?;
    if !is_wanted(daemon, seen, watches) || !daemon.registry.has_room_for_gang(spec.user) {
        daemon.host.release(id);
        return Ok(());
    }
    let mut watches = watches_of(seen, watches);
    watches.retain(|watch| daemon.lookout.watches().any(|(other, _)| other == *watch));
    let brief = if seen.answers { "; it answers on sockets, so its pauses are short" } else { "" };
    let (who, wanted, got) = (describe(&spec.name, seen), seen.wanted.0, seen.got.0);
    daemon.lookout.announce(
        &watches,
        &format!("found {who}: it wants {wanted:.1} CPUs and gets {got:.1}{brief}"),
    );
    daemon.lookout.forget_left(seen.pids[0]);
    daemon.registry.enter_gang(
        id,
        spec.clone(),
        Found { job: seen.job, watches, needed: Instant::now() },
    );
    let mut gang = Gang::default();
    (gang.spec, gang.job, gang.cpus) = (spec, seen.job, seen.wanted);
    (gang.allowed, gang.program) = (seen.allowed.clone(), seen.program);
    daemon.tell(Event::Discover(id, gang.into()));
    Ok(())
}

/// Acts on what a look has found. `watches` are those whose remits it was given. Returns the gangs that
/// could not be taken, and why.
pub async fn follow(
    shared: &Shared,
    findings: Findings,
    watches: Vec<Watch>,
) -> Vec<(Sighting, String)> {
    let Findings { mut gangs, release, answering, strays, .. } = findings;
    let mut failed = Vec::new();
    shared.edit(|daemon| {
        release.iter().for_each(|(id, why)| daemon.let_go(*id, Some(why)));
        for id in answering {
            let Some(mut spec) = daemon.registry.groups.get(&id).map(|gang| gang.spec.clone())
            else {
                continue;
            };
            shorten_pauses(&mut spec);
            daemon.respecify([(id, spec)]);
        }
        let surplus = gangs.extract_if(.., |seen| !daemon.registry.has_room_for_gang(seen.user));
        failed.extend(surplus.map(|seen| (seen, "there are too many gangs already".to_owned())));
    });
    // A gang may still be in the cgroup that it had before it was let go.
    groups::tidy(shared).await;
    let is_dry = shared.read().setup.config.scheduler.dry_run;
    let ready = aside::run(move || {
        strays.evict();
        let make_way = |seen: &Sighting| if is_dry { Ok(()) } else { seen.make_way(proc_root()) };
        gangs.into_iter().map(|seen| (make_way(&seen), seen)).collect::<Vec<_>>()
    })
    .await;
    let mut captures = Vec::new();
    for (outcome, seen) in ready {
        match outcome {
            Ok(()) => captures
                .push((shared.edit(|daemon| daemon.host.begin_capture(&seen, is_dry)), seen)),
            Err(error) => failed.push((seen, format!("systemd gave it no scope: {error}"))),
        }
    }
    let captures = aside::run(move || {
        captures.iter_mut().for_each(|(capture, _)| capture.enclose());
        captures
    })
    .await;
    for (capture, seen) in captures {
        if let Err(error) = shared.edit(|daemon| enter(daemon, &seen, capture, &watches)) {
            failed.push((seen, format!("it cannot be held: {error}")));
        }
    }
    groups::tidy(shared).await;
    failed
}
