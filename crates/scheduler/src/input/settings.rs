//! What the operator can set, the defaults, and the limits.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{PAUSE_LIMITS, SettingError, within};

/// How a group's speed is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Meter {
    /// The best that the machine offers: with counters, the profile weighted by retired slots.
    Auto,
    /// The thesis's top-down retiring fraction.
    Retiring,
    /// Instruction-pointer samples, against the group's samples when alone.
    Profile,
    /// CPU time, which counts spinning as work.
    Cpu,
    /// The job's own count of work done. Chosen for one group, by giving it a progress file.
    #[serde(skip_deserializing)]
    Progress,
    /// CPU time, and the assumption that a group that fills its CPUs suffers from sharing them.
    /// What `auto` falls back on.
    #[serde(skip_deserializing)]
    Proc,
}

/// How partitions are chosen for trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SearchMode {
    /// Those that the interference model finds promising.
    Auto,
    /// Every one within the thesis's bounds.
    Exhaustive,
}

/// What makes one partition better than another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Objective {
    /// The best score among plans no slower than plain Linux.
    #[default]
    Balanced,
    /// The best score, at any cost in time.
    Efficiency,
    /// Work per second.
    Throughput,
}

/// How time is divided among slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    /// All groups advance together, in proportion to their weights. `listed_first` qualifies this.
    Fair,
    /// The oldest groups run, as many as fit, and the others wait.
    Fifo,
}

/// The `[scheduler]` table of the config. `configs/consolidator.toml` explains each key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Settings {
    pub meter: Meter,
    pub search: SearchMode,
    pub objective: Objective,
    pub order: Order,
    pub listed_first: bool,
    pub alpha: f64,
    #[serde(with = "humantime_serde")]
    pub gamma: Duration,
    #[serde(with = "humantime_serde")]
    pub tau: Duration,
    #[serde(with = "humantime_serde")]
    pub max_pause: Duration,
    #[serde(with = "humantime_serde")]
    pub grace: Duration,
    #[serde(with = "humantime_serde")]
    pub review: Duration,
    pub min_gain: f64,
    pub max_slowdown: f64,
    pub explore_share: f64,
    pub min_cpus: f64,
    pub pause_gpu: bool,
    pub spread: bool,
    pub dry_run: bool,
    pub schedule: Vec<Vec<String>>,
    pub measure: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            meter: Meter::Auto,
            search: SearchMode::Auto,
            objective: Objective::Balanced,
            order: Order::Fair,
            listed_first: true,
            alpha: 0.75,
            gamma: Duration::from_millis(300),
            tau: Duration::from_millis(150),
            max_pause: Duration::from_secs(2),
            grace: Duration::from_millis(100),
            review: Duration::from_secs(15),
            min_gain: 0.03,
            max_slowdown: 3.0,
            explore_share: 0.05,
            min_cpus: 0.05,
            pause_gpu: false,
            spread: false,
            dry_run: false,
            schedule: Vec::new(),
            measure: false,
        }
    }
}

impl Settings {
    /// The part of the time that trials may lose. `explore_share` counts those that lose half of theirs.
    pub(crate) fn loss_share(&self) -> f64 {
        self.explore_share / 2.0
    }

    /// Checks every value against its limits.
    pub fn check(&self) -> Result<(), SettingError> {
        let (ms, s) = (Duration::from_millis, Duration::from_secs);
        within("alpha", self.alpha, 0.01..=1.0)?;
        within("gamma", self.gamma, ms(10)..=s(60))?;
        within("tau", self.tau, ms(20)..=s(10))?;
        within("max_pause", self.max_pause, PAUSE_LIMITS)?;
        within("grace", self.grace, s(0)..=s(3600))?;
        within("review", self.review, s(1)..=s(86_400))?;
        within("min_gain", self.min_gain, 0.0..=10.0)?;
        within("max_slowdown", self.max_slowdown, 1.0..=1000.0)?;
        within("explore_share", self.explore_share, 0.0..=1.0)?;
        within("min_cpus", self.min_cpus, 0.001..=1024.0)?;
        if self.schedule.iter().any(|slot| slot.is_empty() || slot.contains(&String::new())) {
            let remedy = "separate names with commas and slots with slashes: job1,job2/job3";
            return Err(SettingError(
                "schedule",
                format!("schedule has an empty slot or name; {remedy}"),
            ));
        }
        let mut names = self.schedule.concat();
        names.sort();
        match names.windows(2).find(|pair| pair[0] == pair[1]) {
            Some(pair) => {
                Err(SettingError("schedule", format!("schedule names {:?} twice", pair[0])))
            }
            None => Ok(()),
        }
    }
}
