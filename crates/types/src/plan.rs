//! What is wanted: which groups are paused, and what each is held to.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::units::{Cpus, GroupId};

/// What a group is held to. Whatever is `None` is as the group had it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Share {
    /// Where it may run.
    pub cpus: Option<CpuSet>,
    /// They only keep it off other groups' cores.
    pub floats: bool,
    /// Those of them that no other group may use.
    pub own_cpus: Option<CpuSet>,
    /// The most CPU time that its own processes may use.
    pub cap: Option<Cpus>,
    /// The mask of the cache ways that are its alone.
    pub ways: Option<u64>,
    /// It gives a CPU up at once to anything else that wants it.
    pub yields: bool,
    /// What it has used is sanitised before anyone else gets it.
    pub secret: bool,
    /// Why, for each claim.
    pub reasons: BTreeSet<String>,
}

/// Sends each CPU of `from` to the CPU of `to` that has the same rank.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Where the group had pinned itself.
    pub from: CpuSet,
    /// Where it is to run.
    pub to: CpuSet,
}

/// How a group's threads are to wait.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Lease {
    /// They give up their CPU. Otherwise they wait as they like, since they have room when they run.
    pub calm: bool,
    /// The CPUs that are its own meanwhile. Unless it is calm, each of its threads is kept on one of them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpus: Option<CpuSet>,
}

/// The whole wanted state. Whatever it leaves out returns to how it was.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// Tags the sample that ends this window.
    pub window: u64,
    /// When that sample is due.
    pub until: Duration,
    /// The groups to pause.
    pub paused: BTreeSet<GroupId>,
    /// The groups that run need every CPU, so those that are paused are not to use even an idle one.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub exclusive: bool,
    /// The groups to run on other CPUs.
    pub moves: BTreeMap<GroupId, Move>,
    /// For groups that can be calmed. One that has none goes by the load that it sees.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub leases: BTreeMap<GroupId, Lease>,
    /// Whether the window is measured in full: profiles, machine load and every pause.
    pub measure: bool,
    /// Whether the scheduler would use time for a step of search.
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
