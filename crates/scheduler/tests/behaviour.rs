//! The scheduler's rules, on simulated machines.
#![allow(clippy::unwrap_used)]

use std::time::Duration;

use scheduler::report::Phase;
use scheduler::simulator::{Simulation, World};
use scheduler::{Event, Objective, Order, SearchMode, Settings};
use types::{GroupId, Joules, Watts};

/// Widths and spins, on two CPUs.
const BARRIER: (f64, f64) = (2.0, 1.0);
const TOLERANT: (f64, f64) = (2.0, 0.0);
const NARROW: (f64, f64) = (1.0, 0.0);
const BURSTY: (f64, f64) = (0.25, 0.0);
const MINUTE: Duration = Duration::from_secs(60);

fn settings(adjust: impl FnOnce(&mut Settings)) -> Settings {
    let mut settings = Settings::default();
    adjust(&mut settings);
    settings
}

fn settled(world: World, settings: Settings) -> Simulation {
    let mut simulation = Simulation::new(world, settings, 1);
    simulation.settle(10 * MINUTE);
    simulation
}

fn two_cpus(jobs: &[(f64, f64)]) -> Simulation {
    settled(World::plain(2, jobs), Settings::default())
}

#[test]
fn barrier_jobs_get_slots_of_their_own_and_the_rest_share() {
    let simulation = two_cpus(&[BARRIER, BARRIER, NARROW, NARROW, BURSTY, BURSTY]);
    assert_eq!(simulation.schedule(), [vec![0], vec![1], vec![2, 3, 4, 5]]);
}

#[test]
fn one_users_jobs_that_never_spin_take_no_turns_however_uneven_their_widths() {
    let simulation = two_cpus(&[(8.0, 0.0), TOLERANT, NARROW, BURSTY]);
    assert_eq!(simulation.schedule(), [[0, 1, 2, 3]]);
    // The one trial is of plain Linux.
    assert!(
        simulation.scheduler.status().trial_rounds <= 1,
        "{}",
        simulation.scheduler.status().trial_rounds
    );
}

#[test]
fn auto_keeps_a_job_apart_where_the_bounds_forbid_it() {
    let world = World::plain(2, &[(2.0, 3.0), NARROW]);
    let exhaustive = settings(|settings| settings.search = SearchMode::Exhaustive);
    assert_eq!(settled(world.clone(), exhaustive).schedule(), [[0, 1]]);
    assert_eq!(settled(world, Settings::default()).schedule(), [[0], [1]]);
}

#[test]
fn exhaustive_search_tries_every_candidate_and_weights_its_slots() {
    let world = World::plain(4, &[(4.0, 1.0), (2.0, 1.0), (1.0, 1.0), (3.0, 1.0)]);
    let simulation =
        settled(world, settings(|s| (s.search, s.alpha) = (SearchMode::Exhaustive, 0.5)));
    // Of 0,1,2,3 with usages 1, 0.5, 0.25, 0.75, only these have slots within 0.5 to 1.
    let tried: Vec<_> = simulation
        .scheduler
        .view(None)
        .explain()
        .trials
        .into_iter()
        .map(|trial| trial.schedule.len())
        .collect();
    assert_eq!(tried, [1, 3, 3]);
    for (slot, share) in simulation.schedule().iter().zip(simulation.scheduler.status().shares) {
        let width: f64 = slot.iter().map(|&job| simulation.world.jobs[job].width).sum();
        assert!((share - width / 10.0).abs() < 1e-6);
    }
}

#[test]
fn without_contention_nothing_is_paused() {
    let mut simulation = two_cpus(&[NARROW, NARROW, (0.01, 0.0)]);
    assert!(simulation.run(MINUTE).iter().all(|speed| *speed > 0.99));
    assert_eq!(simulation.scheduler.status().exploring_s, 0.0);
}

