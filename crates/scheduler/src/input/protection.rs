//! What the operator can set for the policies that protect groups from each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{SettingError, within};

/// Whether who runs beside whom is measured, and randomised.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Shuffle {
    /// Neither.
    Off,
    /// It is only measured.
    Measure,
    /// Slots and places are drawn at random, instead of being searched for.
    On,
}

/// The `[protect]` table of the config. `configs/consolidator.toml` explains each key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Protection {
    pub system_cpus: u32,
    pub exclusive: bool,
    pub shuffle: Shuffle,
    pub accounting: bool,
    pub placement: bool,
    pub antagonism: f64,
    pub storm_forks: f64,
    pub slack: f64,
    pub high_load: f64,
    pub low_load: f64,
    pub bandwidth_gb_s: f64,
    pub careful_cores: u32,
    pub careful_ways: u32,
    pub least_cap: f64,
    pub lend: bool,
    #[serde(with = "humantime_serde")]
    pub poll: Duration,
    #[serde(with = "humantime_serde")]
    pub fast_loop: Duration,
    #[serde(with = "humantime_serde")]
    pub slow_loop: Duration,
    #[serde(with = "humantime_serde")]
    pub stale: Duration,
}

impl Default for Protection {
    fn default() -> Self {
        Self {
            system_cpus: 1,
            exclusive: false,
            shuffle: Shuffle::Off,
            accounting: false,
            placement: false,
            antagonism: 1.15,
            storm_forks: 1000.0,
            slack: 0.35,
            high_load: 0.85,
            low_load: 0.8,
            bandwidth_gb_s: 27.0,
            careful_cores: 3,
            careful_ways: 3,
            least_cap: 0.1,
            lend: true,
            poll: Duration::from_millis(250),
            fast_loop: Duration::from_millis(500),
            slow_loop: Duration::from_secs(2),
            stale: Duration::from_secs(3),
        }
    }
}

impl Protection {
    /// Checks every value against its limits.
    pub fn check(&self) -> Result<(), SettingError> {
        let (ms, hour) = (Duration::from_millis, Duration::from_secs(3600));
        within("system_cpus", self.system_cpus, 1..=8192)?;
        within("antagonism", self.antagonism, 1.01..=100.0)?;
        within("storm_forks", self.storm_forks, 1.0..=1e7)?;
        within("slack", self.slack, 0.0..=0.99)?;
        within("high_load", self.high_load, 0.01..=10.0)?;
        within("low_load", self.low_load, 0.01..=self.high_load)?;
        within("bandwidth_gb_s", self.bandwidth_gb_s, 0.1..=1e5)?;
        within("least_cap", self.least_cap, 0.01..=1.0)?;
        within("poll", self.poll, ms(50)..=hour)?;
        within("fast_loop", self.fast_loop, ms(50)..=hour)?;
        within("slow_loop", self.slow_loop, self.fast_loop..=hour)?;
        within("stale", self.stale, self.poll * 2..=hour * 2)
    }
}
