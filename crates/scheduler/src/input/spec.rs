//! What a registration says about a group, and the limits of that.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use types::Cpus;

use super::turn::Turn;
use super::{PAUSE_LIMITS, SettingError, within};

const LONGEST_NAME: usize = 64;
const MOST_HELPERS: usize = 16;
/// The kernel's least quota, at its usual period.
pub(crate) const LEAST_CAP: f64 = 0.01;

/// Whether a group may be made to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    /// It takes turns, and gives way to services.
    #[default]
    Batch,
    /// A service, which is never paused.
    Latency,
}

/// How far a group is kept from other tenants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Secure {
    /// Not at all.
    #[default]
    Off,
    /// It never runs at the same time as one.
    Time,
    /// It shares no core and no cache way with one, or where caches cannot be split, no time.
    Full,
}

/// Where a job stands in a list of jobs that one command runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    /// Tells that command from others.
    pub list: u64,
    /// Lower for a job that is listed earlier.
    pub place: u32,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What a registration says about a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GroupSpec {
    /// What users call it.
    pub name: String,
    /// The uid that it belongs to.
    pub user: u32,
    /// Its share of time, against other groups' weights.
    pub weight: f64,
    /// A pause limit of its own. The lower of this and the scheduler's holds.
    #[serde(with = "humantime_serde")]
    pub max_pause: Option<Duration>,
    /// It is never paused.
    pub never_pause: bool,
    /// Its user's other groups wait for it, unless there is room for them beside it.
    #[serde(skip_serializing_if = "is_default")]
    pub urgent: bool,
    /// Its place among the jobs of one `run`.
    #[serde(skip_serializing_if = "is_default")]
    pub listing: Option<Listing>,
    /// It has processes on other machines too, so it is paused only in turns on the wall clock.
    #[serde(skip_serializing_if = "is_default")]
    pub spans_nodes: bool,
    /// It runs only in this turn on the wall clock.
    #[serde(skip_serializing_if = "is_default")]
    pub turn: Option<Turn>,
    /// Its class.
    #[serde(skip_serializing_if = "is_default")]
    pub class: Class,
    /// The CPUs that it reserves, which are rounded up to whole cores.
    #[serde(skip_serializing_if = "is_default")]
    pub cpus: Option<u32>,
    /// The most that it and those who work for it may use.
    #[serde(skip_serializing_if = "is_default")]
    pub cpu_cap: Option<Cpus>,
    /// The processes that work for it, by name or PID.
    #[serde(skip_serializing_if = "is_default")]
    pub helpers: Vec<String>,
    /// The latency that it is to stay under.
    #[serde(skip_serializing_if = "is_default", with = "humantime_serde")]
    pub slo: Option<Duration>,
    /// Where the daemon reads its latency.
    #[serde(skip_serializing_if = "is_default")]
    pub slo_source: Option<String>,
    /// The quantile that is read.
    #[serde(skip_serializing_if = "is_default")]
    pub slo_quantile: Option<f64>,
    /// The most requests a second that it can serve.
    #[serde(skip_serializing_if = "is_default")]
    pub peak_load: Option<f64>,
    /// How far it is kept from other tenants.
    #[serde(skip_serializing_if = "is_default")]
    pub secure: Secure,
    /// The groups that have the same one trust each other. Without one, it trusts none.
    #[serde(skip_serializing_if = "is_default")]
    pub tenant: Option<String>,
}

impl Default for GroupSpec {
    fn default() -> Self {
        Self {
            name: String::new(),
            user: 0,
            weight: 1.0,
            max_pause: None,
            never_pause: false,
            urgent: false,
            listing: None,
            spans_nodes: false,
            turn: None,
            class: Class::Batch,
            cpus: None,
            cpu_cap: None,
            helpers: Vec::new(),
            slo: None,
            slo_source: None,
            slo_quantile: None,
            peak_load: None,
            secure: Secure::Off,
            tenant: None,
        }
    }
}

impl GroupSpec {
    /// A group of this name, with every default.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    pub(crate) fn may_pause(&self) -> bool {
        !self.never_pause && !self.spans_nodes && self.turn.is_none() && self.class == Class::Batch
    }

    /// Where a cache cannot be split, a fully secure group takes turns instead.
    pub(crate) fn needs_time(&self, has_room: bool) -> bool {
        self.secure == Secure::Time || self.secure == Secure::Full && !has_room
    }

    /// Checks the name and the values. Names are plain, so they are safe in any report.
    pub fn check(&self) -> Result<(), SettingError> {
        let plain = |c: char| c.is_alphanumeric() || "._-@:".contains(c);
        if !(1..=LONGEST_NAME).contains(&self.name.len()) || !self.name.chars().all(plain) {
            let shown: String = self.name.chars().take(LONGEST_NAME).collect();
            return Err(SettingError(
                "name",
                format!(
                    "bad group name {shown:?}; use 1 to {LONGEST_NAME} letters, digits and . _ - @ :"
                ),
            ));
        }
        within("weight", self.weight, 0.01..=100.0)?;
        within("tenant", self.tenant.as_ref().map_or(1, String::len), 1..=LONGEST_NAME).map_err(
            |_| SettingError("tenant", format!("a tenant's name has 1 to {LONGEST_NAME} bytes")),
        )?;
        within("cpus", self.cpus.unwrap_or(1), 1..=8192)?;
        within("cpu_cap", self.cpu_cap.map_or(1.0, |cap| cap.0), LEAST_CAP..=8192.0)?;
        within("slo_quantile", self.slo_quantile.unwrap_or(0.5), 0.01..=0.9999)?;
        within("peak_load", self.peak_load.unwrap_or(1.0), 0.001..=1e12)?;
        let targets = Duration::from_micros(1)..=Duration::from_secs(3600);
        self.slo.map_or(Ok(()), |target| within("slo", target, targets))?;
        if self.slo.is_some() && self.class != Class::Latency {
            return Err(SettingError(
                "class",
                "a group with an slo is of the class latency".into(),
            ));
        }
        let is_plain =
            self.class == Class::Batch && self.secure == Secure::Off && self.cpus.is_none();
        if self.turn.is_some() && (self.never_pause || self.urgent || !is_plain) {
            let cause = "a group with a turn must be of the batch class, and cannot be urgent, secure, never paused or on reserved cores";
            return Err(SettingError("turn", cause.into()));
        }
        let unfit =
            |helper: &String| !(1..=LONGEST_NAME).contains(&helper.len()) || helper.contains('/');
        if self.helpers.len() > MOST_HELPERS || self.helpers.iter().any(unfit) {
            let cause = format!(
                "give at most {MOST_HELPERS} helpers, each a PID or a process's name, not a path"
            );
            return Err(SettingError("helpers", cause));
        }
        self.max_pause.map_or(Ok(()), |limit| within("max_pause", limit, PAUSE_LIMITS))
    }
}
