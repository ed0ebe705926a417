//! Whole batches of jobs that end: what they lose to learning, when each finishes, and whether the gain
//! that is reported is the true one.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use scheduler::report::Gains;
use scheduler::simulator::{Simulation, World};
use scheduler::{Event, Listing, Order, ProgramRecord, Settings};

/// Widths and spins, on two CPUs.
type Kind = (f64, f64);
const BARRIER: Kind = (2.0, 0.5);
const TOLERANT: Kind = (2.0, 0.0);
const NARROW: Kind = (1.0, 0.0);
const BURSTY: Kind = (0.25, 0.0);
const MIXES: [&[Kind]; 8] = [
    &[BARRIER; 2],
    &[BARRIER; 4],
    &[TOLERANT; 3],
    &[NARROW; 5],
    &[(1.5, 0.0); 2],
    &[BARRIER, TOLERANT],
    &[BARRIER, NARROW, NARROW],
    &[BARRIER, BARRIER, NARROW, NARROW, BURSTY, BURSTY],
];
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone)]
struct Batch {
    world: World,
    /// By job: when it comes, and the seconds that it needs alone. Those that come together are one list.
    times: Vec<(f64, f64)>,
    settings: Settings,
    programs: Vec<ProgramRecord>,
    profiles: bool,
}

struct Outcome {
    finishes: Vec<f64>,
    gains: Gains,
    simulation: Simulation,
}

impl Outcome {
    fn last(&self) -> f64 {
        self.finishes.iter().copied().fold(0.0, f64::max)
    }

    fn mean(&self) -> f64 {
        self.finishes.iter().sum::<f64>() / self.finishes.len() as f64
    }
}

impl Batch {
    fn of(kinds: &[Kind], seconds: f64) -> Self {
        let (world, times) = (World::plain(2, kinds), vec![(0.0, seconds); kinds.len()]);
        Self { world, times, settings: Settings::default(), programs: Vec::new(), profiles: true }
    }

    fn with(&self, adjust: impl FnOnce(&mut Settings)) -> Self {
        let mut batch = self.clone();
        adjust(&mut batch.settings);
        batch
    }

    fn under_linux(&self) -> f64 {
        self.with(|settings| settings.dry_run = true).run(0).last()
    }

    fn serial(&self) -> f64 {
        self.times.iter().fold(0.0, |time: f64, (comes, needs)| time.max(*comes) + needs)
    }

    fn run(&self, seed: u64) -> Outcome {
        let mut simulation =
            Simulation::empty(self.world.clone(), self.settings.clone(), seed, self.profiles);
        simulation.send(Event::Recall(self.programs.clone()));
        let mut left: Vec<f64> = self.times.iter().map(|(_, needs)| *needs).collect();
        let (mut finishes, mut arrived) = (vec![0.0; left.len()], 0);
        while finishes.contains(&0.0) {
            while let Some((comes, _)) =
                self.times.get(arrived).filter(|(at, _)| *at <= simulation.now().as_secs_f64())
            {
                let listing = Listing { list: (comes * 1e3) as u64, place: arrived as u32 };
                simulation.name_program(arrived, (self.world.jobs[arrived].spin * 100.0) as u64);
                simulation.arrive(arrived, |spec| spec.listing = Some(listing));
                arrived += 1;
            }
            for (job, done) in simulation.pass(TICK).into_iter().enumerate() {
                left[job] -= done;
                if left[job] <= 0.0 && finishes[job] == 0.0 {
                    finishes[job] = simulation.now().as_secs_f64();
                    simulation.leave(job);
                }
            }
        }
        Outcome { finishes, gains: simulation.scheduler.view(None).gains(Some(0)), simulation }
    }
}

#[test]
fn no_batch_loses_much_to_plain_linux_or_to_a_loop_with_any_meter() {
    for (mix, seconds) in MIXES.into_iter().flat_map(|mix| [(mix, 2.0), (mix, 6.0), (mix, 30.0)]) {
        for (profiles, counts) in [(true, false), (false, false), (true, true)] {
            let mut batch = Batch { profiles, ..Batch::of(mix, seconds) };
            batch.world.jobs.iter_mut().for_each(|job| job.counts = counts);
            let (linux, serial) = (batch.under_linux(), batch.serial());
            for seed in 0..3 {
                let ours = batch.run(seed).last();
                let case = format!(
                    "{mix:?} of {seconds} s, {profiles} {counts}: {ours} against {linux} and {serial}"
                );
                assert!(ours <= 1.03 * linux + 0.3, "{case}");
                // Jobs that spin from their first moment also lose most of their grace period.
                assert!(ours <= 1.03 * serial + 0.6, "{case}");
            }
        }
    }
}

