//! Holds one service to its latency target. Protection is a ladder: cores and cache ways by turns,
//! and then ever lower caps on batch work. A miss takes cores and ways at once. The slow loop climbs
//! a rung if slack is thin or load is high, and otherwise lets the fast loop step down. So caps,
//! which cost batch work the most, answer only trouble that lasts. Where one core is much of the
//! machine, trims come before the first rung: each takes a part of that core's time from batch work.

use std::time::Duration;

use super::blame::{Attribution, Cause, Miss};
use crate::input::event::ServiceReading;
use crate::input::protection::Protection;
use crate::input::spec::GroupSpec;

/// A rung that failed is tried again after this many slow loops, and four times as many each time.
const FIRST_WAIT: u32 = 2;
const LONGEST_WAIT: u32 = 1024;
/// Or as soon as the load is this part of what it failed under.
const LIGHTER: f64 = 0.8;
/// For this many slow loops after a sign of noise, it takes two misses running to climb.
const NOISY_FOR: u32 = 15;

/// How much there is to take from batch work.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Ladder {
    pub cores: u32,
    pub ways: u32,
    pub least_cap: f64,
    /// Whether any batch work is using CPU time.
    pub contested: bool,
    /// Whether all of that work is paused.
    pub hushed: bool,
    /// The steps between the lowest rung and the first core.
    pub trims: u32,
}

/// What a service holds on one rung.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Rung {
    pub cores: u32,
    pub ways: u32,
    /// The part of the common CPUs that batch work may use.
    pub cap: f64,
}

impl Ladder {
    /// The highest rung without a cap.
    fn apart(&self) -> u32 {
        self.cores + self.ways
    }

    /// The highest rung that a miss takes at once. With no core or way to take, it is the first cap.
    fn prompt(&self) -> u32 {
        self.apart().max(1)
    }

    fn top(&self) -> u32 {
        let halvings = (-self.least_cap.log2()).round() as u32;
        self.apart() + halvings.max((self.least_cap < 1.0).into())
    }

    pub fn rung(&self, level: u32) -> Rung {
        let held = level.min(self.apart());
        let cores = held.div_ceil(2).max(held.saturating_sub(self.ways)).min(self.cores);
        let cap =
            if level >= self.top() { self.least_cap } else { 0.5_f64.powi((level - held) as i32) };
        Rung { cores, ways: held - cores, cap }
    }
}

/// The highest rung that has lately proved too low.
#[derive(Clone, Copy, Debug)]
struct Failure {
    level: u32,
    load: Option<f64>,
    at: Duration,
    waits: u32,
    /// The reading before had slack, on the same rung.
    sudden: bool,
}

impl Failure {
    fn lasts(&self, now: Duration, settings: &Protection) -> bool {
        now < self.at + settings.slow_loop * self.waits
    }
}

#[derive(Debug)]
pub(crate) struct Controller {
    pub level: u32,
    pub reason: &'static str,
    pub last: Option<(Duration, ServiceReading)>,
    pub misses: u64,
    /// The misses that batch work was found not to have caused.
    pub excused: u64,
    /// It counts on the lowest rung only.
    pub trim: u32,
    pub judge: Attribution,
    /// The level and the slack at the last reading.
    heard: (u32, f64),
    /// Whether the latest run of misses came straight after a reading with slack.
    sudden: bool,
    noisy_until: Duration,
    /// Since the slow loop last ran, or the level last jumped.
    slacks: Vec<f64>,
    /// When a reading last came while batch work was busy.
    contested_at: Option<Duration>,
    slow_at: Duration,
    fast_at: Duration,
    may_return: bool,
    failure: Option<Failure>,
}

impl Controller {
    pub const STALE: &str = "the service's signal is stale";
    const MISSED: &str = "the service missed its target";
    const CURED: &str = "the service met its target once batch work was paused";

    /// It begins at the top, as nothing is known yet.
    pub fn new() -> Self {
        Self {
            level: u32::MAX,
            reason: Self::STALE,
            last: None,
            misses: 0,
            excused: 0,
            trim: 0,
            judge: Attribution::default(),
            heard: (u32::MAX, 0.0),
            sudden: false,
            noisy_until: Duration::ZERO,
            slacks: Vec::new(),
            contested_at: None,
            slow_at: Duration::ZERO,
            fast_at: Duration::ZERO,
            may_return: false,
            failure: None,
        }
    }

