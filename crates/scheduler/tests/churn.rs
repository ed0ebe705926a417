//! Two barrier jobs on a machine where other groups come and go many times a second.

use std::time::Duration;

use scheduler::report::Phase;
use scheduler::simulator::{Simulation, World};
use scheduler::{Event, Secure, Settings};

const VISITORS: usize = 1200;

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A visitor of this width comes `every` so often, and `stays` for so long.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Stream {
    every: u64,
    stays: u64,
    width: f64,
}

const SHORT: Stream = Stream { every: 50, stays: 5, width: 1.0 };
const IDLE: Stream = Stream { every: 50, stays: 700, width: 0.001 };
const SLOW_LOOP: Stream = Stream { every: 255, stays: 5, width: 1.0 };
/// These outlast their grace period, and become contenders.
const BUSY: Stream = Stream { every: 900, stays: 800, width: 1.0 };

fn machine(stream: Stream, settings: Settings, seed: u64) -> Simulation {
    let jobs = [vec![(2.0, 1.0); 2], vec![(stream.width, 0.0); VISITORS]].concat();
    Simulation::empty(World::plain(2, &jobs), settings, seed, true)
}

/// Lets the `visitors` come and go, as a third user's. Returns the two jobs' speeds meanwhile.
fn churn(
    simulation: &mut Simulation,
    stream: Stream,
    visitors: std::ops::Range<usize>,
) -> [f64; 2] {
    let began = simulation.now();
    let events = visitors.zip(0..).flat_map(|(job, number)| {
        let comes = began + ms(number * stream.every);
        [(comes, job, true), (comes + ms(stream.stays), job, false)]
    });
    let (mut events, mut work) = (Vec::from_iter(events), [0.0; 2]);
    events.sort();
    for (at, job, comes) in events {
        let done = simulation.pass(at.saturating_sub(simulation.now()));
        work = [work[0] + done[0], work[1] + done[1]];
        match comes {
            true => simulation.arrive(job, |spec| spec.user = 9),
            false => simulation.leave(job),
        }
    }
    work.map(|work| work / (simulation.now() - began).as_secs_f64())
}

fn longest_pause(simulation: &Simulation) -> f64 {
    simulation.scheduler.status().groups.iter().map(|g| g.longest_pause_s).fold(0.0, f64::max)
}

#[test]
fn two_barrier_jobs_learn_to_take_equal_turns_within_their_limits() {
    for (seed, stream) in (0..).zip([SHORT, IDLE, SLOW_LOOP, BUSY]) {
        for (second_user, limit) in [(0, 2000), (1, 2000), (1, 200)] {
            let settings = Settings { max_pause: ms(limit), ..Settings::default() };
            let mut simulation = machine(stream, settings, seed);
            simulation.lateness = ms(1);
            simulation.arrive(0, |_| {});
            simulation.arrive(1, |spec| spec.user = second_user);
            // The stream runs from the start, so they must also learn under it.
            let count = (45_000 / stream.every) as usize;
            churn(&mut simulation, stream, 2..2 + count / 8);
            let speeds = churn(&mut simulation, stream, 2 + count / 8..2 + count);
            let case = format!("{stream:?}, user {second_user}, limit {limit}: {speeds:?}");
            let equal = (speeds[0] + speeds[1]) / 2.0;
            // Side by side they would have a speed of 0.17, or with the busy visitors 0.12. Those run
            // beside every slot for most of their stay, and can keep meeting the same job's turn.
            let (part, least) = if stream == BUSY { (0.75, 0.2) } else { (0.9, 0.42) };
            assert!(speeds.iter().all(|speed| *speed >= part * equal) && equal > least, "{case}");
            assert!(longest_pause(&simulation) <= ms(limit).as_secs_f64(), "{case}");
        }
    }
}

#[test]
fn a_turn_that_is_cut_is_repaid_so_weights_hold() {
    let mut simulation = machine(IDLE, Settings::default(), 1);
    simulation.arrive(0, |spec| spec.weight = 3.0);
    simulation.arrive(1, |_| {});
    simulation.settle(ms(30_000));
    let [heavy, light] = churn(&mut simulation, IDLE, 2..600);
    assert!((2.7..3.3).contains(&(heavy / light)), "{heavy} against {light}");
}

#[test]
fn a_passing_group_changes_neither_the_window_nor_the_decision() {
    let mut simulation = machine(SHORT, Settings::default(), 1);
    (0..2).for_each(|job| simulation.arrive(job, |_| {}));
    simulation.settle(ms(30_000));
    let (plan, before) = (simulation.scheduler.plan().clone(), simulation.scheduler.status());
    simulation.arrive(2, |_| {});
    simulation.leave(2);
    assert_eq!(*simulation.scheduler.plan(), plan);
    churn(&mut simulation, SHORT, 3..100);
    let after = simulation.scheduler.status();
    assert_eq!((after.phase, after.schedule), (Phase::Enforcing, before.schedule));
    assert_eq!(after.trial_rounds, before.trial_rounds);
}

#[test]
fn visitors_cannot_starve_a_tenant_or_run_in_its_turn() {
    for stream in [SHORT, SLOW_LOOP] {
        let mut simulation = machine(stream, Settings::default(), 1);
        (0..2).for_each(|job| simulation.arrive(job, |spec| spec.secure = Secure::Time));
        let speeds = churn(&mut simulation, stream, 2..200);
        assert!(speeds.iter().all(|speed| *speed > 0.9 * speeds[0].max(speeds[1])), "{speeds:?}");
        simulation.arrive(200, |_| {});
        let isolated = &simulation.scheduler.plan().isolated;
        assert_eq!(isolated.len(), 2, "{isolated:?}");
    }
}

#[test]
fn a_window_whose_plan_was_not_applied_teaches_nothing() {
    let mut simulation = machine(SHORT, Settings::default(), 1);
    (0..2).for_each(|job| simulation.arrive(job, |_| {}));
    while simulation.now() < ms(10_000) {
        if !simulation.scheduler.plan().paused.is_empty() {
            simulation.send(Event::Unapplied);
        }
        simulation.window();
    }
    let status = simulation.scheduler.status();
    assert!(status.groups.iter().all(|group| group.solo_cpus.is_none() && group.paused_s == 0.0));
    assert_eq!((status.phase, status.exploring_s), (Phase::Evaluating, 0.0));
    simulation.settle(ms(30_000));
    assert_eq!(simulation.schedule(), [[0], [1]]);
}
