//! The path that data takes: the host and the sensors give a sample, the scheduler gives a plan, the
//! enforcer applies it, and what goes wrong there is the scheduler's next event.

use std::hash::{BuildHasher, BuildHasherDefault};

use scheduler::report::Phase;
use scheduler::{Event, Shuffle};
use types::{GroupId, Sample};

use crate::groups::state::State;
use crate::sensors::latency::LatencyReading;
use crate::sensors::progress::Progress;
use host::Group;

/// Looking at each thread of no more than this many groups, with no more than this many each, costs next to nothing.
const FEW_THREADS: usize = 32;

/// Ends the present window, and begins the next.
pub fn switch(state: &mut State) {
    let (due, paused_before) = (state.decider.due(), state.enforcer.paused().clone());
    state.host.groups.follow_forks();
    let sample = sample(state);
    remove_ended(state, sample.groups.keys().copied());
    state.follow_cluster();
    state.tell(Event::Sample(sample));
    state.end_pass();
    let switched = *state.enforcer.paused() != paused_before;
    state.enforcer.begin_window(switched.then(|| due.elapsed()));
    let members = matches!(state.sensors.neighbours, Some(Ok(_))).then(|| state.members());
    if let (Some(Ok(neighbours)), Some(members)) = (&mut state.sensors.neighbours, members) {
        neighbours.read(&members);
    }
    let (measure, paused) = (state.decider.plan().measure, state.enforcer.paused());
    let running = state.registry.groups.keys().filter(|id| measure && !paused.contains(id));
    let sampled: Vec<GroupId> = running.copied().collect();
    // What held groups get of idle CPUs could not be told from outside load.
    let is_still = || {
        !paused.iter().any(|id| state.host.groups.get(*id).is_some_and(Group::may_use_idle_cpus))
    };
    state.sensors.instruments.begin(
        &state.host,
        &sampled,
        paused.is_empty() || measure && is_still(),
    );
}

/// Call when a watched process has ended.
pub fn note_exits(state: &mut State) {
    state.host.groups.follow_forks();
    remove_ended(state, state.host.groups.exited());
    state.reapply();
}

/// Call when a search has found a GPU or a virtual machine. That cannot wait for the group's next
/// reading, since it may have been paused meanwhile, and a paused group is not read.
pub fn identify(state: &mut State) {
    let State { host, registry, .. } = state;
    let found = registry.groups.iter().filter_map(|(id, group)| {
        let mut reading = host.groups.identify(*id)?;
        group.note_migration(&mut reading);
        Some(Event::Identify(*id, Box::new(reading)))
    });
    found.collect::<Vec<_>>().into_iter().for_each(|event| state.tell(event));
}

pub fn hear(state: &mut State, (id, reading): LatencyReading) {
    let group = state.registry.groups.get_mut(&id);
    if let Some(latency) = group.and_then(|group| group.latency.as_mut()) {
        latency.fault = reading.as_ref().err().cloned();
        let mut signal = reading.ok().flatten();
        if let Some(signal) = &mut signal {
            signal.strain = state.host.groups.strain(id, &state.sensors.instruments.machine.cpus);
        }
        state.tell(Event::Latency(id, signal));
    }
}

fn remove_ended(state: &mut State, candidates: impl IntoIterator<Item = GroupId>) {
    for id in candidates {
        if !state.host.groups.is_alive(id) {
            state.let_go(id, None);
        }
    }
}

/// Paused groups do nothing, so only those that ran are read.
fn sample(state: &mut State) -> Sample {
    let State { host, sensors, decider, enforcer, registry, setup, .. } = state;
    let (plan, mut sample) = (decider.plan(), Sample::default());
    let plain = enforcer.waiting().is_subset(&plan.isolated);
    let closely = match decider.scheduler().phase() {
        // No other window would show how much each group wants.
        _ if setup.config.protect.shuffle == Shuffle::On => true,
        _ if plain && !plan.isolated.is_empty() => true,
        Phase::Enforcing => false,
        Phase::Evaluating => true,
        _ => plain || sensors.instruments.follows_threads(),
    };
    let are_few = registry.groups.len().saturating_sub(enforcer.waiting().len()) <= FEW_THREADS;
    let takes_turns = decider.scheduler().takes_turns();
    let company = BuildHasherDefault::<fnv::FnvHasher>::default().hash_one(enforcer.waiting());
    for (&id, group) in
        registry.groups.iter_mut().filter(|(id, _)| !enforcer.waiting().contains(id))
    {
        // Its wait is shared out over the windows since it was last read, which must be alike.
        let as_before = std::mem::replace(&mut group.company, company) == company;
        let is_telling = are_few && (plan.measure || plain || takes_turns);
        let closely = closely
            || is_telling && host.groups.get(id).map_or(0, |it| it.threads().len()) <= FEW_THREADS;
        let Some(mut reading) = host.groups.read(id, as_before, closely) else { continue };
        reading.progress = group.progress.as_mut().and_then(Progress::take);
        group.note_migration(&mut reading);
        sample.groups.insert(id, reading);
    }
    // A job's clocks count its gangs' time too.
    for (id, reading) in &sample.groups {
        registry.charge_job(*id, reading.cpu);
    }
    let inside = registry.gangs().filter(|(id, found)| {
        found.job.is_some() && host.groups.get(*id).is_some_and(Group::is_held)
    });
    for id in inside.map(|(id, _)| id).collect::<Vec<_>>() {
        registry.charge_job(id, host.groups.skip(id));
    }
    for (id, reading) in &mut sample.groups {
        let taken = registry.groups.get_mut(id).map(|job| std::mem::take(&mut job.gangs_cpu));
        reading.cpu = reading.cpu.saturating_sub(taken.unwrap_or_default());
    }
    sample.pauses = enforcer.confirm(host, plan);
    // The scheduler learns no speeds from a sample that lacks its window's tag.
    if sensors.instruments.finish(&mut sample) {
        sample.window = plan.window;
    }
    let specs = registry.groups.iter().map(|(id, group)| (*id, &group.spec)).collect();
    sensors.policies.read(host, &specs, &setup.config.protect, &mut sample);
    sample
}
