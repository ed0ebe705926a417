//! A seeded model of a machine that drives the real scheduler. It tests the scheduler's logic, and
//! nothing that it says is a measurement.

mod driver;
mod world;

use std::time::Duration;

use serde::Serialize;
use types::Cpus;

use crate::Settings;

pub use driver::Simulation;
pub use world::{SimulatedJob, World};

/// Up to here the optimum is found by listing every partition.
const BRUTE_FORCE_LIMIT: usize = 10;
const LONGEST: Duration = Duration::from_secs(4 * 3600);

/// How well the scheduler did on one world. The figures are true useful CPUs, free of noise.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Outcome {
    /// Always true, so that the JSON cannot be taken for a measurement.
    pub simulated: bool,
    /// The best partition's.
    pub optimum: Cpus,
    /// `brute force` or `planted`.
    pub optimum_by: &'static str,
    /// Plain Linux's.
    pub linux: Cpus,
    /// That of the schedule which the scheduler first settled on.
    pub found: Cpus,
    /// The trial rounds that it took.
    pub trial_rounds: u64,
}

/// Makes a random world, runs the scheduler on it with default settings until it settles, and
/// compares its choice with the optimum.
pub fn benchmark(groups: usize, cpus: u32, seed: u64) -> Outcome {
    let (world, optimum, optimum_by) = if groups <= BRUTE_FORCE_LIMIT {
        let world = World::random(groups, cpus, seed);
        let best = world.brute_force();
        (world, best, "brute force")
    } else {
        let (world, planted) = World::planted(groups, cpus, seed);
        let best = world.worth(&planted);
        (world, best, "planted")
    };
    let linux = world.worth(&[(0..groups).collect()]);
    let mut simulation = Simulation::new(world, Settings::default(), seed);
    simulation.settle(LONGEST);
    let trial_rounds = simulation.scheduler.status().trial_rounds;
    Outcome { simulated: true, optimum, optimum_by, linux, found: simulation.worth(), trial_rounds }
}
