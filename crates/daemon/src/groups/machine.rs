//! Keeps the sensors and the scheduler up with the machine: hotplug, changes of quota, and suspects.

use scheduler::{Event, Shuffle};

use super::registry::Registered;
use super::state::{Shared, State};
use crate::blocking;
use crate::sensors::detection::DetectorFeed;
use crate::sensors::instruments::Instruments;
use crate::sensors::neighbours::Neighbours;
use types::GroupId;

/// With `closely` it looks now, and at the topology too.
pub async fn follow(shared: &Shared, closely: bool) {
    let stale = shared.edit(|state| state.sensors.instruments.are_stale(closely));
    if stale {
        let config = shared.read().setup.config.clone();
        if let Ok(instruments) = blocking::run(move || Instruments::open(&config)).await {
            shared.edit(|state| use_instruments(state, instruments));
        }
    }
    let topology = (closely || stale).then(|| shared.read().host.shares.topology());
    if let Some(topology) = topology.filter(|now| *now != shared.read().sensors.topology) {
        shared.edit(|state| {
            state.sensors.topology.clone_from(&topology);
            state.tell(Event::Topology(topology));
        });
        renew_neighbours(shared).await;
        renew_detector(shared).await;
    }
}

/// Everything is measured anew with them.
pub fn use_instruments(state: &mut State, instruments: Instruments) {
    state.tell(Event::Machine(instruments.machine.clone()));
    state.sensors.instruments.replace(instruments);
}

/// Starts afresh, or stops, as the config says.
pub async fn renew_neighbours(shared: &Shared) {
    let cpus = shared.read().sensors.instruments.machine.cpus.clone();
    let topology = shared.read().sensors.topology.clone();
    let wanted = shared.read().setup.config.protect.shuffle != Shuffle::Off;
    let old = shared.edit(|state| state.sensors.neighbours.take());
    let new = blocking::run(move || {
        drop(old);
        wanted.then(|| Neighbours::open(&cpus, topology))
    })
    .await;
    shared.edit(|state| state.sensors.neighbours = new);
}

/// Starts afresh, or stops, as the config says.
pub async fn renew_detector(shared: &Shared) {
    let cpus = shared.read().sensors.instruments.machine.cpus.clone();
    let settings = shared.read().setup.config.detector.clone();
    let old = shared.edit(|state| state.sensors.detector.take());
    let new = blocking::run(move || {
        drop(old);
        DetectorFeed::open(&settings, &cpus)
    })
    .await;
    shared.edit(|state| state.sensors.detector = new);
}

/// Raises and clears the detector's alerts, and tells the scheduler.
pub fn detect(state: &mut State) {
    let members = state.sensors.detector.is_some().then(|| state.members());
    let (feed, settings) = (state.sensors.detector.as_mut(), &state.setup.config.detector);
    let suspects = feed.zip(members).map(|(feed, members)| feed.suspects(members, settings));
    let suspects = suspects.unwrap_or_default();
    let change = |(id, group): (&GroupId, &mut Registered)| {
        Some(Event::Suspect(*id, group.note_suspect(suspects.get(id).copied(), settings.mitigate)?))
    };
    let events: Vec<Event> = state.registry.groups.iter_mut().filter_map(change).collect();
    events.into_iter().for_each(|event| state.tell(event));
}
