//! Pays for trials. A trial's price is the time that it loses against the enforced plan, so one that
//! runs as well as that plan is free.

use std::time::Duration;

#[derive(Debug, Default)]
pub(crate) struct Purse {
    /// In seconds. It is negative after borrowing.
    credit: f64,
    /// The price of the trial that is wanted. No more than that is saved up, or a long calm would pay
    /// for a burst of trials on the next jobs.
    saving_for: f64,
    /// The time that trials have run, whatever they lost.
    pub spent: Duration,
}

impl Purse {
    /// Takes in that `time` has passed, of which a trial lost the part `lost`. The purse earns the
    /// part `share`.
    pub fn pass(&mut self, time: Duration, lost: Option<f64>, share: f64) {
        self.spent += lost.map_or(Duration::ZERO, |_| time);
        let earned = (self.credit + share * time.as_secs_f64()).min(self.saving_for);
        self.credit = earned - lost.unwrap_or(0.0) * time.as_secs_f64();
    }

    /// Whether a trial of this price may run, if the debt may then be `limit`.
    pub fn affords(&mut self, price: f64, limit: f64) -> bool {
        self.saving_for = price;
        price <= (self.credit + limit).max(0.0)
    }

    /// Call when the last group has left. The next jobs owe nothing for these.
    pub fn clear(&mut self) {
        (self.credit, self.saving_for) = (0.0, 0.0);
    }
}
