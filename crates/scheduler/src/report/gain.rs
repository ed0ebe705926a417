//! What scheduling has gained, over the whole time that the groups have run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::view::View;
use crate::estimate::account::{Command, Lifetime};
use crate::estimate::counterfactual::{History, Interval};

/// No gain is given beside so many CPUs of unregistered load.
const NOTABLE_OUTSIDE: f64 = 0.5;

/// The time that the groups' work would have taken in another way, over the time that it took. It is an
/// estimate: that other way was at most sampled.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gain {
    /// `None` only in what an earlier release has stored.
    pub ratio: Option<f64>,
    /// The distance from `ratio` to the farther of `low` and `high`.
    pub error: Option<f64>,
    /// Seconds since the groups were last measured in a crowd, or if they never were, since they came.
    pub age_s: f64,
    /// The lower end of the interval that should hold the true gain nine times in ten.
    #[serde(default)]
    pub low: Option<f64>,
    /// Its upper end.
    #[serde(default)]
    pub high: Option<f64>,
}

impl Gain {
    fn of(Interval { low, best, high }: Interval, age_s: f64) -> Self {
        let error = Some((best - low).max(high - best));
        Self { ratio: Some(best), error, age_s, low: Some(low), high: Some(high) }
    }

    /// The same gain, times a factor.
    pub fn scaled(&self, factor: f64) -> Self {
        let [ratio, error, low, high] =
            [self.ratio, self.error, self.low, self.high].map(|it| Some(it? * factor));
        Self { ratio, error, low, high, ..*self }
    }
}

/// What was done to a job, or to the gangs inside it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Treatment {
    /// The longest that it, or one of those, has been paused in all.
    pub paused_s: f64,
    /// Whether it has been calmed.
    pub calmed: bool,
}

/// The gains of some groups together. One that does not rest on enough measurement is `None`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gains {
    /// `None` if plain Linux was kept.
    pub over_linux: Option<Gain>,
    /// `None` for a single group.
    pub over_serial: Option<Gain>,
    /// How many groups they are, and the seconds from the first arrival to the last end.
    pub groups: usize,
    /// See `groups`.
    pub span_s: f64,
    /// By each group's name.
    #[serde(default)]
    pub treatments: BTreeMap<String, Treatment>,
}

impl View<'_> {
    /// The gains of the jobs of one [`Listing::list`](crate::Listing::list), ended or not. Without a
    /// list, those of the present groups and of all that they have met.
    pub fn gains(&self, list: Option<u64>) -> Gains {
        let (account, machine) =
            (&self.scheduler.known.account, &self.scheduler.known.snapshot.machine);
        let is_seen = |life: &Lifetime| self.user.is_none_or(|uid| life.user == uid);
        let present = account.lives.values().filter(|life| is_seen(life) && life.left.is_none());
        let since = present.map(|life| life.arrived).min();
        let chosen = |life: &Lifetime| match list {
            _ if !is_seen(life) => false,
            Some(list) => life.command == Command::List(list),
            None => since.is_some_and(|since| life.left.is_none_or(|left| left > since)),
        };
        let Some(history) = History::of(account, machine, chosen) else { return Gains::default() };
        let measured = history.chosen().filter_map(|life| life.measured_at).max();
        let age_s =
            measured.map_or(history.span, |at| self.scheduler.now.saturating_sub(at).as_secs_f64());
        let took_turns = history.chosen().any(|life| life.settled_on_turns);
        let groups = history.chosen().filter(|life| life.job.is_none()).count();
        let mut treatments = BTreeMap::<String, Treatment>::new();
        for life in history.chosen().filter(|_| list.is_some()) {
            let job = life.job.and_then(|job| account.lives.get(&job)).unwrap_or(life);
            let Treatment { paused_s, calmed } = treatments.entry(job.name.clone()).or_default();
            (*paused_s, *calmed) = (paused_s.max(life.paused), *calmed || life.was_calmed);
        }
        // How much of the machine other work would have taken in another way is not known. A crowd leaves
        // it less than it wants, so what it took beside a single group counts too.
        let outside = &self.scheduler.known.outside;
        let lately = outside.load.unwrap_or_default().0;
        let is_alone = lately.max(outside.background.mean) < NOTABLE_OUTSIDE;
        let gain = |interval: Option<Option<Interval>>| {
            Some(Gain::of(interval?.filter(|_| is_alone)?, age_s))
        };
        Gains {
            over_linux: gain(took_turns.then(|| history.under_linux())),
            over_serial: gain((groups > 1).then(|| history.one_after_another())),
            groups,
            span_s: history.span,
            treatments,
        }
    }
}