#[test]
fn noise_causes_no_flapping_and_reviews_back_off() {
    for (jobs, slots) in [([TOLERANT; 3], 1), ([BARRIER; 3], 3)] {
        let mut world = World::plain(2, &jobs);
        world.jobs.iter_mut().for_each(|job| job.counts = true);
        let mut simulation = settled(world, Settings::default());
        let mut explored = vec![simulation.scheduler.status().exploring_s];
        for _ in 0..3 {
            let end = simulation.now() + 10 * MINUTE;
            while simulation.now() < end {
                simulation.window();
                assert_eq!(simulation.schedule().len(), slots);
            }
            explored.push(simulation.scheduler.status().exploring_s);
        }
        assert!(explored[3] - explored[2] < (explored[1] - explored[0]) / 2.0, "{explored:?}");
    }
}

#[test]
fn a_change_of_phase_is_noticed_within_seconds_either_way() {
    let mut simulation =
        settled(World::plain(2, &[TOLERANT; 2]), settings(|s| s.review = 60 * MINUTE));
    for (phase, spin, slots) in [(1, 1.0, 2), (2, 0.0, 1)] {
        simulation.run(MINUTE);
        simulation.world.jobs.iter_mut().for_each(|job| (job.phase, job.spin) = (phase, spin));
        simulation.run(Duration::from_secs(6));
        assert_eq!(simulation.schedule().len(), slots);
    }
}

#[test]
fn trials_lose_no_more_than_their_share_when_jobs_never_hold_still() {
    // Each leaves a third of the machine idle when it is evaluated.
    let world = World::plain(6, &[(4.0, 0.0); 2]);
    let mut simulation = settled(world, settings(|settings| settings.explore_share = 0.02));
    let (began, mut work) = (simulation.now(), 0.0);
    for phase in 0..600 {
        simulation.world.jobs[1].phase = phase as u8;
        work += simulation.pass(Duration::from_secs(2)).iter().sum::<f64>();
    }
    let lost = 1.0 - work / (simulation.now() - began).as_secs_f64() / 1.5;
    assert!((0.0005..0.015).contains(&lost), "{lost}");
}

#[test]
fn a_job_whose_code_never_repeats_is_judged_by_cpu_time() {
    let mut simulation =
        Simulation::new(World::plain(2, &[BARRIER, TOLERANT]), Settings::default(), 1);
    for phase in 0..50 {
        simulation.world.jobs[1].phase = phase;
        simulation.window();
    }
    let status = simulation.scheduler.status();
    assert_eq!((status.phase, status.groups[1].meter.as_deref()), (Phase::Enforcing, Some("proc")));
    assert_eq!(simulation.schedule(), [[0], [1]]);
}

#[test]
fn groups_joined_by_a_pipe_share_a_slot() {
    let mut world = World::plain(2, &[NARROW, BARRIER, BARRIER, NARROW, NARROW, NARROW]);
    (world.jobs[0].needs, world.jobs[5].needs) = (Some(5), Some(0));
    let mut simulation = settled(world, Settings::default());
    assert!(simulation.schedule().iter().any(|slot| slot.contains(&0) && slot.contains(&5)));
    assert!(simulation.run(MINUTE).iter().all(|speed| *speed > 0.2));
}

#[test]
fn beside_a_hog_turns_that_would_hand_it_the_machine_are_not_taken() {
    let mut simulation =
        settled(World { hogs: 1.0, ..World::plain(2, &[TOLERANT; 2]) }, Settings::default());
    assert!(simulation.run(MINUTE).iter().all(|speed| *speed > 0.39));
    assert!(simulation.scheduler.status().unregistered_cpus.unwrap().0 > 0.3);
}

#[test]
fn a_job_that_outside_load_leaves_one_cpu_is_not_evaluated_again_and_again() {
    let world = World { hogs: 2.0, ..World::plain(2, &[TOLERANT; 2]) };
    let mut simulation = Simulation::new(world, Settings::default(), 1);
    simulation.run(Duration::from_secs(10));
    let status = simulation.scheduler.status();
    assert_eq!((status.phase, simulation.schedule()), (Phase::Enforcing, vec![vec![0, 1]]));
    assert!(status.exploring_s < 2.0, "{}", status.exploring_s);
}

