//! How a group behaves with the CPUs to itself: the reference that every meter divides by, and
//! the test of whether that reference still holds.

use types::{Cpus, Profile, Reading};

use crate::input::settings::Meter;
use crate::input::tuning::{ALIKE, LEAST_SAMPLES, MEMORY, NEARLY_ALL, NOVELTY, PATIENCE, alike};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Steadiness {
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
    pub steadiness: Steadiness,
    /// It was firm when it last learnt, whatever has been doubted since.
    pub was_firm: bool,
    /// It must be evaluated truly alone: it did not fit beside others, or it depends on one.
    pub unpackable: bool,
    seconds: f64,
    cpu: f64,
    /// The time that its threads waited for CPUs which outside load had.
    wait: f64,
    /// `None` once a window has come without a count.
    progress: Option<f64>,
    profile: Profile,
    retired: Profile,
    /// The CPU time in which its slots were counted, and that times the part that were retired.
    counted: f64,
    retiring: f64,
    /// Windows in a row that agreed, and that did not.
    hits: u32,
    misses: u32,
    /// Windows in a row in which nothing but the count of work disagreed.
    odd_counts: u32,
}

impl Solo {
    /// For a tied group, which can only be measured against what it asks for in company.
    pub fn tied(demand: Cpus) -> Self {
        Self { steadiness: Steadiness::Tied, seconds: 1.0, cpu: demand.0, ..Self::default() }
    }

