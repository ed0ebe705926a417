//! Follows hotplug and changes of quota, and opens the readers anew for them.

use engine::{Event, Shuffle};

use super::state::{Daemon, Shared};
use crate::daemon::aside;
use crate::daemon::readers::detection::Watch;
use crate::daemon::readers::instruments::Instruments;
use crate::daemon::readers::neighbours::Neighbours;

/// With `closely` it looks now, and at the topology too.
pub async fn follow(shared: &Shared, closely: bool) {
    let stale = shared.edit(|daemon| daemon.readers.instruments.are_stale(closely));
    if stale {
        let config = shared.read().setup.config.clone();
        if let Ok(instruments) = aside::run(move || Instruments::open(&config)).await {
            shared.edit(|daemon| use_instruments(daemon, instruments));
        }
    }
    let topology = (closely || stale).then(|| shared.read().host.topology());
    if let Some(topology) = topology.filter(|now| *now != shared.read().readers.topology) {
        shared.edit(|daemon| {
            daemon.readers.topology.clone_from(&topology);
            daemon.tell(Event::Topology(topology));
        });
        renew_neighbours(shared).await;
        renew_detector(shared).await;
    }
}

/// Everything is measured anew with them.
pub fn use_instruments(daemon: &mut Daemon, instruments: Instruments) {
    daemon.tell(Event::Machine(instruments.machine.clone()));
    daemon.readers.instruments.replace(instruments);
}

/// Starts afresh, or stops, as the config says.
pub async fn renew_neighbours(shared: &Shared) {
    let cpus = shared.read().readers.instruments.machine.cpus.clone();
    let topology = shared.read().readers.topology.clone();
    let wanted = shared.read().setup.config.protect.shuffle != Shuffle::Off;
    let old = shared.edit(|daemon| daemon.readers.neighbours.take());
    let new = aside::run(move || {
        drop(old);
        wanted.then(|| Neighbours::open(&cpus, topology))
    })
    .await;
    shared.edit(|daemon| daemon.readers.neighbours = new);
}

/// Starts afresh, or stops, as the config says.
pub async fn renew_detector(shared: &Shared) {
    let cpus = shared.read().readers.instruments.machine.cpus.clone();
    let settings = shared.read().setup.config.detector.clone();
    let old = shared.edit(|daemon| daemon.readers.detector.take());
    let new = aside::run(move || {
        drop(old);
        Watch::open(&settings, &cpus)
    })
    .await;
    shared.edit(|daemon| daemon.readers.detector = new);
}