#[test]
fn a_job_that_was_evaluated_before_it_started_its_threads_is_evaluated_again() {
    let schedule = vec![vec!["0".into(), "1".into()], vec!["2".into()]];
    let fixed = settings(|it| (it.schedule, it.measure) = (schedule, true));
    let mut simulation = Simulation::new(World::plain(2, &[BARRIER, NARROW, NARROW]), fixed, 1);
    let alone = |simulation: &Simulation| simulation.scheduler.status().groups[1].solo_cpus;
    simulation.run(Duration::from_secs(3));
    assert!(alone(&simulation).unwrap().0 < 1.1);
    simulation.world.jobs[1].width = 2.0;
    simulation.run(Duration::from_secs(3));
    assert!(alone(&simulation).unwrap().0 > 1.9);
}

#[test]
fn a_window_is_discarded_if_outside_load_changed_or_a_pause_did_not_hold() {
    let mut simulation = two_cpus(&[BARRIER; 2]);
    assert_eq!(simulation.scheduler.view(None).explain().discarded_windows, 0);
    let await_check = |simulation: &mut Simulation| {
        while !simulation.scheduler.plan().measure {
            simulation.window();
        }
    };
    await_check(&mut simulation);
    simulation.world.hogs = 2.0;
    simulation.window();
    simulation.world.hogs = 0.0;
    await_check(&mut simulation);
    let mut sample = simulation.play();
    sample.pauses.values_mut().for_each(|held| *held = false);
    simulation.send(Event::Sample(sample));
    assert_eq!(simulation.scheduler.view(None).explain().discarded_windows, 2);
    assert!(simulation.scheduler.status().groups.iter().all(|group| group.speed.unwrap().0 > 0.49));
}

#[test]
fn a_departure_changes_the_plan_at_once_and_what_is_known_is_kept() {
    let mut simulation = two_cpus(&[BARRIER; 3]);
    let paused = simulation.scheduler.plan().paused.clone();
    simulation.leave((0..3).find(|job| !paused.contains(&GroupId(*job as u64))).unwrap());
    assert_eq!(simulation.scheduler.plan().until, simulation.now());
    simulation.window();
    while simulation.scheduler.phase() != Phase::Enforcing {
        assert_eq!((simulation.scheduler.phase(), simulation.schedule().len()), (Phase::Trying, 2));
        simulation.window();
    }
}

#[test]
fn no_pause_outlasts_its_limit_in_any_phase() {
    for seed in 0..30 {
        let limit = Duration::from_millis(50 + 70 * seed);
        let order = if seed % 3 == 0 { Order::Fifo } else { Order::Fair };
        let groups = 2 + seed as usize;
        let settings = settings(|settings| (settings.max_pause, settings.order) = (limit, order));
        let mut simulation =
            Simulation::empty(World::random(groups, 4, seed), settings, seed, true);
        for job in 0..groups {
            simulation.arrive(job, |spec| {
                spec.max_pause = (job == 1).then_some(Duration::from_millis(100))
            });
            simulation.run(Duration::from_millis(700));
        }
        simulation.leave(0);
        simulation.run(Duration::from_secs(10));
        simulation.send(Event::Enable(false));
        for group in simulation.scheduler.status().groups {
            let limit =
                if group.name == "1" { limit.min(Duration::from_millis(100)) } else { limit };
            assert!(
                !group.paused && group.longest_pause_s <= limit.as_secs_f64(),
                "{seed}: {group:?}"
            );
        }
    }
}

fn weighted(jobs: &[(f64, f64)], weights_and_users: &[(f64, u32)]) -> Vec<f64> {
    let mut simulation = Simulation::empty(World::plain(2, jobs), Settings::default(), 1, true);
    for (job, &values) in weights_and_users.iter().enumerate() {
        simulation.arrive(job, |spec| (spec.weight, spec.user) = values);
    }
    simulation.settle(MINUTE);
    simulation.run(5 * MINUTE)
}

#[test]
fn weights_divide_time_but_starve_no_group_and_rob_no_user() {
    let speeds = weighted(&[TOLERANT; 2], &[(3.0, 0), (1.0, 0)]);
    assert!((speeds[0] / speeds[1] - 3.0).abs() < 0.2, "{speeds:?}");
    // Plain Linux gives each 0.5.
    let starved = weighted(&[TOLERANT; 2], &[(100.0, 0), (1.0, 0)])[1];
    assert!((0.5 / 3.0..0.2).contains(&starved), "{starved}");
    assert!(weighted(&[TOLERANT; 2], &[(100.0, 1), (1.0, 2)])[1] >= 0.45);
}