    /// How long its reference is.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    pub fn cpus(&self) -> Option<Cpus> {
        (self.seconds > 0.0).then(|| Cpus(self.cpu / self.seconds))
    }

    /// The CPUs that it used, and those that it waited for.
    pub fn demand(&self) -> Option<Cpus> {
        (self.seconds > 0.0).then(|| Cpus((self.cpu + self.wait) / self.seconds))
    }

    /// Asks for another window alone. What is known stays, if that window agrees with it.
    pub fn recheck(&mut self) {
        if self.steadiness == Steadiness::Tied {
            *self = Self { unpackable: true, ..Self::default() };
        }
        (self.steadiness, self.misses) = (Steadiness::Pending, 0);
    }

    fn cpu_and_code_agree(&self, reading: &Reading, seconds: f64) -> bool {
        let Some(Cpus(usual)) = self.cpus() else { return false };
        let cpus = reading.cpu.as_secs_f64() / seconds;
        let novelty = reading.profile.as_ref().map_or(0.0, |now| now.novelty(&self.profile));
        alike(cpus, usual) && (novelty < NOVELTY || self.counts())
    }

    fn count_agrees(&self, reading: &Reading, seconds: f64) -> bool {
        match (self.progress, reading.progress) {
            _ if self.is_coarse() => true,
            (Some(then), Some(now)) => now > 0.0 && near(then / self.seconds, now / seconds),
            (then, now) => then.is_none() && now.is_none(),
        }
    }

    pub fn agrees(&self, reading: &Reading, seconds: f64) -> bool {
        self.cpu_and_code_agree(reading, seconds) && self.count_agrees(reading, seconds)
    }

    /// Takes in a window alone. Returns whether speeds measured against the old reference hold.
    pub fn learn(&mut self, reading: &Reading, seconds: f64, agrees: bool) -> bool {
        if !self.is_coarse() {
            let only_the_count = !agrees && self.cpu_and_code_agree(reading, seconds);
            self.odd_counts = if agrees { 0 } else { self.odd_counts + u32::from(only_the_count) };
        }
        let was_unsteady = self.steadiness == Steadiness::Unsteady;
        (self.hits, self.misses) = if agrees { (self.hits + 1, 0) } else { (0, self.misses + 1) };
        self.steadiness = match self.misses {
            _ if was_unsteady && self.hits < PATIENCE => Steadiness::Unsteady,
            0 => Steadiness::Firm,
            1..=PATIENCE => Steadiness::Pending,
            _ => Steadiness::Unsteady,
        };
        self.was_firm = self.steadiness == Steadiness::Firm;
        let unsteady = self.steadiness == Steadiness::Unsteady;
        if !agrees {
            (self.profile, self.retired) = Default::default();
        }
        let fade = if agrees || unsteady { 1.0 - 1.0 / f64::from(MEMORY) } else { 0.0 };
        self.seconds = self.seconds * fade + seconds;
        self.cpu = self.cpu * fade + reading.cpu.as_secs_f64();
        self.wait = self.wait * fade + reading.wait.unwrap_or_default().as_secs_f64();
        let counted = reading.retiring.map_or(0.0, |_| reading.cpu.as_secs_f64());
        self.counted = self.counted * fade + counted;
        self.retiring = self.retiring * fade + counted * reading.retiring.unwrap_or(0.0);
        self.progress = match (self.progress, reading.progress) {
            (Some(then), Some(now)) if agrees => Some(then * fade + now),
            (_, now) => now.map(|now| now / seconds * self.seconds),
        };
        let fade = self.profile.fade();
        self.profile.merge(fade, reading.profile.as_ref());
        self.retired.merge(fade, reading.retired.as_ref());
        if was_unsteady { unsteady } else { agrees }
    }

    /// Whether its last window alone agreed with the one before.
    pub fn is_recovering(&self) -> bool {
        self.hits > 0
    }

    /// Whether its count of work moves in steps too large to time a window by.
    pub fn is_coarse(&self) -> bool {
        self.odd_counts >= PATIENCE - 1
    }

    /// Whether nearly all its samples fell in the kernel.
    pub fn is_all_kernel(&self) -> bool {
        let in_kernel = self.profile.in_kernel();
        in_kernel >= LEAST_SAMPLES && in_kernel >= NEARLY_ALL * self.profile.samples()
    }

    /// The part of its CPU time that goes on its own code. `None` if too little of that was sampled.
    pub fn own_share(&self) -> Option<f64> {
        Some(self.profile.own_share())
            .filter(|share| share * self.profile.samples() >= LEAST_SAMPLES / 2.0)
    }

    fn counts(&self) -> bool {
        !self.is_coarse() && self.progress.is_some_and(|count| count > 0.0)
    }

    /// The meter that serves this group, given the operator's choice.
    pub fn meter(&self, chosen: Meter) -> Meter {
        match self.steadiness {
            Steadiness::Tied => Meter::Cpu,
            _ if self.cpus().is_none() => Meter::Cpu,
            Steadiness::Firm | Steadiness::Pending if self.counts() => Meter::Progress,
            _ if chosen == Meter::Retiring && self.retiring > 0.0 => Meter::Retiring,
            _ if matches!(chosen, Meter::Cpu | Meter::Retiring) => Meter::Cpu,
            Steadiness::Firm | Steadiness::Pending if self.profile.samples() >= LEAST_SAMPLES => {
                Meter::Profile
            }
            _ => Meter::Proc,
        }
    }

    /// Work per second when alone, in the meter's own unit. `None` if it has not run alone.
    pub fn output(&self, meter: Meter) -> Option<f64> {
        let amount = match meter {
            Meter::Progress => self.progress.unwrap_or(0.0),
            Meter::Retiring => self.cpu * self.retiring().unwrap_or(0.0),
            _ => self.cpu,
        };
        self.cpus().map(|_| (amount / self.seconds).max(1e-9))
    }

    /// The part of its slots that it retires alone. `None` if that has not been counted.
    pub fn retiring(&self) -> Option<f64> {
        (self.retiring > 0.0).then(|| self.retiring / self.counted)
    }

    /// Work per second in company, in the same unit. A group that there was no room to sample
    /// gets the benefit of the doubt.
    pub fn output_of(
        &self,
        meter: Meter,
        weighted: bool,
        reading: &Reading,
        seconds: f64,
    ) -> Option<f64> {
        let cpus = reading.cpu.as_secs_f64() / seconds;
        match (meter, &reading.profile) {
            (Meter::Progress, _) => Some(reading.progress? / seconds),
            (Meter::Retiring, _) => Some(cpus * reading.retiring.or(self.retiring())?),
            (Meter::Profile, Some(profile)) => Some(
                cpus * match &reading.retired {
                    Some(retired) if weighted => {
                        profile.retired_per_cpu(retired, &self.profile, &self.retired)
                    }
                    _ => profile.work_per_cpu(&self.profile),
                },
            ),
            _ => Some(cpus),
        }
    }
}

fn near(a: f64, b: f64) -> bool {
    a.max(b) <= ALIKE * a.min(b)
}