    fn load(&self) -> Option<f64> {
        self.last.and_then(|(_, signal)| signal.load)
    }

    fn go(&mut self, now: Duration, level: u32, reason: &'static str) {
        (self.level, self.reason, self.may_return) = (level, reason, false);
        (self.slow_at, self.fast_at) = (now, now);
        self.slacks.clear();
    }

    /// Takes one trim, if one is left, and says whether it did. Without a measure of strain a miss may
    /// have any size, and gets a whole rung.
    fn take_trim(&mut self, now: Duration, ladder: Ladder, reason: &'static str) -> bool {
        let is_measured = self.last.is_some_and(|(_, signal)| signal.strain.is_some());
        let may = self.level == 0 && self.trim < ladder.trims && ladder.contested && is_measured;
        if may {
            self.trim += 1;
            self.go(now, 0, reason);
        }
        may
    }

    /// Climbs for a cause that is no miss, so that no later miss can undo the climb as noise.
    fn guard(&mut self, now: Duration, level: u32, reason: &'static str) {
        self.failure.iter_mut().for_each(|old| old.sudden = false);
        self.go(now, level, reason);
    }

    fn fail(&mut self, now: Duration, sudden: bool, ladder: Ladder, settings: &Protection) {
        if !ladder.contested {
            return;
        }
        // One that comes long after the last is no pattern, and starts afresh.
        let recent =
            |old: &Failure| now < old.at + settings.slow_loop * (2 * old.waits + 4 * FIRST_WAIT);
        // A cap costs too much to be held for as long as a lower rung has earned.
        let comparable = |old: &Failure| self.level < ladder.apart() || self.level <= old.level;
        let waits = match self.failure.filter(recent).filter(comparable) {
            None => FIRST_WAIT,
            // Nothing has been tried again yet, so this is the same trouble still.
            Some(old) if old.lasts(now, settings) => old.waits,
            Some(old) => (old.waits * 4).min(LONGEST_WAIT),
        };
        self.failure =
            Some(Failure { level: self.level, load: self.load(), at: now, waits, sudden });
    }

    pub fn hear(
        &mut self,
        now: Duration,
        signal: ServiceReading,
        spec: &GroupSpec,
        ladder: Ladder,
        settings: &Protection,
    ) {
        let Some(target) = spec.slo else { return };
        if self.reason == Self::STALE {
            self.go(now, ladder.top(), "the service's signal has just begun");
        }
        self.last = Some((now, signal));
        let slack = 1.0 - signal.latency.unwrap_or_default().div_duration_f64(target);
        self.misses += u64::from(slack < 0.0);
        let case = Miss {
            missed: slack < 0.0,
            strain: signal.strain,
            tail: 1.0 - spec.slo_quantile.unwrap_or(0.95),
            contested: ladder.contested,
            hushed: ladder.hushed,
        };
        match self.judge.weigh(now, case, settings) {
            Cause::Counts => self.slacks.push(slack),
            Cause::Excused => return self.excused += 1,
            Cause::Cured => {
                if !self.take_trim(now, ladder, Self::CURED) {
                    self.fail(now, false, ladder, settings);
                    self.go(now, self.level.saturating_add(1), Self::CURED);
                }
                return;
            }
        }
        if ladder.contested {
            self.note_batch_work(now, slack, settings);
        }
        let (level, before) = std::mem::replace(&mut self.heard, (self.level, slack));
        if slack >= 0.0 {
            return;
        }
        let (again, moved) = (before < 0.0, level != self.level);
        if !again {
            self.sudden = !moved && before >= settings.slack;
        }
        let stray = self.sudden && !again;
        let left = ladder.prompt().saturating_sub(self.level);
        if left == 0 && stray {
            self.blame_noise(now, settings);
        } else if left == 0 || stray && now < self.noisy_until {
            (self.reason, self.may_return) = (Self::MISSED, false);
        } else if again || !self.take_trim(now, ladder, Self::MISSED) {
            if !(again && moved) {
                self.fail(now, self.sudden, ladder, settings);
            }
            let step = if again { left } else { (left / 4).max(1) };
            self.go(now, self.level + step, Self::MISSED);
        }
    }

