//! What passes over the daemon's socket: one JSON object a line, a reply for each request.

pub mod options;
pub mod rule;
pub mod source;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use scheduler::report::{GroupStatus, Phase, Status};
use serde::{Deserialize, Serialize};
use types::Watts;

use rule::Rule;

pub const VERSION: u32 = 1;
pub const LONGEST_REQUEST: u64 = 64 * 1024;
/// The most names that one client, or one user, may reserve.
pub const MOST_JOBS: usize = 10_000;
/// The most waiting jobs of one `run` that are listed, and the most bytes of a command that are kept.
pub const MOST_LISTED: usize = 100;
const LONGEST_SHOWN: usize = 256;
/// How far back a [`Timeline`] goes.
pub const TIMELINE_SPAN: Duration = Duration::from_secs(20);

/// As much of a command as is shown, on one line and harmless to a terminal.
pub fn shown(command: &str) -> String {
    let tamed = crate::base::tame_line(command);
    tamed[..tamed.floor_char_boundary(LONGEST_SHOWN)].to_owned()
}

/// Jobs that have yet to start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    pub count: usize,
    /// The first of them, in order.
    pub next: Vec<Queued>,
    /// How far each batch has come.
    #[serde(default)]
    pub batches: Vec<BatchCounts>,
}

/// The jobs of one batch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BatchCounts {
    /// Those that have succeeded.
    pub done: usize,
    pub failed: usize,
    pub running: usize,
    pub waiting: usize,
    /// A guess at the seconds until all have ended.
    pub left_s: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queued {
    pub name: String,
    pub command: String,
}

/// The groups that span nodes, as a cluster manager's agent knows them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    /// By group's name. A group with no turn is not paused.
    pub turns: BTreeMap<String, Option<scheduler::Turn>>,
    /// The turns lapse, unless they are given again within this time.
    #[serde(with = "humantime_serde")]
    pub lease: Duration,
    /// Why the agent can give no turns, if it cannot.
    #[serde(default)]
    pub trouble: Option<String>,
    /// The clock's estimated error, if it is synchronised. The service's sandbox does not let the daemon ask.
    #[serde(default, with = "humantime_serde")]
    pub clock_error: Option<Duration>,
}

impl Assignment {
    pub fn new(
        turns: BTreeMap<String, Option<scheduler::Turn>>,
        lease: Duration,
        trouble: Option<String>,
    ) -> Self {
        Self { turns, lease, trouble, clock_error: host::clock_error().unwrap_or_default() }
    }
}

/// How far turns across nodes can be relied on.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TurnsReport {
    /// How far apart the nodes' clocks may be. `None` if this one is not synchronised.
    pub skew_s: Option<f64>,
    pub clock_steps: u64,
    pub clock_doubt: Option<String>,
    pub view_doubt: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Envelope {
    pub version: u32,
    #[serde(flatten)]
    pub request: Request,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Answers with the next free `jobN` names, and keeps them until the connection closes.
    Reserve {
        count: usize,
    },
    /// Answers with warnings.
    Register(Registration),
    /// Answers with warnings.
    Rule(Rule),
    Unregister {
        name: String,
    },
    /// Stops pausing these groups, until told otherwise or until the connection closes.
    Hold {
        names: Vec<String>,
        held: bool,
    },
    Enable {
        enabled: bool,
    },
    /// Says which jobs of this connection's `run` have yet to start, for `status` to show.
    Queue(Queue),
    /// Has a private daemon start the shared one, for a client that is inside one of its jobs.
    StartShared,
    /// Has gangs looked for among the caller's processes, or with `below` among that process and its
    /// descendants, until the connection closes. Answers with warnings.
    Auto {
        below: Option<i32>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        gate: Option<host::Gate>,
    },
    /// Answers with a line for each thing that has been done for this connection's `Auto` since it last asked.
    News,
    Turns(Assignment),
    Survey,
    /// Ends a daemon that was started on demand, so that the service can take up its groups.
    HandOver,
    Status,
    Timeline,
    Explain,
    /// Answers with the gains of the jobs that this connection has named, ended or not.
    Gains,
    Matrix,
}

