//! The daemon's config: defaults, then the TOML file, then flags.

pub mod flags;
pub mod lists;
pub mod preferences;

use std::net::{Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use host::{Gate, ScanScope};
use scheduler::{Detection, Protection, Settings};
use serde::{Deserialize, Serialize};

use crate::base::{BadKey, bad, parse_toml, read_text};
use crate::protocol::rule::Rule;
use flags::DaemonOptions;
use lists::Lists;

const VERSION: u32 = 1;
/// Where the package puts the service's config.
pub const SYSTEM_FILE: &str = "/etc/consolidator/consolidator.toml";
pub const MOST_RULES: usize = 256;
pub const SAMPLE_PERIODS: RangeInclusive<Duration> =
    Duration::from_micros(100)..=Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    version: u32,
    pub gate: Gate,
    #[serde(with = "humantime_serde")]
    pub sample_period: Duration,
    #[serde(with = "crate::base::any_path::optional")]
    pub record: Option<PathBuf>,
    admin_group: Option<String>,
    pub remember: bool,
    pub trust_clock: bool,
    pub auto: bool,
    auto_include: Lists,
    auto_exclude: Lists,
    pub metrics: Metrics,
    pub scheduler: Settings,
    pub protect: Protection,
    pub detector: Detection,
    #[serde(rename = "rule")]
    pub rules: Vec<Rule>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Metrics {
    enabled: bool,
    listen: SocketAddr,
}

impl Default for Metrics {
    fn default() -> Self {
        Self { enabled: false, listen: (Ipv4Addr::LOCALHOST, 9788).into() }
    }
}

impl Metrics {
    pub fn address(&self) -> Option<SocketAddr> {
        self.enabled.then_some(self.listen)
    }
}

impl Default for Config {
    fn default() -> Self {
        Self {
            version: VERSION,
            gate: Gate::default(),
            sample_period: Duration::from_micros(500),
            record: None,
            admin_group: None,
            remember: true,
            trust_clock: false,
            auto: false,
            auto_include: Lists::default(),
            auto_exclude: Lists::default(),
            metrics: Metrics::default(),
            scheduler: Settings::default(),
            protect: Protection::default(),
            detector: Detection::default(),
            rules: Vec::new(),
        }
    }
}

impl Config {
    pub fn load(path: &Path) -> anyhow::Result<Self> {
        let text = read_text(path)?;
        let mut config = parse_toml(&text, path, "config", Self::check)?;
        // A file that asks for an order, and says nothing of `listed_first`, means just that order.
        let keys: toml::Table = text.parse()?;
        let has = |key| keys.get("scheduler").is_some_and(|table| table.get(key).is_some());
        config.scheduler.listed_first &= has("listed_first") || !has("order");
        Ok(config)
    }

    pub fn admin_gid(&self) -> Result<Option<u32>, BadKey> {
        let look_up = |name: &String| match nix::unistd::Group::from_name(name) {
            Ok(Some(group)) => Ok(group.gid.as_raw()),
            _ => Err(BadKey::new("admin_group", format!("there is no user group {name:?}"))),
        };
        self.admin_group.as_ref().map(look_up).transpose()
    }

    /// Where `auto` looks for gangs, if it is switched on.
    pub fn scope(&self) -> Result<ScanScope, BadKey> {
        let include = self.auto_include.filter().map_err(|error| error.within("auto_include"))?;
        let exclude = self.auto_exclude.filter().map_err(|error| error.within("auto_exclude"))?;
        let us = rustix::process::geteuid();
        let user = (!us.is_root()).then_some(us.as_raw());
        Ok(ScanScope { include, exclude, user, ..ScanScope::default() })
    }

    fn check(&self) -> Result<(), BadKey> {
        if self.version != VERSION {
            let cause = format!("version is {}, and this release reads {VERSION}", self.version);
            return Err(BadKey::new("version", cause));
        }
        if !SAMPLE_PERIODS.contains(&self.sample_period) {
            let cause = format!("sample_period is {:?}; give 100us to 10ms", self.sample_period);
            return Err(BadKey::new("sample_period", cause));
        }
        self.admin_gid()?;
        self.scope()?;
        self.scheduler.check().map_err(|error| BadKey::from(error).within("scheduler"))?;
        self.protect.check().map_err(|error| BadKey::from(error).within("protect"))?;
        self.detector.check().map_err(|error| BadKey::from(error).within("detector"))?;
        for (at, rule) in self.rules.iter().enumerate() {
            let clash = |other: &Rule| {
                (other.covers(&rule.name) || rule.covers(&other.name))
                    && (other.spec(), other.each, &other.progress_file)
                        != (rule.spec(), rule.each, &rule.progress_file)
            };
            let checked = match at {
                MOST_RULES => {
                    Err(BadKey::new("name", format!("there may be at most {MOST_RULES} rules")))
                }
                _ if self.rules[..at].iter().any(clash) => {
                    Err(BadKey::new("name", "an earlier rule has this name and other options"))
                }
                _ => rule.check(),
            };
            checked.map_err(|error| error.within(at).within("rule"))?;
        }
        Ok(())
    }

    pub fn from_options(options: &DaemonOptions) -> anyhow::Result<Self> {
        let mut config =
            options.config.as_deref().map_or_else(|| Ok(Self::default()), Self::load)?;
        config.gate = options.gate.unwrap_or(config.gate);
        config.remember &= !options.no_memory;
        config.record = options.record.clone().or(config.record);
        if let Some(listen) = options.metrics {
            config.metrics =
                Metrics { enabled: true, listen: listen.unwrap_or(config.metrics.listen) };
        }
        let settings = &mut config.scheduler;
        settings.meter = options.meter.unwrap_or(settings.meter);
        settings.search = options.search.unwrap_or(settings.search);
        settings.objective = options.objective.unwrap_or(settings.objective);
        settings.order = options.order.unwrap_or(settings.order);
        settings.listed_first &= options.order.is_none();
        settings.max_pause = options.max_pause.unwrap_or(settings.max_pause);
        settings.measure |= options.measure;
        settings.spread |= options.spread;
        settings.dry_run |= options.observe;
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
        for (name, table) in toml::Table::try_from(Config::default()).unwrap() {
            let keys = |value: &toml::Value| value.as_table().map(toml::Table::len);
            assert_eq!(keys(&table), shipped.get(&name).and_then(keys), "{name}");
        }
    }
}
