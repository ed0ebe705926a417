//! The daemon's config: defaults, then the TOML file, then flags.

use std::path::{Path, PathBuf};
use std::time::Duration;

use engine::{Meter, Settings};
use host::Gate;
use serde::{Deserialize, Serialize};

use crate::cli::DaemonOptions;
use crate::input::{bad, read_text};

const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    pub gate: Gate,
    #[serde(with = "humantime_serde")]
    pub sample_period: Duration,
    pub record: Option<PathBuf>,
    pub scheduler: Settings,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            gate: Gate::Auto,
            sample_period: Duration::from_micros(500),
            record: None,
            scheduler: Settings::default(),
        }
    }
}

impl Config {
    fn load(path: &Path) -> anyhow::Result<Self> {
        let in_file =
            |cause: String| bad(format!("bad config {}: {}", path.display(), cause.trim_end()));
        let config: Self = toml::from_str(&read_text(path)?).map_err(|e| in_file(e.to_string()))?;
        config.check().map_err(in_file)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        if self.version != VERSION {
            return Err(format!("version is {}, and this release reads {VERSION}", self.version));
        }
        if !(Duration::from_micros(100)..=Duration::from_millis(10)).contains(&self.sample_period) {
            return Err(format!("sample_period is {:?}; give 100us to 10ms", self.sample_period));
        }
        if self.scheduler.meter == Meter::Retiring {
            return Err("the retiring meter needs top-down hardware counters, which this release \
                        does not read; use the auto, profile or cpu meter"
                .into());
        }
        self.scheduler.check().map_err(|error| error.to_string())
    }

    pub fn from_options(options: &DaemonOptions) -> anyhow::Result<Self> {
        let mut config =
            options.config.as_deref().map_or_else(|| Ok(Self::default()), Self::load)?;
        config.gate = options.gate.unwrap_or(config.gate);
        // A daemon started on demand has another working directory.
        config.record = options
            .record
            .clone()
            .or(config.record)
            .map(std::path::absolute)
            .transpose()
            .map_err(bad)?;
        let settings = &mut config.scheduler;
        settings.meter = options.meter.unwrap_or(settings.meter);
        settings.search = options.search.unwrap_or(settings.search);
        settings.objective = options.objective.unwrap_or(settings.objective);
        settings.order = options.order.unwrap_or(settings.order);
        settings.max_pause = options.max_pause.unwrap_or(settings.max_pause);
        settings.measure |= options.measure;
        settings.spread |= options.spread;
        settings.dry_run |= options.dry_run;
        if let Some(schedule) = &options.schedule {
            let slot = |slot: &str| slot.split(',').map(|name| name.trim().to_owned()).collect();
            settings.schedule = schedule.split('/').map(slot).collect();
        }
        config.check().map_err(bad)?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shipped_config_names_every_setting_at_its_default() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../configs/consolidator.toml");
        assert_eq!(Config::load(&path).unwrap(), Config::default());
        let shipped: toml::Table = read_text(&path).unwrap().parse().unwrap();
        assert_eq!(
            shipped["scheduler"].as_table().unwrap().len(),
            toml::Table::try_from(Settings::default()).unwrap().len()
        );
    }
}
