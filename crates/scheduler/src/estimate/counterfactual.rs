//! How long the same work would have taken under plain Linux, and one job after another.
//!
//! The account gives each group's phases and what it did in each. Under plain Linux they would have
//! begun at the same times, and each would have run at the speed that the load of the moment leaves it.
//! That is replayed with every exponent at its best estimate, and at each end of its interval.

use std::time::Duration;

use types::{CpuSet, Cpus, Machine};

use super::account::{Account, Exponent, JobPhase, Lifetime};
use crate::groups::contention::Demand;
use crate::input::tuning::{ALIKE, MEMORY, METER_BIAS, NOISE, PRIOR_SPIN, SMOOTHING, SURE, WIDE};

/// A replay visits every group at the end of every phase, and must not hold up a switch.
const MOST_STEPS: usize = 16_000;
/// In fewer seconds than this, starting and ending weigh too much, and those are not measured.
const SHORTEST_SPAN: f64 = 5.0;

/// A time over ours.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interval {
    pub low: f64,
    pub best: f64,
    pub high: f64,
}

/// Where in their intervals the exponents are taken, from -1 to 1.
#[derive(Clone, Copy)]
struct Lean {
    measured: f64,
    unmeasured: f64,
}

/// A phase as it is replayed.
struct ReplayedJob<'a> {
    width: f64,
    allowed: &'a CpuSet,
    exponent: f64,
    /// Seconds that it would need alone.
    work: f64,
}

/// Some groups, and all that were on the machine with them.
pub(crate) struct History<'a> {
    machine: &'a Machine,
    /// In order of arrival, and whether each is one of those that are asked about.
    lives: Vec<(&'a Lifetime, bool)>,
    began: Duration,
    /// No group of that time is missing from the account, none has run at speeds that it does not have, and none is
    /// a gang inside a job, whose other parts may have waited for it.
    is_whole: bool,
    /// How long they have taken, in seconds.
    pub span: f64,
}

/// A few windows in a crowd say too little, since such a speed swings for seconds on end.
fn measured(phase: &JobPhase) -> Option<Exponent> {
    phase.exponent().filter(|_| phase.windows() >= MEMORY.into())
}

fn tasks(life: &Lifetime, lean: Lean) -> Vec<ReplayedJob<'_>> {
    let task = |phase| {
        let &JobPhase { width, ref allowed, .. } = phase;
        let exponent = match measured(phase) {
            Some(Exponent { value, error, bias }) if lean.measured > 0.0 => {
                value + (SURE * error).hypot(bias)
            }
            // Busy threads get no more than their share, whatever the error.
            Some(Exponent { value, error, .. }) => {
                (value + lean.measured * SURE * error).max(value.min(1.0))
            }
            None if width > WIDE => 1.0 + PRIOR_SPIN * (1.0 + lean.unmeasured),
            None => width.min(1.0),
        };
        let exponent = exponent.max(0.0);
        ReplayedJob { width, allowed, exponent, work: phase.work(exponent) }
    };
    life.phases.iter().map(task).collect()
}

impl<'a> History<'a> {
    /// `None` if no time has passed for the `chosen` groups.
    pub fn of(
        account: &'a Account,
        machine: &'a Machine,
        chosen: impl Fn(&Lifetime) -> bool,
    ) -> Option<Self> {
        let end = |life: &Lifetime| life.left.unwrap_or(account.until);
        let ours = || account.lives.values().filter(|life| chosen(life));
        let (began, ended) = (ours().map(|life| life.arrived).min()?, ours().map(end).max()?);
        let met = account.lives.values().filter(|life| end(life) >= began);
        let mut lives: Vec<_> = met.map(|life| (life, chosen(life))).collect();
        lives.sort_by_key(|(life, _)| life.arrived);
        let span = ended.saturating_sub(began).as_secs_f64();
        (span > 0.0).then_some(Self {
            machine,
            lives,
            began,
            span,
            is_whole: account.gap < Some(began)
                && !ours().any(|life| life.was_calmed || life.job.is_some()),
        })
    }