#[test]
fn listed_jobs_finish_in_order_and_almost_as_soon_as_in_a_queue() {
    let batch = Batch::of(&[BARRIER; 4], 6.0);
    let ours = batch.with(|settings| settings.max_slowdown = 1000.0).run(1);
    assert!(ours.finishes.is_sorted() && ours.mean() < 1.1 * 15.0, "{:?}", ours.finishes);
    // By default the others keep a third of their shares, which a queue of 15 and turns of 24 divide so.
    let ours = batch.run(1);
    assert!(ours.finishes.is_sorted() && ours.mean() < 15.0 + 9.0 / 3.0, "{:?}", ours.finishes);
    let fair = batch.with(|settings| settings.listed_first = false).run(1);
    assert!(fair.finishes[0] > 0.9 * fair.last(), "{:?}", fair.finishes);
}

#[test]
fn fifo_runs_just_the_oldest_jobs_that_fit_even_if_they_share_well() {
    let ours = Batch::of(&[NARROW; 12], 4.0)
        .with(|it| (it.order, it.max_slowdown) = (Order::Fifo, 1000.0))
        .run(1);
    for (job, finish) in ours.finishes.iter().enumerate() {
        let queued = 4.0 * (job / 2 + 1) as f64;
        assert!((finish - queued).abs() < 0.7, "{:?}", ours.finishes);
    }
}

#[test]
fn short_jobs_that_come_after_a_long_one_come_back_quickly() {
    let times = vec![(0.0, 30.0), (5.0, 1.0), (10.0, 2.0)];
    let ours = Batch { times, ..Batch::of(&[BARRIER; 3], 0.0) }.run(1);
    assert!(ours.finishes[1] < 5.0 + 1.8 && ours.finishes[2] < 10.0 + 3.1, "{:?}", ours.finishes);
    assert!(ours.last() < 1.05 * 33.0, "{:?}", ours.finishes);
}

#[test]
fn the_reported_interval_holds_the_true_gain_and_claims_none_where_there_is_none() {
    let (mut held, mut runs) = (0, 0);
    for (mix, seed) in MIXES.into_iter().flat_map(|mix| (0..5).map(move |seed| (mix, seed))) {
        let mut batch = Batch::of(mix, 8.0);
        batch.times[0].1 = 4.0 + 2.0 * seed as f64;
        let ours = batch.run(seed);
        for (gain, theirs) in [
            (&ours.gains.over_linux, batch.under_linux()),
            (&ours.gains.over_serial, batch.serial()),
        ] {
            let truth = theirs / ours.last();
            let Some(gain) = gain else { continue };
            let (low, high) =
                gain.low.zip(gain.high).unwrap_or_else(|| panic!("{mix:?}: {:?}", ours.gains));
            assert!(low <= 1.0 || truth > 1.0, "{mix:?}: {gain:?} against {truth}");
            (held, runs) = (held + usize::from((low..=high).contains(&truth)), runs + 1);
        }
    }
    assert!(runs > 30 && 10 * held >= 9 * runs, "{held} of {runs}");
}

#[test]
fn the_gain_over_linux_is_given_only_once_that_has_been_measured_enough() {
    let batch = Batch::of(&[BARRIER; 2], 6.0);
    assert_eq!(batch.run(1).gains.over_linux, None);
    let truth = batch.under_linux() / batch.serial();
    let mut simulation = Simulation::new(batch.world, Settings::default(), 1);
    let gain = (0..40).find_map(|_| {
        simulation.run(Duration::from_secs(10));
        simulation.send(Event::Survey);
        simulation.scheduler.status().gain
    });
    let gain = gain.unwrap();
    assert!((gain.low.unwrap()..gain.high.unwrap()).contains(&truth), "{gain:?} against {truth}");
}

#[test]
fn the_gain_is_not_known_beside_other_work_even_if_the_crowd_leaves_that_little() {
    let mut batch = Batch::of(&[TOLERANT; 2], 10.0);
    assert!(batch.run(1).gains.over_serial.is_some());
    batch.world.hogs = 1.0;
    assert_eq!(batch.run(1).gains.over_serial, None);
}

#[test]
fn without_a_meter_the_gain_is_not_known() {
    let ours = Batch { profiles: false, ..Batch::of(&[BARRIER; 2], 6.0) }.run(1);
    assert_eq!(ours.gains.over_linux, None);
}