#[test]
fn fifo_runs_the_oldest_job_almost_as_a_queue_would() {
    for job in [BARRIER, TOLERANT] {
        let mut simulation = settled(
            World::plain(2, &[job; 3]),
            settings(|s| (s.order, s.max_slowdown) = (Order::Fifo, 1000.0)),
        );
        let speeds = simulation.run(MINUTE);
        assert!(speeds[0] > 0.95 && speeds[2] > 0.0, "{speeds:?}");
    }
}

#[test]
fn energy_changes_the_winner_only_when_asked_to_cost_time() {
    // Together, two narrow jobs do more work a second. The machine is made to draw so much when
    // both of its CPUs are busy that apart, they do more a joule.
    let slots = |objective| {
        let mut world = World::plain(2, &[NARROW; 3]);
        world.power = Some((Watts(1.0), Watts(1.0)));
        let mut simulation = Simulation::new(world, settings(|s| s.objective = objective), 1);
        while simulation.now() < MINUTE {
            let mut sample = simulation.play();
            let (seconds, busy) = (sample.length.as_secs_f64(), sample.groups.len().min(2) as f64);
            sample.energy = Some(Joules(10.0 * busy * busy * seconds));
            simulation.send(Event::Sample(sample));
        }
        assert_eq!(simulation.scheduler.view(None).explain().denominator, "energy");
        simulation.schedule().len()
    };
    assert_eq!(
        [Objective::Throughput, Objective::Balanced, Objective::Efficiency].map(slots),
        [1, 1, 3]
    );
}

#[test]
fn a_gpu_job_and_a_job_on_cpus_of_its_own_run_in_every_slot() {
    let world = World::plain(4, &[BARRIER, BARRIER, BARRIER, NARROW]);
    let mut simulation = Simulation::new(world, Settings::default(), 1);
    while simulation.now() < MINUTE {
        let mut sample = simulation.play();
        for (id, reading) in &mut sample.groups {
            reading.allowed = Some(if id.0 == 2 { 2..4 } else { 0..2 }.collect());
            reading.gpu = Some(id.0 == 3);
        }
        simulation.send(Event::Sample(sample));
    }
    let paused: Vec<bool> =
        simulation.scheduler.status().groups.iter().map(|group| group.paused_s > 0.0).collect();
    assert_eq!(paused, [true, true, false, false]);
}

#[test]
fn without_perf_only_groups_that_fill_their_cpus_take_turns() {
    for (jobs, slots) in
        [(vec![BARRIER; 2], 2), (vec![NARROW; 3], 1), (vec![BARRIER, BARRIER, NARROW, NARROW], 3)]
    {
        let mut simulation =
            Simulation::empty(World::plain(2, &jobs), Settings::default(), 1, false);
        (0..jobs.len()).for_each(|job| simulation.arrive(job, |_| {}));
        simulation.settle(MINUTE);
        assert_eq!(simulation.schedule().len(), slots);
        assert!(simulation.scheduler.status().gain.is_none_or(|gain| gain.ratio.is_none()));
    }
}

#[test]
fn a_job_that_can_run_elsewhere_is_not_drawn_into_a_fight_over_pinned_cpus() {
    let mut simulation =
        Simulation::new(World::plain(8, &[BARRIER, BARRIER, NARROW]), Settings::default(), 1);
    while simulation.now() < MINUTE {
        let mut sample = simulation.play();
        for (id, reading) in &mut sample.groups {
            reading.allowed = Some(if id.0 == 2 { 0..8 } else { 0..2 }.collect());
        }
        simulation.send(Event::Sample(sample));
    }
    assert_eq!(simulation.scheduler.status().contending, ["0", "1"]);
}

#[test]
fn a_stream_of_arrivals_costs_a_friendly_batch_little() {
    let mut simulation =
        Simulation::empty(World::plain(16, &[NARROW; 124]), Settings::default(), 1, true);
    (0..24).for_each(|job| simulation.arrive(job, |_| {}));
    let mut useful = 0.0;
    for job in 24..124 {
        simulation.leave(job - 24);
        simulation.arrive(job, |_| {});
        useful += simulation.run(Duration::from_secs(1)).iter().sum::<f64>() / 100.0;
    }
    assert!(useful > 0.98 * 16.0, "{useful}");
}