    pub fn chosen(&self) -> impl Iterator<Item = &'a Lifetime> {
        self.lives.iter().filter(|(_, chosen)| *chosen).map(|(life, _)| *life)
    }

    fn arrival(&self, life: &Lifetime) -> f64 {
        life.arrived.as_secs_f64() - self.began.as_secs_f64()
    }

    pub fn under_linux(&self) -> Option<Interval> {
        // The wide phases are what can spin, so if there are any, one of those must have been measured.
        let all = || self.chosen().flat_map(|life| &life.phases);
        let has_wide = all().any(|phase| phase.width > WIDE);
        let is_known =
            all().any(|phase| (phase.width > WIDE) == has_wide && measured(phase).is_some());
        let phases: usize = self.lives.iter().map(|(life, _)| life.phases.len()).sum();
        (is_known && phases * self.lives.len() <= MOST_STEPS)
            .then(|| self.interval(Self::replay))?
    }

    pub fn one_after_another(&self) -> Option<Interval> {
        let interval = self.interval(|history, lean| {
            let work = |life| tasks(life, lean).iter().map(|task| task.work).sum::<f64>();
            history
                .chosen()
                .fold(0.0, |time: f64, life| time.max(history.arrival(life)) + work(life))
        })?;
        // In a crowd, jobs also slow each other in ways that the meter may not see.
        let phases = || self.chosen().flat_map(|life| &life.phases);
        let crowded = phases().map(JobPhase::crowded).sum::<f64>()
            / phases().map(JobPhase::seconds).sum::<f64>();
        Some(Interval { low: interval.low / (1.0 + METER_BIAS * crowded), ..interval })
    }

    /// `None` if the answer depends on what was not measured, or is too vague to be of use.
    fn interval(&self, seconds: impl Fn(&Self, Lean) -> f64) -> Option<Interval> {
        let ratio = |measured, unmeasured| seconds(self, Lean { measured, unmeasured }) / self.span;
        let (less, more) = (ratio(0.0, -1.0), ratio(0.0, 1.0));
        if !self.is_whole || self.span < SHORTEST_SPAN || less.max(more) > ALIKE * less.min(more) {
            return None;
        }
        let (best, ends) = (ratio(0.0, 0.0), [ratio(-1.0, -1.0), ratio(1.0, 1.0)]);
        // Widths are seen late, and a machine never runs the same job twice at quite the same speed.
        let doubt = SURE * NOISE + SMOOTHING / self.span;
        let reach = |end: f64| (end / best).ln().hypot(doubt).exp();
        let (low, high) = (ends[0].min(ends[1]).min(best), ends[0].max(ends[1]).max(best));
        let (low, high) = (best / reach(low), best * reach(high));
        (best > 0.0 && best <= ALIKE * low && high <= ALIKE * best).then_some(Interval {
            low,
            best,
            high,
        })
    }

    /// Seconds until the chosen groups have done as much under plain Linux as they have done. One that
    /// has not ended stays in its last phase meanwhile.
    fn replay(&self, lean: Lean) -> f64 {
        let mut all: Vec<Vec<ReplayedJob>> =
            self.lives.iter().map(|(life, _)| tasks(life, lean)).collect();
        let mut left = 0.0;
        for ((life, chosen), tasks) in self.lives.iter().zip(&mut all) {
            if *chosen {
                left += tasks.iter().map(|task| task.width * task.work).sum::<f64>();
            }
            tasks.reverse();
            if let Some(last) = tasks.first_mut().filter(|_| life.left.is_none()) {
                last.work = f64::INFINITY;
            }
        }
        let rounding = left * 1e-9;
        let (mut time, mut arrived) = (self.arrival(self.lives[0].0), 0);
        while left > rounding {
            let running = || {
                all[..arrived]
                    .iter()
                    .zip(&self.lives)
                    .filter_map(|(tasks, life)| Some((tasks.last()?, life.1)))
            };
            let demand = Demand::new(
                self.machine,
                running().map(|(task, _)| (task.allowed, Cpus(task.width))),
            );
            let speeds: Vec<f64> =
                running().map(|(task, _)| demand.load(task.allowed).powf(-task.exponent)).collect();
            let timed = || running().zip(&speeds);
            let pace: f64 = timed()
                .filter(|((_, chosen), _)| *chosen)
                .map(|((task, _), speed)| task.width * speed)
                .sum();
            let next = self
                .lives
                .get(arrived)
                .map_or(f64::INFINITY, |(life, _)| self.arrival(life) - time);
            // The sum of nothing is minus zero.
            let step = timed()
                .map(|((task, _), speed)| task.work / speed)
                .fold(next.min(left / pace.abs()), f64::min);
            if !step.is_finite() {
                break;
            }
            for (tasks, speed) in
                all[..arrived].iter_mut().filter(|tasks| !tasks.is_empty()).zip(&speeds)
            {
                tasks.pop_if(|task| {
                    let done = task.work / speed <= step;
                    task.work -= step * speed;
                    done
                });
            }
            (time, left) = (time + step, left - step * pace);
            arrived += usize::from(next <= step);
        }
        time
    }
}
