//! Predicts slots that have never run, and keeps track of how wrong those predictions are.

use std::collections::BTreeMap;

use partitioner::Model;
use types::{Core, CpuSet, Machine, Topology};

use super::Average;
use crate::input::tuning::{MEMORY, MODEL_ERROR, NOISE, SURE};

#[derive(Debug)]
pub(crate) struct Forecast {
    pub model: Model,
    /// What a slot that has never run is taken to draw.
    pub power: Average,
    /// The mean square of the model's errors on slots that it had not seen.
    error: f64,
    /// Mean squares of the error in one group's speed: in a new slot, and in a repeated one.
    misses: Average,
    noise: Average,
}

impl Forecast {
    pub fn new(machine: &Machine) -> Self {
        let mut model = Model::new(machine.cpus.len());
        model.set_capacity(machine.cpus.len(), machine.capacity);
        let (power, misses, noise) = Default::default();
        Self { model, power, error: MODEL_ERROR.powi(2), misses, noise }
    }

    pub fn learn_topology(&mut self, topology: &Topology) {
        let domains = |of: fn(&Core) -> u32| {
            let mut all: BTreeMap<u32, CpuSet> = BTreeMap::new();
            topology
                .cores
                .iter()
                .for_each(|core| all.entry(of(core)).or_default().extend(core.cpus.iter()));
            all.into_values().collect()
        };
        self.model.set_domains(vec![domains(|core| core.cache), domains(|core| core.node)]);
    }

    /// The standard error of a prediction, as a part of it.
    pub fn error(&self) -> f64 {
        self.error.sqrt()
    }

    /// Takes in how far a window was from what was expected of its slot, which has had `windows`
    /// before. `square` is the mean square of the errors in its members' speeds, and `ratio` is its
    /// useful work over the expected.
    pub fn score(&mut self, windows: u32, square: f64, ratio: f64) {
        let memory = f64::from(MEMORY);
        if windows == 0 {
            let error = ratio.ln().abs().min(SURE * MODEL_ERROR);
            self.error += (error * error - self.error) / memory;
            self.misses.add(square, memory);
        } else {
            self.noise.add(square * f64::from(windows) / f64::from(windows + 1), memory);
        }
    }

    /// Whether groups' speeds in new company still surprise the model by more than noise would.
    pub fn has_more_to_learn(&self) -> bool {
        self.misses.mean > self.noise.mean.max(NOISE * NOISE)
    }
}
