//! What the scheduler is told. Traces store these types, so a change to their serialised form needs a
//! new trace version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use types::{CpuSet, Cpus, GroupId, Machine, Reading, Sample, Strain, Topology};

use super::protection::Protection;
use super::settings::Settings;
use super::spec::GroupSpec;
use super::turn::{Clock, Turn};

/// What a service's source said.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ServiceReading {
    /// At the SLO's quantile. `None` if there were no requests.
    pub latency: Option<Duration>,
    /// Requests a second. `None` if the source does not say.
    pub load: Option<f64>,
    /// What the daemon saw meanwhile. Without it, every miss is blamed on batch work.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub strain: Option<Strain>,
}

/// What was learnt about one user's program at one width.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ProgramRecord {
    /// The uid that ran it.
    pub user: u32,
    /// As in [`Reading::program`](types::Reading::program).
    pub program: u64,
    /// The CPUs that it used alone.
    pub cpus: Cpus,
    /// How badly it shares CPUs: 0 if it only gets less of them, about 1 if it spins at barriers.
    pub spin: f64,
    /// Its speed when calmed, over its share of the CPUs. `None` if that was not measured.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calm: Option<f64>,
}

/// A gang that was found among running processes. To the scheduler it is a group that is busy already.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gang {
    /// Its name, owner and options. Inside a job, these are the job's but for the name.
    pub spec: GroupSpec,
    /// The group that it was found in. That group's weight is divided among its gangs, and what is left of
    /// it is not paused meanwhile.
    pub job: Option<GroupId>,
    /// The CPUs that it was seen to want.
    pub cpus: Cpus,
    /// Where its busy threads may run.
    pub allowed: CpuSet,
    /// As in [`Reading::program`](types::Reading::program).
    pub program: Option<u64>,
}

/// Something that the scheduler must know.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    /// A group was registered, or more processes joined it.
    Arrive(GroupId, GroupSpec),
    /// A gang was found. It ends with [`Event::Leave`], before its job does.
    Discover(GroupId, Box<Gang>),
    /// A group ended or was let go.
    Leave(GroupId),
    /// Its owner is signalling a group (`true`), which must be left alone until they are done.
    Hold(GroupId, bool),
    /// A group could not be paused, for this reason.
    Unpausable(GroupId, String),
    /// The plan could not be applied, so for now every group is running.
    Unapplied,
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
    Latency(GroupId, Option<ServiceReading>),
    /// A group is to be treated as a suspect (`true`), or no longer.
    Suspect(GroupId, bool),
    /// An earlier daemon learnt these, oldest first. Until it is told this, the scheduler keeps no records.
    Recall(Vec<ProgramRecord>),
    /// The wall clock was read. It is taken to keep pace with the scheduler's time until the next reading.
    Clock(Clock),
    /// A cluster manager says that exactly these groups span nodes, and gives each this turn, or none for now.
    Turns(BTreeMap<GroupId, Option<Turn>>),
    /// What kind of job a group is was found out within a window. The reading measures nothing.
    Identify(GroupId, Box<Reading>),
}
