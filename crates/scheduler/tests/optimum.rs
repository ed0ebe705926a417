//! The search against known optima, with 5% noise and interference that the model cannot express.

use std::time::Duration;

use scheduler::Settings;
use scheduler::simulator::{SimulatedJob, Simulation, World, benchmark};

fn part_of_optimum(groups: usize, cpus: u32, seed: u64) -> f64 {
    let outcome = benchmark(groups, cpus, seed);
    outcome.found.0 / outcome.optimum.0
}

/// Noise now and then hides the best partition, so this bounds the tail as well as the rule.
#[test]
fn up_to_ten_groups_come_within_5_percent_of_brute_force_and_99_in_100_within_3() {
    let runs =
        (2..=10).flat_map(|groups| (0..30).map(move |seed| part_of_optimum(groups, 8, seed)));
    let mut parts: Vec<f64> = runs.collect();
    parts.sort_by(f64::total_cmp);
    let misses = parts.iter().filter(|part| **part < 0.97).count();
    println!("{misses} of {} miss 3%; the worst reaches {:.3}", parts.len(), parts[0]);
    assert!(misses * 100 <= parts.len() && parts[0] > 0.95, "{:?}", &parts[..10]);
}

/// The default meter sees spinning, and not caches, so these worlds have only the first.
#[test]
fn with_profiles_and_no_counts_up_to_ten_groups_come_as_close() {
    let mut parts = Vec::new();
    for (groups, seed) in (2..=10).flat_map(|groups| (0..12).map(move |seed| (groups, seed))) {
        let mut world = World::random(groups, 8, seed);
        for job in &mut world.jobs {
            let spin = if job.width > 1.0 { job.spin } else { 0.0 };
            *job = SimulatedJob { width: job.width, spin, ..SimulatedJob::default() };
        }
        let best = world.brute_force();
        let mut simulation = Simulation::new(world, Settings::default(), seed);
        simulation.settle(Duration::from_secs(600));
        parts.push(simulation.worth().0 / best.0);
    }
    parts.sort_by(f64::total_cmp);
    println!("the worst with profiles: {:.3?}", &parts[..10]);
    assert!(parts[0] > 0.9 && parts[parts.len() / 20] > 0.96, "{:?}", &parts[..10]);
}

#[test]
fn many_groups_come_within_5_percent_of_a_planted_optimum() {
    for groups in [64, 256] {
        let outcome = benchmark(groups, groups as u32, 1);
        println!("{outcome:?}");
        assert!(outcome.found.0 >= 0.95 * outcome.optimum.0, "{outcome:?}");
        assert!(outcome.trial_rounds as usize <= 3 * groups, "{outcome:?}");
    }
}

#[test]
fn a_seed_fixes_the_run() {
    assert_eq!(benchmark(16, 16, 7), benchmark(16, 16, 7));
    assert_ne!(benchmark(16, 16, 7), benchmark(16, 16, 8));
}
