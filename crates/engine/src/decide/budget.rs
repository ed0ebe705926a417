//! Keeps exploration within its share of time: a bucket of seconds that evaluation and trials
//! drain and that the passing of time refills.

use std::time::Duration;

/// Seconds of exploration that each group brings with it, and that can be saved up for it.
const PER_GROUP: f64 = 3.0;
/// Optional trials leave this part of the bucket for a change of phase.
const RESERVE: f64 = 0.4;

#[derive(Debug, Default)]
pub(crate) struct Budget {
    credit: f64,
    size: f64,
    pub spent: Duration,
}

impl Budget {
    pub fn resize(&mut self, groups: usize, newcomers: usize) {
        self.size = PER_GROUP * groups as f64;
        self.credit = (self.credit + PER_GROUP * newcomers as f64).clamp(-self.size, self.size);
    }

    pub fn pass(&mut self, time: Duration, exploring: bool, share: f64) {
        let spent = if exploring { time } else { Duration::ZERO };
        self.spent += spent;
        let change = share * time.as_secs_f64() - spent.as_secs_f64();
        self.credit = (self.credit + change).clamp(-2.0 * self.size, self.size);
    }

    /// A study that has begun may run into debt, since half a study is worth nothing.
    pub fn is_overdrawn(&self) -> bool {
        self.credit < -self.size
    }

    pub fn allows_repair(&self) -> bool {
        self.credit > 0.0
    }

    pub fn allows_curiosity(&self) -> bool {
        self.credit > RESERVE * self.size
    }
}
