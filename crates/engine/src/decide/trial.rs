//! What a trial is worth. There is one rule: a trial runs if it is expected to win more time than it loses.
//!
//! A figure is taken to lie anywhere within its spread, evenly.

use types::{Cpus, GroupId};

use super::appraisal::Appraisal;
use super::layout;
use super::partition::Next;
use crate::estimate::knowledge::Knowledge;
use crate::input::tuning::{MEMORY, NOISE, PATIENCE};

#[derive(Clone, Debug)]
pub(crate) struct Trial {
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

impl Trial {
    /// `best` is what would run instead.
    pub fn new(known: &Knowledge, next: Next, gain: f64, best: &Appraisal) -> Self {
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
        rival: &Appraisal,
        best: &Appraisal,
        pending: Vec<GroupId>,
    ) -> Option<Self> {
        // A flaw may be the accident of a few windows.
        let is_open = (rival.flaw.is_none() || rival.windows < PATIENCE)
            && rival.windows.min(best.windows) < MEMORY;
        let ratio = rival.merit / best.bar(rival, known.scene.settings.min_gain);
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