#[test]
fn a_repeated_batch_starts_right_and_a_wrong_memory_is_corrected() {
    for (kind, other) in [(BARRIER, TOLERANT), (TOLERANT, BARRIER)] {
        let mut batch = Batch::of(&[kind; 2], 1.2);
        batch.programs = Batch::of(&[kind; 2], 6.0).run(1).simulation.scheduler.programs();
        assert_eq!(batch.programs.len(), 1);
        assert_eq!(batch.run(1).simulation.scheduler.status().exploring_s, 0.0);

        let mut changed = Batch { programs: batch.programs, ..Batch::of(&[other; 2], 40.0) };
        changed.programs[0].program = (other.1 * 100.0) as u64;
        let ours = changed.run(1);
        assert!(ours.last() < 1.06 * changed.serial(), "{}", ours.last());
        assert_eq!(ours.simulation.scheduler.programs()[0].spin > 0.5, other == BARRIER);
    }
}

#[test]
fn a_wrong_memory_of_jobs_too_short_to_check_lasts_for_one_batch() {
    let mut batch = Batch::of(&[BARRIER; 2], 0.6);
    batch.programs = Batch::of(&[TOLERANT; 2], 6.0).run(1).simulation.scheduler.programs();
    batch.programs[0].program = (BARRIER.1 * 100.0) as u64;
    assert_eq!(batch.run(1).simulation.scheduler.programs(), []);
}

#[test]
fn a_remembered_program_that_starts_with_one_thread_takes_turns_as_soon_as_it_has_more() {
    let programs = Batch::of(&[BARRIER; 2], 6.0).run(1).simulation.scheduler.programs();
    let mut simulation = Simulation::new(World::plain(2, &[(1.2, 0.0); 2]), Settings::default(), 1);
    (0..2).for_each(|job| simulation.name_program(job, programs[0].program));
    simulation.send(Event::Recall(programs));
    simulation.run(Duration::from_millis(1200));
    assert_eq!(simulation.schedule().len(), 1);
    simulation.world = World::plain(2, &[BARRIER; 2]);
    simulation.run(Duration::from_millis(700));
    assert_eq!(simulation.schedule().len(), 2);
}

#[test]
fn many_barrier_jobs_settle_within_20_seconds() {
    let mut simulation = Simulation::new(World::plain(2, &[BARRIER; 160]), Settings::default(), 1);
    simulation.settle(Duration::from_secs(20));
    assert!(simulation.now() < Duration::from_secs(20) && simulation.schedule().len() == 160);
}

#[test]
fn order_takes_nothing_from_another_user() {
    let minute = Duration::from_secs(60);
    let mut simulation =
        Simulation::empty(World::plain(2, &[BARRIER; 41]), Settings::default(), 1, true);
    simulation.arrive(0, |spec| spec.user = 1);
    (1..41).for_each(|job| {
        simulation.arrive(job, |spec| spec.listing = Some(Listing { list: 0, place: job as u32 }))
    });
    simulation.run(minute);
    let speeds = simulation.run(minute);
    assert!(speeds[0] > 0.46 && speeds[1] > 10.0 * speeds[2], "{speeds:?}");

    let settings = Batch::of(&[], 0.0).with(|settings| settings.order = Order::Fifo).settings;
    let mut simulation = Simulation::empty(World::plain(2, &[NARROW; 3]), settings, 1, true);
    (0..3).for_each(|job| simulation.arrive(job, |spec| spec.user = job as u32));
    assert!(simulation.run(minute).iter().all(|speed| *speed > 0.6));
}

#[test]
fn nothing_is_remembered_unless_that_was_asked_for() {
    let mut simulation = Simulation::new(World::plain(2, &[BARRIER; 2]), Settings::default(), 1);
    simulation.name_program(0, 1);
    simulation.run(Duration::from_secs(5));
    simulation.leave(0);
    assert_eq!(simulation.scheduler.programs(), []);
}

#[test]
fn the_gain_is_not_known_once_groups_have_been_forgotten() {
    let kinds = [vec![BARRIER; 2], vec![NARROW; 300]].concat();
    let mut simulation = Simulation::empty(World::plain(2, &kinds), Settings::default(), 1, true);
    (0..2).for_each(|job| simulation.arrive(job, |_| {}));
    simulation.run(Duration::from_secs(10));
    assert!(simulation.scheduler.status().gain_over_serial.unwrap().ratio.is_some());
    for job in 2..302 {
        simulation.arrive(job, |_| {});
        simulation.pass(TICK);
        simulation.leave(job);
    }
    assert_eq!(simulation.scheduler.status().gain_over_serial, None);
}
