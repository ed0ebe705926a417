//! What goes into the engine and what comes out. Traces store these types, so a change to their
//! serialised form needs a new trace version.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::policy::LEAST_CAP;
use crate::settings::{PAUSE_LIMITS, within};
use crate::{
    CpuSet, Cpus, GroupId, Joules, Profile, Protection, SettingError, Settings, Share, Signal,
    Topology,
};

const LONGEST_NAME: usize = 64;
const MOST_HELPERS: usize = 16;

/// The CPUs that we may use, and what can be measured on them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    /// Online, and within our affinity and cpuset.
    pub cpus: CpuSet,
    /// Their number, or our CPU quota if that is less.
    pub capacity: Cpus,
    /// Whether readings can carry profiles.
    pub profiles: bool,
    /// Whether they can carry retired slots too.
    #[serde(default)]
    pub counters: bool,
}

/// Whether a group may be made to wait.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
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
#[non_exhaustive]
pub enum Secure {
    /// Not at all.
    #[default]
    Off,
    /// It never runs at the same time as one.
    Time,
    /// It shares no core and no cache way with one, or where caches cannot be split, no time.
    Full,
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What a registration says about a group.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GroupSpec {
    /// What users call it.
    pub name: String,
    /// The uid that it belongs to.
    pub user: u32,
    /// Its claim to time, against other groups' weights.
    pub weight: f64,
    /// A pause limit of its own. The lower of this and the scheduler's holds.
    #[serde(with = "humantime_serde")]
    pub max_pause: Option<Duration>,
    /// It is never paused.
    pub never_pause: bool,
    /// It has processes on other machines too, so it is never paused.
    #[serde(skip_serializing_if = "is_default")]
    pub spans_nodes: bool,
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
            spans_nodes: false,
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
        !self.never_pause && !self.spans_nodes && self.class == Class::Batch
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

/// What one running group did in a window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Reading {
    /// CPU time, over all its threads.
    pub cpu: Duration,
    /// Time spent runnable but without a CPU. `None` unless read at both ends of the window.
    pub wait: Option<Duration>,
    /// Where it spent its CPU time. `None` if it was not sampled.
    pub profile: Option<Profile>,
    /// The slots that it retired, at the places of `profile`. `None` without counters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retired: Option<Profile>,
    /// The part of its pipeline slots that were retired. `None` without counters.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retiring: Option<f64>,
    /// The growth of its own count of work. `None` if it keeps none, or that was unreadable.
    pub progress: Option<f64>,
    /// Where its busy threads may run. `None` if not looked up in this window.
    pub allowed: Option<CpuSet>,
    /// Whether it has a GPU open. `None` if not looked up in this window.
    pub gpu: Option<bool>,
    /// Whether it is a virtual machine. `None` if not looked up in this window.
    pub vm: Option<bool>,
    /// Whether a virtual machine of its own is migrating. `None` if that cannot be seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub migrating: Option<bool>,
    /// CPU time that was spent outside it, for it alone. `None` if that is not looked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub offloaded: Option<Duration>,
    /// Processes that it started. `None` if they are not counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forks: Option<u32>,
}

/// The measurements of one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Sample {
    /// The [`Plan::window`] that was in force.
    pub window: u64,
    /// How long the window lasted.
    pub length: Duration,
    /// The groups that ran.
    pub groups: BTreeMap<GroupId, Reading>,
    /// The paused groups that were checked, and whether each had stayed paused.
    pub pauses: BTreeMap<GroupId, bool>,
    /// Time that the machine's CPUs were busy or stolen. `None` if it was not read.
    pub busy: Option<Duration>,
    /// Energy used by the whole machine. `None` if it cannot be read.
    pub energy: Option<Joules>,
    /// CPU time that was spent for several groups: those listed, or if none is, any that offload.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub shared_work: Vec<(Vec<GroupId>, Duration)>,
    /// Bytes a second to and from memory. `None` if it was not read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<f64>,
    /// What sanitising took for each hand-over in it. `None` if there was none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sanitising: Option<Duration>,
    /// From the system's random source, for the next slot's draw. Without it, nothing is drawn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub entropy: Option<u64>,
}

/// Something that the engine must know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A group was registered, or more processes joined it.
    Arrive(GroupId, GroupSpec),
    /// A group ended or was let go.
    Leave(GroupId),
    /// Its owner is signalling a group (`true`), which must be left alone until they are done.
    Hold(GroupId, bool),
    /// A group could not be paused, for this reason.
    Unpausable(GroupId, String),
    /// The operator said `on` or `off`.
    Enable(bool),
    /// The operator asked for every pair of groups to be measured.
    Survey,
    /// The machine changed.
    Machine(Machine),
    /// The operator changed the settings. They must have passed [`Settings::check`].
    Settings(Box<Settings>),
    /// A window ended.
    Sample(Sample),
    /// There is time for a step of search.
    Think,
    /// The cores or the caches changed.
    Topology(Topology),
    /// The operator changed the policies' settings. They must have passed [`Protection::check`].
    Protection(Box<Protection>),
    /// A service's source was read, and said this or nothing new.
    Latency(GroupId, Option<Signal>),
    /// A group is to be treated as a suspect (`true`), or no longer.
    Suspect(GroupId, bool),
}

/// Sends each CPU of `from` to the CPU of `to` that has the same rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Where the group had pinned itself.
    pub from: CpuSet,
    /// Where it is to run.
    pub to: CpuSet,
}

/// The whole wanted state. Whatever it leaves out returns to how it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Plan {
    /// Tags the sample that ends this window.
    pub window: u64,
    /// When that sample is due.
    pub until: Duration,
    /// The groups to pause.
    pub paused: BTreeSet<GroupId>,
    /// The groups to run on other CPUs.
    pub moves: BTreeMap<GroupId, Move>,
    /// Whether the window is measured in full: profiles, machine load and every pause.
    pub measure: bool,
    /// Whether the engine would use an [`Event::Think`].
    pub thinking: bool,
    /// What each group is held to.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub shares: BTreeMap<GroupId, Share>,
    /// The mask of the cache ways that are left to all who have none of their own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub common_ways: Option<u64>,
    /// Those of `paused` that must have left every CPU before any other group is resumed.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub isolated: BTreeSet<GroupId>,
}
