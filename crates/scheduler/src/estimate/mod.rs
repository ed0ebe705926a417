//! What measuring has taught: how each slot runs, or would run, and what the groups have got done.

pub(crate) mod account;
pub(crate) mod counterfactual;
pub(crate) mod forecast;
pub(crate) mod gangs;
pub(crate) mod history;
pub(crate) mod knowledge;
pub(crate) mod learning;
pub(crate) mod measurements;
pub(crate) mod outside;

/// A running mean, with its standard error.
/// A mean and a variance that forget slowly.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Average {
    pub mean: f64,
    pub variance: f64,
    /// The number of values that it stands for.
    pub weight: f64,
}

impl Average {
    /// Adds a value, remembering about `memory` of them.
    pub fn add(&mut self, value: f64, memory: f64) {
        self.weight = (self.weight + 1.0).min(memory);
        let change = value - self.mean;
        self.mean += change / self.weight;
        self.variance += (change * (value - self.mean) - self.variance) / self.weight;
    }

    /// The standard error of the mean. A few values can agree by luck, so the spread is taken to
    /// be at least `least`.
    pub fn error(&self, least: f64) -> f64 {
        let unbiased = self.variance * self.weight / (self.weight - 1.0).max(1.0);
        (unbiased.max(least * least) / self.weight).sqrt()
    }
}
