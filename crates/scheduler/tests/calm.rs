//! The choice among plain Linux, calm waits and turns.

use std::time::Duration;

use scheduler::simulator::{SimulatedJob, Simulation, World};
use scheduler::{Event, Listing, Settings};

const SEEDS: std::ops::Range<u64> = 0..8;
const A_BATCH: Duration = Duration::from_secs(10);

fn team(waits_alone: f64, calm_cost: Option<f64>) -> SimulatedJob {
    SimulatedJob { width: 8.0, spin: 1.0, waits_alone, calm_cost, ..SimulatedJob::default() }
}

fn world(jobs: &[SimulatedJob]) -> World {
    World { jobs: jobs.into(), ..World::plain(8, &[]) }
}

/// The work of all the jobs, over what a loop does in the same time.
fn over_a_loop(simulation: &mut Simulation, time: Duration) -> f64 {
    simulation.run(time).iter().sum()
}

fn paused_seconds(simulation: &Simulation) -> f64 {
    simulation.scheduler.status().groups.iter().map(|group| group.paused_s).sum()
}

#[test]
fn jobs_that_wait_much_when_alone_are_calmed_and_beat_a_loop() {
    for seed in SEEDS {
        let jobs = [team(0.4, Some(0.1)), team(0.3, Some(0.1))];
        let mut simulation = Simulation::new(world(&jobs), Settings::default(), seed);
        let gain = over_a_loop(&mut simulation, A_BATCH);
        assert!(gain > 1.33, "seed {seed}: {gain}");
        let groups = simulation.scheduler.status().groups;
        let own = Vec::from_iter(groups.iter().map(|group| group.calm_cpus.clone().unwrap()));
        assert_eq!((own[0].len(), own[1].len(), own[0].shared(&own[1])), (4, 4, 0));
    }
}

#[test]
fn jobs_whose_waits_are_short_and_many_take_turns_and_are_remembered() {
    for seed in SEEDS {
        let jobs = [team(0.1, Some(0.6)), team(0.1, Some(0.6))];
        let start = |programs| {
            let mut simulation = Simulation::empty(world(&jobs), Settings::default(), seed, true);
            simulation.send(Event::Recall(programs));
            for job in 0..2 {
                simulation.name_program(job, 7);
                simulation.arrive(job, |_| {});
            }
            simulation
        };
        let mut first = start(Vec::new());
        let gain = over_a_loop(&mut first, A_BATCH);
        assert!(gain > 0.95 && first.schedule().len() == 2, "seed {seed}: {gain}");
        assert!(first.scheduler.plan().leases.values().all(|lease| !lease.calm));
        (0..2).for_each(|job| first.leave(job));
        let mut second = start(first.scheduler.programs());
        second.run(Duration::from_millis(150));
        assert_eq!(second.schedule().len(), 2, "seed {seed}");
    }
}

#[test]
fn a_job_that_cannot_be_calmed_gets_a_slot_of_its_own_beside_two_that_share_theirs() {
    for seed in SEEDS {
        let jobs = [team(0.4, Some(0.05)), team(0.4, Some(0.05)), team(0.1, None)];
        let mut simulation = Simulation::new(world(&jobs), Settings::default(), seed);
        simulation.run(3 * A_BATCH);
        assert_eq!(simulation.schedule(), [vec![0, 1], vec![2]], "seed {seed}");
    }
}

#[test]
fn without_perf_the_time_in_the_kernel_decides() {
    for (cost, slots) in [(0.1, 1), (0.6, 2)] {
        let jobs = [team(0.2, Some(cost)), team(0.2, Some(cost))];
        let mut simulation = Simulation::empty(world(&jobs), Settings::default(), 1, false);
        (0..2).for_each(|job| simulation.arrive(job, |_| {}));
        simulation.run(A_BATCH);
        assert_eq!(simulation.schedule().len(), slots, "at a cost of {cost}");
    }
}

#[test]
fn a_crowd_that_ends_takes_its_leases_with_it() {
    let jobs = [team(0.3, Some(0.1)), team(0.3, Some(0.1))];
    let mut simulation = Simulation::new(world(&jobs), Settings::default(), 1);
    simulation.run(A_BATCH);
    assert_eq!(simulation.scheduler.plan().leases.len(), 2);
    simulation.leave(0);
    assert!(simulation.scheduler.plan().leases.is_empty());
}

#[test]
fn builds_are_never_paused_not_even_to_be_measured() {
    for profiles in [true, false] {
        let build = SimulatedJob { width: 8.0, is_build: true, ..SimulatedJob::default() };
        let jobs = [build.clone(), build.clone(), build];
        let mut simulation = Simulation::empty(world(&jobs), Settings::default(), 1, profiles);
        (0..3).for_each(|job| simulation.arrive(job, |_| {}));
        simulation.run(6 * A_BATCH);
        assert_eq!((paused_seconds(&simulation), simulation.schedule().len()), (0.0, 1));
    }
}

#[test]
fn a_job_in_a_queue_keeps_a_part_of_what_plain_linux_would_give_it() {
    for count in [2, 5, 12] {
        let (jobs, settings) = (vec![team(0.1, None); count], Settings::default());
        let least = 1.0 / count as f64 / settings.max_slowdown;
        let mut simulation = Simulation::empty(world(&jobs), settings, 1, true);
        for job in 0..count {
            simulation
                .arrive(job, |spec| spec.listing = Some(Listing { list: 1, place: job as u32 }));
        }
        simulation.run(A_BATCH);
        let speeds = simulation.run(2 * A_BATCH);
        assert!(speeds[0] > 0.6 && speeds.iter().all(|speed| *speed > 0.9 * least), "{speeds:?}");
    }
}
