//! What a trial is worth. There is one rule: a trial runs if it is expected to win more time than it loses.
//! Its price, which is the time that it loses against the enforced plan, comes out of a budget.
//!
//! A figure is taken to lie anywhere within its spread, evenly.

use std::time::Duration;

use types::{Cpus, GroupId};

use super::evaluation::Evaluation;
use super::{Next, layout};
use crate::estimate::knowledge::Knowledge;
use crate::input::tuning::{MEMORY, NOISE, PATIENCE};

#[derive(Clone, Debug)]
pub(crate) struct TrialValue {
    pub next: Next,
    /// The part of all later time that it is expected to win.
    pub gain: f64,
    /// The seconds that it is expected to lose.
    pub price: f64,
}

/// How far a figure is expected to be above zero, where being below counts for nothing.
fn expected_excess(figure: f64, spread: f64) -> f64 {
    if figure.abs() >= spread {
        figure.max(0.0)
    } else {
        (figure + spread).powi(2) / (4.0 * spread)
    }
}

/// The part of a window of this slot that is expected to be lost against `pace`, which has this `doubt`.
pub(crate) fn loss(useful: Cpus, pace: Cpus, doubt: f64) -> f64 {
    let ratio = useful.0 / pace.0;
    expected_excess(1.0 - ratio - NOISE, ratio * doubt)
}

impl TrialValue {
    /// `best` is what would run instead.
    pub fn new(known: &Knowledge, next: Next, gain: f64, best: &Evaluation) -> Self {
        let price = layout::trial_windows(known, &next, &best.slots.concat(), false)
            .into_iter()
            .map(|window| {
                let is_free = best.slots.contains(&window.running)
                    && window.way == known.way(&window.running);
                let estimate = known.estimate_in(&window.running, window.way).filter(|_| !is_free);
                let loss =
                    estimate.map_or(0.0, |it| loss(it.terms.useful, best.useful, best.doubt));
                loss * window.length.as_secs_f64()
            });
        Self { price: price.sum(), next, gain }
    }

    /// The trial that would best show whether `rival` should replace `best`. `None` if it cannot be better.
    /// `pending` are the groups that must be evaluated first.
    pub fn of_rival(
        known: &Knowledge,
        rival: &Evaluation,
        best: &Evaluation,
        pending: Vec<GroupId>,
    ) -> Option<Self> {
        // A flaw may be the accident of a few windows.
        let is_open = (rival.flaw.is_none() || rival.windows < PATIENCE)
            && rival.windows.min(best.windows) < MEMORY;
        let ratio = rival.merit / best.bar(rival, known.snapshot.settings.min_gain);
        let gain = expected_excess(ratio - 1.0, ratio * rival.hope.max(best.doubt));
        // Whichever side of the comparison is less certain is measured.
        let doubt_is_ours = best.windows < MEMORY
            && rival.windows >= PATIENCE
            && (best.noise > rival.noise || rival.windows >= MEMORY);
        let next = match if doubt_is_ours { best } else { rival } {
            _ if !pending.is_empty() => Next::Evaluate(pending),
            side if side.is_linux() => Next::TryLinux,
            side => Next::Try(side.slots.clone()),
        };
        (is_open && gain > 0.0).then(|| Self::new(known, next, gain, best))
    }

    /// The seconds that it is expected to win, net, if the groups stay for `horizon`.
    pub fn worth(&self, horizon: f64) -> f64 {
        self.gain * horizon - self.price
    }
}

#[derive(Debug, Default)]
pub(crate) struct ExplorationBudget {
    /// In seconds. It is negative after borrowing.
    credit: f64,
    /// The price of the trial that is wanted. No more than that is saved up, or a long calm would pay
    /// for a burst of trials on the next jobs.
    saving_for: f64,
    /// The time that trials have run, whatever they lost.
    pub spent: Duration,
}

impl ExplorationBudget {
    /// Takes in that `time` has passed, of which a trial lost the part `lost`. The budget earns the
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
