//! How a group behaves with the CPUs to itself: the reference that every meter divides by, and
//! the test of whether that reference still holds.

use crate::{Cpus, Meter, Profile, Reading};

/// CPU usage agrees if it is within this factor, or within this many CPUs (sleepy jobs are noisy).
const AGREEING_FACTOR: f64 = 1.5;
const AGREEING_CPUS: f64 = 0.3;
/// Above this part of new code, the job is in another phase.
const AGREEING_NOVELTY: f64 = 0.4;
/// After this many references in a row that no second window confirmed, stop waiting for one.
const PATIENCE: u32 = 5;
/// Old windows fade to keep the reference about this many seconds long.
const MEMORY: f64 = 3.0;
const LEAST_SAMPLES: f64 = 20.0;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Trust {
    /// It needs another window alone.
    #[default]
    Pending,
    /// Two windows in a row agreed.
    Firm,
    /// No two windows agree: a compile, say, or code that a JIT keeps moving.
    Unsteady,
    /// It stalls when alone, so it depends on another group: through a pipe, or a lock.
    Tied,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Solo {
    pub trust: Trust,
    seconds: f64,
    cpu: f64,
    /// `None` once a window has come without a count.
    progress: Option<f64>,
    profile: Profile,
    misses: u32,
}

impl Solo {
    /// For a tied group, which can only be measured against what it asks for in company.
    pub fn tied(demand: Cpus) -> Self {
        Self { trust: Trust::Tied, seconds: 1.0, cpu: demand.0, ..Self::default() }
    }

    pub fn cpus(&self) -> Option<Cpus> {
        (self.seconds > 0.0).then(|| Cpus(self.cpu / self.seconds))
    }

    /// Asks for another window alone. What is known stays, if that window agrees with it.
    pub fn recheck(&mut self) {
        if self.trust == Trust::Tied {
            *self = Self::default();
        }
        (self.trust, self.misses) = (Trust::Pending, 0);
    }

    pub fn agrees(&self, reading: &Reading, seconds: f64) -> bool {
        let Some(Cpus(usual)) = self.cpus() else { return false };
        let near = |a: f64, b: f64| a.max(b) <= AGREEING_FACTOR * a.min(b);
        let cpus = reading.cpu.as_secs_f64() / seconds;
        let novelty = reading.profile.as_ref().map_or(0.0, |now| now.novelty(&self.profile));
        let counts_agree = match (self.progress, reading.progress) {
            (Some(then), Some(now)) => near(then / self.seconds, now / seconds),
            (then, now) => then.is_none() && now.is_none(),
        };
        (near(cpus, usual) || (cpus - usual).abs() < AGREEING_CPUS)
            && counts_agree
            && (novelty < AGREEING_NOVELTY || self.counts())
    }

    /// Takes in a window alone. Returns whether speeds measured against the old reference hold.
    pub fn learn(&mut self, reading: &Reading, seconds: f64, agrees: bool) -> bool {
        let was_unsteady = self.trust == Trust::Unsteady;
        self.misses = if agrees { 0 } else { self.misses + 1 };
        self.trust = match self.misses {
            0 => Trust::Firm,
            1..=PATIENCE => Trust::Pending,
            _ => Trust::Unsteady,
        };
        let unsteady = self.trust == Trust::Unsteady;
        if !agrees {
            self.profile = Profile::default();
            self.progress = Some(0.0);
        }
        let fade = if agrees || unsteady { (MEMORY / self.seconds).min(1.0) } else { 0.0 };
        let earlier = self.seconds * fade;
        self.seconds = earlier + seconds;
        self.cpu = self.cpu * fade + reading.cpu.as_secs_f64();
        self.progress = match (self.progress, reading.progress) {
            (Some(then), Some(now)) if agrees => Some(then * fade + now),
            (_, now) => now.map(|now| now / seconds * self.seconds),
        };
        self.profile.merge(reading.profile.as_ref().unwrap_or(&Profile::default()));
        if was_unsteady { unsteady } else { agrees }
    }

    fn counts(&self) -> bool {
        self.progress.is_some_and(|count| count > 0.0)
    }

    /// The meter that serves this group, given the operator's choice.
    pub fn meter(&self, chosen: Meter) -> Meter {
        match self.trust {
            Trust::Tied => Meter::Cpu,
            Trust::Firm | Trust::Pending if self.counts() => Meter::Progress,
            _ if chosen == Meter::Cpu => Meter::Cpu,
            Trust::Firm | Trust::Pending if self.profile.samples() >= LEAST_SAMPLES => {
                Meter::Profile
            }
            _ => Meter::Proc,
        }
    }

    /// Work per second when alone, in the meter's own unit.
    pub fn output(&self, meter: Meter) -> f64 {
        let amount = if meter == Meter::Progress { self.progress.unwrap_or(0.0) } else { self.cpu };
        (amount / self.seconds).max(1e-9)
    }

    /// Work per second in company, in the same unit, if the reading has what the meter needs.
    /// With `suspect`, the `proc` meter assumes that a group which loses part of its CPU time
    /// wastes the same part of what it keeps.
    pub fn output_of(
        &self,
        meter: Meter,
        reading: &Reading,
        seconds: f64,
        suspect: bool,
    ) -> Option<f64> {
        let cpus = reading.cpu.as_secs_f64() / seconds;
        match meter {
            Meter::Progress => Some(reading.progress? / seconds),
            Meter::Profile => Some(cpus * reading.profile.as_ref()?.work_per_cpu(&self.profile)),
            Meter::Proc if suspect => Some(cpus * (cpus / self.output(meter)).min(1.0)),
            _ => Some(cpus),
        }
    }
}