#[test]
fn a_count_that_rises_once_a_second_gives_way_to_the_profile() {
    let mut simulation = Simulation::new(World::plain(2, &[BARRIER; 2]), Settings::default(), 1);
    while simulation.now() < MINUTE {
        let before = simulation.now().as_secs();
        let mut sample = simulation.play();
        let ticks = (simulation.now().as_secs() - before) as f64;
        sample.groups.values_mut().for_each(|reading| reading.progress = Some(ticks));
        simulation.send(Event::Sample(sample));
    }
    let status = simulation.scheduler.status();
    assert_eq!((status.groups[0].meter.as_deref(), status.schedule.len()), (Some("profile"), 2));
    assert!(status.notes[0].contains("progress file is not used"));
}

#[test]
fn turns_that_have_stopped_paying_end_even_with_no_time_left_to_explore() {
    let mut simulation =
        settled(World::plain(2, &[BARRIER; 4]), settings(|s| s.explore_share = 0.0));
    for phase in 1..40 {
        simulation.world.jobs[0].phase = phase;
        simulation.run(Duration::from_secs(8));
    }
    assert_eq!(simulation.schedule().len(), 4);
    simulation.world.jobs.iter_mut().for_each(|job| (job.width, job.spin) = NARROW);
    simulation.run(Duration::from_secs(15));
    assert_eq!(simulation.schedule().len(), 1);
}

#[test]
fn a_job_that_goes_idle_gives_up_its_slot_and_gets_it_back() {
    let mut simulation = two_cpus(&[BARRIER; 3]);
    for (width, slots) in [(0.001, 2), (2.0, 3)] {
        simulation.world.jobs[2].width = width;
        simulation.run(Duration::from_secs(7));
        assert_eq!(
            (simulation.scheduler.phase(), simulation.schedule().len()),
            (Phase::Enforcing, slots)
        );
    }
}

#[test]
fn groups_that_turn_out_not_to_fit_together_are_evaluated_again_apart() {
    let mut simulation = Simulation::new(World::plain(4, &[BARRIER; 4]), Settings::default(), 1);
    while simulation.scheduler.phase() != Phase::Evaluating {
        assert!(simulation.now() < MINUTE);
        simulation.window();
    }
    simulation.world = World::plain(4, &[(4.0, 1.0); 4]);
    simulation.settle(MINUTE);
    assert_eq!(simulation.schedule().len(), 4);
}

#[test]
fn plain_linux_that_won_in_a_lucky_spell_is_soon_dropped() {
    let mut simulation = two_cpus(&[TOLERANT; 2]);
    assert_eq!(simulation.schedule().len(), 1);
    let end = simulation.now() + Duration::from_secs(4);
    while simulation.now() < end {
        simulation.world.jobs.iter_mut().for_each(|job| job.spin = 3.0 - job.spin);
        simulation.window();
    }
    assert_eq!(simulation.schedule().len(), 2);
}

#[test]
fn neither_weights_nor_many_groups_gain_time_from_another_user() {
    for theirs in
        [vec![(1.0, 1)], vec![(100.0, 1)], vec![(100.0, 1); 5], vec![(100.0, 1), (1.0, 1)]]
    {
        let all = [&[(1.0, 2)], &theirs[..]].concat();
        let speeds = weighted(&vec![BARRIER; all.len()], &all);
        assert!((0.47..0.53).contains(&speeds[0]), "{theirs:?}: {speeds:?}");
    }
    // Among a user's own groups, weights still count.
    let speeds = weighted(&[BARRIER; 3], &[(1.0, 2), (3.0, 1), (1.0, 1)]);
    assert!((speeds[1] / speeds[2] - 3.0).abs() < 0.3, "{speeds:?}");
}

#[test]
fn a_stream_of_new_groups_to_measure_gains_no_time_from_another_user() {
    let mut simulation =
        Simulation::empty(World::plain(2, &[BARRIER; 65]), Settings::default(), 1, true);
    simulation.arrive(0, |spec| spec.user = 2);
    let mut speed = 0.0;
    for batch in (1..65).collect::<Vec<_>>().chunks(8) {
        batch.iter().for_each(|&job| simulation.arrive(job, |spec| spec.user = 1));
        simulation.run(Duration::from_secs(1));
        speed += simulation.run(Duration::from_secs(4))[0] / 8.0;
        batch.iter().for_each(|&job| simulation.leave(job));
    }
    // One ninth would be its part if time went by groups.
    assert!(speed > 0.3, "{speed}");
}