impl Request {
    /// The newest version of this request, which is the one that is sent. A daemon passes over the keys that it
    /// does not know, so one that is too old for them must refuse the whole.
    pub fn version(&self) -> u32 {
        match self {
            Self::Register(_) | Self::Auto { .. } => 4,
            _ => VERSION,
        }
    }
}

options::with_options! {
/// Options that are left out stay as they are, in a group that exists.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Registration {
    pub name: String,
    pub pids: Vec<i32>,
    /// The processes are keepers.
    pub keepers: bool,
    /// They are in another manager's cgroups, and must stay there.
    pub in_place: bool,
    /// They are part of a job that has processes on other machines too.
    pub spans_nodes: bool,
    pub weight: Option<f64>,
    #[serde(with = "humantime_serde")]
    pub max_pause: Option<Duration>,
    pub never_pause: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub urgent: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<scheduler::Turn>,
    /// How it is paused, if not as the daemon's groups are.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gate: Option<host::Gate>,
    /// The gangs inside the job may take turns with each other. It needs `keepers`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub gangs: bool,
    /// What the user asked to run, for `status` to show.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    #[serde(with = "crate::base::any_path::optional")]
    pub progress_file: Option<PathBuf>,
    /// The QMP socket of the first process, which is asked whether it is migrating.
    #[serde(with = "crate::base::any_path::optional")]
    pub qmp: Option<PathBuf>,
}
}