    /// Readings from before batch work began are no evidence against it. What they took from it is given back
    /// as soon as there is slack.
    fn note_batch_work(&mut self, now: Duration, slack: f64, settings: &Protection) {
        if self.contested_at.replace(now).is_none_or(|at| now > at + settings.slow_loop) {
            self.slacks = vec![slack];
            if slack >= settings.slack {
                self.slow_at = now.saturating_sub(settings.slow_loop);
            }
        }
    }

    /// A sudden miss with every core its own is not for want of cores. A busy hypervisor causes
    /// such misses, and more of them on a CPU that is left to idle.
    fn blame_noise(&mut self, now: Duration, settings: &Protection) {
        self.noisy_until = now + settings.slow_loop * NOISY_FOR;
        if let Some(alike) = self.failure.take_if(|old| old.sudden && old.lasts(now, settings)) {
            self.go(now, alike.level, "the service misses with cores of its own too");
        }
    }

    /// Runs whichever loops are due. `bandwidth` is in bytes a second.
    pub fn run(
        &mut self,
        now: Duration,
        peak: Option<f64>,
        bandwidth: Option<f64>,
        ladder: Ladder,
        settings: &Protection,
    ) {
        if self.last.is_none_or(|(at, _)| now > at + settings.stale) {
            self.judge.close();
            self.guard(now, u32::MAX, Self::STALE);
        }
        if now >= self.slow_at + settings.slow_loop && !self.slacks.is_empty() {
            self.slacks.sort_by(f64::total_cmp);
            // The median, but a cap needs most readings to be bad.
            let quarters = if self.level >= ladder.apart() { 3 } else { 2 };
            let slack = self.slacks[(self.slacks.len() - 1) * quarters / 4];
            let load = self.load().zip(peak).map_or(0.0, |(load, peak)| load / peak);
            // Batch work that did not run caused none of this, and capping it would cure nothing.
            let blameless = self.contested_at < Some(self.slow_at) && load <= settings.high_load;
            (self.slow_at, self.may_return) = (now, load < settings.low_load);
            self.slacks.clear();
            if slack < settings.slack {
                let reason =
                    if slack < 0.0 { Self::MISSED } else { "the service has little slack" };
                if slack < 0.0 || !self.take_trim(now, ladder, reason) {
                    self.fail(now, false, ladder, settings);
                    let most = if blameless { ladder.prompt() } else { u32::MAX };
                    self.go(now, self.level.saturating_add(1).min(most), reason);
                }
            } else if load > settings.high_load {
                self.guard(now, self.level.saturating_add(1), "the service's load is high");
            } else if self.may_return {
                self.trim = self.trim.saturating_sub(1);
            }
        }
        self.level = self.level.min(ladder.top());
        if now >= self.fast_at + settings.fast_loop {
            self.fast_at = now;
            if bandwidth.is_some_and(|bytes| bytes > settings.bandwidth_gb_s * 1e9) {
                self.fail(now, false, ladder, settings);
                self.go(now, ladder.top().min(self.level + 1), "memory bandwidth is high");
            } else if self.may_return && self.level > self.floor(now, settings) {
                (self.level, self.reason) = (self.level - 1, "the service has slack");
                // Near the bottom each step counts, and waits for the slow loop to judge the last.
                let Rung { cores, ways, cap } = ladder.rung(self.level);
                self.may_return =
                    cap < 1.0 || cores > settings.careful_cores || ways > settings.careful_ways;
            }
        }
    }

    fn floor(&self, now: Duration, settings: &Protection) -> u32 {
        let holds = |old: &Failure| {
            let lighter = self.load().zip(old.load).is_some_and(|(now, then)| now < LIGHTER * then);
            !lighter && old.lasts(now, settings)
        };
        self.failure.filter(holds).map_or(0, |old| old.level.saturating_add(1))
    }
}