#[test]
fn an_ordinary_user_is_told_nothing_of_energy_or_of_other_users_groups() {
    let mut world = World::plain(2, &[BARRIER; 2]);
    world.power = Some((Watts(10.0), Watts(10.0)));
    let mut simulation = Simulation::empty(world, Settings::default(), 1, true);
    (0..2).for_each(|job| simulation.arrive(job, |spec| spec.user = job as u32));
    simulation.settle(MINUTE);
    let (full, seen) =
        (simulation.scheduler.view(None).explain(), simulation.scheduler.view(Some(1)).explain());
    assert!(full.trials.len() >= 2 && full.trials.iter().all(|trial| trial.watts.is_some()));
    for trial in seen.trials {
        assert_eq!((trial.watts, trial.score), (None, trial.useful_cpus.0 / 2.0));
        assert_eq!((trial.schedule.concat(), trial.speeds.len()), (vec!["1".to_owned()], 1));
    }
}

#[test]
fn a_job_that_fills_the_machine_is_not_tried_in_company() {
    let simulation = two_cpus(&[BARRIER, BARRIER, NARROW, NARROW, BURSTY, BURSTY]);
    for trial in &simulation.scheduler.view(None).explain().trials[1..] {
        assert_eq!(trial.schedule[..2], [["0"], ["1"]]);
    }
}

#[test]
fn late_switches_do_not_carry_a_pause_past_its_limit() {
    let limit = Duration::from_millis(200);
    let mut simulation =
        Simulation::new(World::plain(2, &[BARRIER; 3]), settings(|s| s.max_pause = limit), 1);
    simulation.lateness = Duration::from_millis(30);
    simulation.run(MINUTE);
    for group in simulation.scheduler.status().groups {
        assert!((0.1..=limit.as_secs_f64()).contains(&group.longest_pause_s), "{group:?}");
    }
}

#[test]
fn a_pause_is_cut_short_if_its_group_turns_out_to_be_a_vm_or_to_hold_a_gpu() {
    for is_vm in [true, false] {
        let mut simulation =
            Simulation::new(World::plain(2, &[BARRIER; 2]), Settings::default(), 1);
        let limit = Duration::from_millis(200);
        while simulation.scheduler.plan().paused.is_empty()
            || simulation.scheduler.plan().until < simulation.now() + limit
        {
            assert!(simulation.now() < MINUTE, "no pause was long enough to cut");
            let sample = simulation.play();
            simulation.send(Event::Sample(sample));
        }
        let id = *simulation.scheduler.plan().paused.first().unwrap();
        let mut reading = types::Reading::default();
        (reading.vm, reading.gpu) = (Some(is_vm), Some(!is_vm));
        simulation.send(Event::Identify(id, Box::new(reading)));
        let plan = simulation.scheduler.plan();
        assert!(!plan.paused.contains(&id) || is_vm && plan.until < simulation.now() + limit);
    }
}

#[test]
fn guests_whose_samples_show_only_the_exit_path_take_turns_and_the_meter_is_called_blind() {
    let mut simulation = Simulation::new(World::plain(2, &[BARRIER; 2]), Settings::default(), 1);
    while simulation.now() < MINUTE {
        let mut sample = simulation.play();
        for reading in sample.groups.values_mut() {
            reading.vm = Some(true);
            if let Some(profile) = &mut reading.profile {
                let samples = std::mem::take(profile).samples();
                profile.add(types::Place::KERNEL, samples as u32);
            }
        }
        simulation.send(Event::Sample(sample));
    }
    let status = simulation.scheduler.status();
    assert_eq!((status.schedule.len(), status.gain), (2, None));
    assert!(status.notes.iter().any(|note| note.contains("the meter is blind")));
    for group in status.groups {
        assert!(group.meter.unwrap() == "proc" && group.longest_pause_s <= 0.2);
    }
}
