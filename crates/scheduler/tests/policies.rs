//! The policies beside the search, on simulated machines.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use scheduler::simulator::{Simulation, World};
use scheduler::{Class, Event, Protection, Settings};
use types::{Core, GroupId, Topology};

const MINUTE: Duration = Duration::from_secs(60);

fn protect(simulation: &mut Simulation, adjust: impl FnOnce(&mut Protection)) {
    let mut settings = Protection::default();
    adjust(&mut settings);
    simulation.send(Event::Protection(settings.into()));
}

#[test]
fn batch_groups_take_turns_around_a_latency_group_that_is_never_paused() {
    let world = World::plain(4, &[(4.0, 1.0), (4.0, 1.0), (0.3, 0.0)]);
    let mut simulation = Simulation::empty(world, Settings::default(), 1, true);
    (0..2).for_each(|job| simulation.arrive(job, |_| {}));
    simulation.arrive(2, |spec| spec.class = Class::Latency);
    simulation.settle(10 * MINUTE);
    assert_eq!(simulation.schedule(), [[0, 2], [1, 2]]);
    assert_eq!(simulation.scheduler.status().groups[2].paused_s, 0.0);
}

#[test]
fn antagonists_get_different_caches_and_the_rest_float() {
    let mut world = World::plain(8, &[(2.0, 0.0); 3]);
    world.jobs.iter_mut().for_each(|job| (job.counts, job.harm) = (true, vec![0.0; 3]));
    world.jobs[0].harm[2] = 4.0;
    let mut simulation = Simulation::new(world, Settings::default(), 1);
    let cores = (0..8).map(|cpu| Core::new([cpu].into_iter().collect(), cpu / 4)).collect();
    let topology = Topology { cores, ways: None };
    simulation.send(Event::Topology(topology));
    let cpus = |simulation: &Simulation| {
        [0, 1, 2].map(|job| {
            Some(simulation.scheduler.plan().shares.get(&GroupId(job))?.cpus.as_ref()?.to_string())
        })
    };
    for (placement, expected) in
        [(false, [None, None, None]), (true, [Some("0-3"), None, Some("4-7")])]
    {
        protect(&mut simulation, |settings| settings.placement = placement);
        simulation.run(MINUTE / 10);
        simulation.send(Event::Survey);
        simulation.run(MINUTE);
        assert_eq!(cpus(&simulation), expected.map(|cpus| cpus.map(String::from)));
    }
}
