//! The path that data takes: the host and the readers give a sample, the engine gives a plan, the
//! enforcer applies it, and what goes wrong there is the engine's next event.

use std::hash::{BuildHasher, BuildHasherDefault};

use engine::report::Phase;
use engine::{Event, GroupId, Sample, Shuffle};

use super::state::Daemon;
use crate::daemon::readers::latency::Heard;
use crate::daemon::readers::progress::Progress;

/// Looking at each thread of no more than this many groups, with no more than this many each, costs next to nothing.
const FEW_THREADS: usize = 32;

/// Ends the present window, and begins the next.
pub fn switch(daemon: &mut Daemon) {
    let (due, paused_before) = (daemon.decider.due(), daemon.enforcer.paused().clone());
    daemon.host.follow_forks();
    let sample = sample(daemon);
    remove_ended(daemon, sample.groups.keys().copied());
    daemon.follow_cluster();
    daemon.tell(Event::Sample(sample));
    daemon.end_pass();
    let switched = *daemon.enforcer.paused() != paused_before;
    daemon.enforcer.begin_window(switched.then(|| due.elapsed()));
    let members = matches!(daemon.readers.neighbours, Some(Ok(_))).then(|| daemon.members());
    if let (Some(Ok(neighbours)), Some(members)) = (&mut daemon.readers.neighbours, members) {
        neighbours.read(&members);
    }
    let (measure, paused) = (daemon.decider.plan().measure, daemon.enforcer.paused());
    let running = daemon.registry.groups.keys().filter(|id| measure && !paused.contains(id));
    let sampled: Vec<GroupId> = running.copied().collect();
    // What held groups get of idle CPUs could not be told from outside load.
    let is_still = || !paused.iter().any(|id| daemon.host.may_use_idle_cpus(*id));
    daemon.readers.instruments.begin(
        &daemon.host,
        &sampled,
        paused.is_empty() || measure && is_still(),
    );
}

/// Call when a watched process has ended.
pub fn note_exits(daemon: &mut Daemon) {
    daemon.host.follow_forks();
    remove_ended(daemon, daemon.host.exited());
    daemon.doubt();
}

/// Call when a search has found a GPU or a virtual machine. That cannot wait for the group's next
/// reading, since it may have been paused meanwhile, and a paused group is not read.
pub fn identify(daemon: &mut Daemon) {
    let Daemon { host, registry, .. } = daemon;
    let found = registry.groups.iter().filter_map(|(id, group)| {
        let mut reading = host.identify(*id)?;
        group.note_migration(&mut reading);
        Some(Event::Identify(*id, Box::new(reading)))
    });
    found.collect::<Vec<_>>().into_iter().for_each(|event| daemon.tell(event));
}

pub fn hear(daemon: &mut Daemon, (id, reading): Heard) {
    let group = daemon.registry.groups.get_mut(&id);
    if let Some(listener) = group.and_then(|group| group.listener.as_mut()) {
        listener.fault = reading.as_ref().err().cloned();
        let mut signal = reading.ok().flatten();
        if let Some(signal) = &mut signal {
            signal.strain = daemon.host.strain(id, &daemon.readers.instruments.machine.cpus);
        }
        daemon.tell(Event::Latency(id, signal));
    }
}

fn remove_ended(daemon: &mut Daemon, candidates: impl IntoIterator<Item = GroupId>) {
    for id in candidates {
        if !daemon.host.is_alive(id) {
            daemon.let_go(id, None);
        }
    }
}

/// Paused groups do nothing, so only those that ran are read.
fn sample(daemon: &mut Daemon) -> Sample {
    let Daemon { host, readers, decider, enforcer, registry, setup, .. } = daemon;
    let (plan, mut sample) = (decider.plan(), Sample::default());
    let plain = enforcer.waiting().is_subset(&plan.isolated);
    let closely = match decider.engine().phase() {
        // No other window would show how much each group wants.
        _ if setup.config.protect.shuffle == Shuffle::On => true,
        _ if plain && !plan.isolated.is_empty() => true,
        Phase::Enforcing => false,
        Phase::Evaluating => true,
        _ => plain || readers.instruments.follows_threads(),
    };
    let are_few = registry.groups.len().saturating_sub(enforcer.waiting().len()) <= FEW_THREADS;
    let takes_turns = decider.engine().takes_turns();
    let company = BuildHasherDefault::<fnv::FnvHasher>::default().hash_one(enforcer.waiting());
    for (&id, group) in
        registry.groups.iter_mut().filter(|(id, _)| !enforcer.waiting().contains(id))
    {
        // Its wait is shared out over the windows since it was last read, which must be alike.
        let as_before = std::mem::replace(&mut group.company, company) == company;
        let is_telling = are_few && (plan.measure || plain || takes_turns);
        let closely = closely || is_telling && host.threads(id).len() <= FEW_THREADS;
        let Some(mut reading) = host.read(id, as_before, closely) else { continue };
        reading.progress = group.progress.as_mut().and_then(Progress::take);
        group.note_migration(&mut reading);
        sample.groups.insert(id, reading);
    }
    // A job's clocks count its gangs' time too.
    for (id, reading) in &sample.groups {
        registry.charge_job(*id, reading.cpu);
    }
    let inside = registry.gangs().filter(|(id, found)| found.job.is_some() && host.is_held(*id));
    for id in inside.map(|(id, _)| id).collect::<Vec<_>>() {
        registry.charge_job(id, host.skip(id));
    }
    for (id, reading) in &mut sample.groups {
        let taken = registry.groups.get_mut(id).map(|job| std::mem::take(&mut job.gangs_cpu));
        reading.cpu = reading.cpu.saturating_sub(taken.unwrap_or_default());
    }
    sample.pauses = enforcer.confirm(host, plan);
    // The engine learns no speeds from a sample that lacks its window's tag.
    if readers.instruments.finish(&mut sample) {
        sample.window = plan.window;
    }
    let specs = registry.groups.iter().map(|(id, group)| (*id, &group.spec)).collect();
    readers.policies.read(host, &specs, &setup.config.protect, &mut sample);
    sample
}