impl Registration {
    /// Applies its options to `spec`, and checks the result.
    pub fn onto(&self, mut spec: scheduler::GroupSpec) -> anyhow::Result<scheduler::GroupSpec> {
        spec.name.clone_from(&self.name);
        spec.weight = self.weight.unwrap_or(spec.weight);
        spec.max_pause = self.max_pause.or(spec.max_pause);
        spec.never_pause |= self.never_pause;
        spec.urgent |= self.urgent;
        spec.turn = self.turn.or(spec.turn);
        spec.spans_nodes |= self.spans_nodes;
        self.options().onto(&mut spec);
        options::check(&spec).map_err(crate::base::bad)?;
        Ok(spec)
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T> {
    Ok(T),
    /// The request was at fault, and nothing was changed.
    Refused(String),
    Failed(String),
}

impl<T> From<anyhow::Result<T>> for Reply<T> {
    fn from(result: anyhow::Result<T>) -> Self {
        match result {
            Ok(value) => Self::Ok(value),
            Err(error) if error.is::<crate::base::BadInput>() => {
                Self::Refused(format!("{error:#}"))
            }
            Err(error) => Self::Failed(format!("{error:#}")),
        }
    }
}

impl<T> Reply<T> {
    pub fn into_result(self) -> anyhow::Result<T> {
        match self {
            Self::Ok(value) => Ok(value),
            Self::Refused(cause) => Err(crate::base::bad(cause)),
            Self::Failed(cause) => Err(anyhow::anyhow!(cause)),
        }
    }
}

/// The object that `status --json` prints.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    pub version: u32,
    #[serde(flatten)]
    pub status: Status<GroupReport>,
    /// The gangs that have been found. In the schedule, a gang goes by its job's name, or has none.
    #[serde(default)]
    pub gangs: Vec<GangReport>,
    /// What would be gangs, were there not a reason to leave it alone.
    #[serde(default)]
    pub left_alone: Vec<LeftAlone>,
    /// Gangs are being looked for outside jobs too.
    #[serde(default)]
    pub auto: bool,
    /// `None` if no group spans nodes.
    #[serde(default)]
    pub turns: Option<TurnsReport>,
    #[serde(default)]
    pub rules: Vec<RuleReport>,
    #[serde(default)]
    pub waiting: Queue,
    /// The gate for groups that name none. An earlier release has none here, and stops them.
    #[serde(default)]
    pub gate: Option<host::Gate>,
    pub energy_source: Option<String>,
    /// The machine's power over the last few seconds. Only operators are told.
    pub watts: Option<Watts>,
    pub sampling: Option<Sampling>,
    pub daemon_pid: u32,
    pub guardian_pid: Option<u32>,
    /// How long after it was due a slot switch was complete, over the last thousand.
    pub switch_late_p99_ms: Option<f64>,
    #[serde(default)]
    pub max_pause_s: f64,
    #[serde(default)]
    pub restore_failures: u64,
    /// The last reload was refused.
    #[serde(default)]
    pub config_refused: bool,
    /// A secure group has not always been kept apart. `on` clears this.
    #[serde(default)]
    pub isolation_lost: bool,
    /// These three are for operators only.
    pub handovers: Option<host::Handovers>,
    pub exposure: Option<ExposureReport>,
    /// Where its counts come from, if it is on: `counters`, `replay`, or `unavailable`.
    pub detector: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beside {
    pub group: String,
    pub other: String,
    pub share: f64,
}

/// By group, the part of its run time that it spent beside each other one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ExposureReport {
    pub core: BTreeMap<String, BTreeMap<String, f64>>,
    pub cache: BTreeMap<String, BTreeMap<String, f64>>,
    /// On a cache.
    pub worst: Option<Beside>,
    /// The least that that could be, were each busy group one thread.
    pub bound: Option<f64>,
    pub slots: u64,
    pub lost_records: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GangReport {
    #[serde(flatten)]
    pub group: GroupReport,
    /// The name of the group that it is inside.
    pub job: Option<String>,
    /// The places in the schedule of the slots that it runs in.
    pub slots: Vec<usize>,
    pub max_pause_s: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LeftAlone {
    pub pids: Vec<i32>,
    /// What the first of them calls itself, which may be any text.
    pub process: String,
    pub user: u32,
    pub reason: String,
}

impl Report {
    /// The schedule with the gangs in it, in place of their jobs.
    pub fn turns(&self) -> Vec<Vec<String>> {
        let is_split =
            |name: &&String| self.gangs.iter().any(|gang| gang.job.as_ref() == Some(*name));
        let name_all = |(at, slot): (usize, &Vec<String>)| {
            let gangs = self.gangs.iter().filter(|gang| gang.slots.contains(&at));
            let whole = slot.iter().filter(|name| !is_split(name));
            whole.chain(gangs.map(|gang| &gang.group.status.name)).cloned().collect()
        };
        self.status.schedule.iter().enumerate().map(name_all).collect()
    }

    /// The groups, and then the gangs.
    pub fn groups_and_gangs(&self) -> impl Iterator<Item = &GroupReport> {
        self.status.groups.iter().chain(self.gangs.iter().map(|gang| &gang.group))
    }

    /// Ranks reports by how much they say of the groups that are `ours`: a settled schedule
    /// first, then the most groups.
    pub fn worth(&self, ours: impl Fn(&str) -> bool) -> (u8, usize) {
        let stage = match self.status.phase {
            Phase::Enforcing => 2,
            _ => u8::from(
                !self.status.contending.is_empty()
                    || self.status.groups.iter().any(|it| it.status.calm),
            ),
        };
        let names = self.status.groups.iter().map(|group| &group.status.name);
        let jobs = self.gangs.iter().flat_map(|gang| &gang.job);
        (stage, names.chain(jobs).filter(|name| ours(name)).count())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sampling {
    /// The one that paces the samples.
    pub event: String,
    /// Whether they carry retired slots.
    pub counters: bool,
    #[serde(flatten)]
    pub health: pmu::Health,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleReport {
    pub name: String,
    pub matches: String,
    /// It comes from the config.
    pub configured: bool,
    pub groups: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timeline {
    /// By group: when each recent pause began and ended, oldest first. One under way ends at 0.
    pub pauses_ms_ago: BTreeMap<String, Vec<(u64, u64)>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct GroupReport {
    #[serde(flatten)]
    pub status: GroupStatus,
    pub pids: Vec<i32>,
    /// What the first of them calls itself, which may be any text.
    pub process: Option<String>,
    /// What `run` or `exec` was asked to run. `status` and `top` fill it in for other groups.
    pub command: Option<String>,
    /// Its owner has stopped it. `status` and `top` look this up themselves.
    #[serde(default)]
    pub stopped: bool,
    #[serde(default)]
    pub urgent: bool,
    pub gate: String,
    /// By the shim's count: how often its threads have left a CPU, and how often unwillingly.
    pub switches: Option<u64>,
    pub preemptions: Option<u64>,
    /// The detector suspects it now, and has begun to so many times.
    #[serde(default)]
    pub suspect: bool,
    #[serde(default)]
    pub alerts: u64,
}
