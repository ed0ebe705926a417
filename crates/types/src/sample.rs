//! What is measured: the machine, and what the groups did on it in one window.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::cpuset::CpuSet;
use crate::profile::Profile;
use crate::units::{Cpus, GroupId, Joules};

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

/// Those of a group's busy threads that may be waiting for each other: the threads of one process, and ranks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Team {
    /// How many they are.
    pub threads: u32,
    /// Whether a [`Lease`](crate::Lease) reaches them.
    pub is_calmable: bool,
}

/// What one running group did in a window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Reading {
    /// CPU time, over all its threads.
    pub cpu: Duration,
    /// Time spent runnable but without a CPU. `None` unless read at both ends of the window.
    pub wait: Option<Duration>,
    /// Its threads that wanted a CPU when the window ended. `None` unless it got little of what it wanted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub runnable: Option<u32>,
    /// The part of `cpu` that was spent in the kernel. `None` if that is not counted.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kernel: Option<Duration>,
    /// What its busy threads are. `None` if not looked up in this window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub team: Option<Team>,
    /// Whether some gate can pause it. `None` if not looked up in this window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gated: Option<bool>,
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
    /// A hash that names the program of its busiest process. `None` if not looked up in this window.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub program: Option<u64>,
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

/// What a service had to put up with, between two readings of its latency.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Strain {
    /// The time between the two.
    pub span: Duration,
    /// The CPU time of its threads.
    pub ran: Duration,
    /// The time that they waited for a CPU.
    pub waited: Duration,
    /// The machine's CPU time that went to no group: to a hypervisor, or to unregistered processes.
    pub lost: Duration,
}

/// The measurements of one window.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// The [`Plan::window`](crate::Plan::window) that was in force.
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

/// What one process did in user mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
pub struct CacheCounts {
    pub cycles: u64,
    pub l1_misses: u64,
    pub l2_misses: u64,
    pub llc_misses: u64,
    pub l2_write_backs: u64,
    pub l2_lines_in: u64,
    pub tlb_misses: u64,
}

impl std::ops::AddAssign for CacheCounts {
    fn add_assign(&mut self, other: Self) {
        self.cycles = self.cycles.saturating_add(other.cycles);
        self.l1_misses = self.l1_misses.saturating_add(other.l1_misses);
        self.l2_misses = self.l2_misses.saturating_add(other.l2_misses);
        self.llc_misses = self.llc_misses.saturating_add(other.llc_misses);
        self.l2_write_backs = self.l2_write_backs.saturating_add(other.l2_write_backs);
        self.l2_lines_in = self.l2_lines_in.saturating_add(other.l2_lines_in);
        self.tlb_misses = self.tlb_misses.saturating_add(other.tlb_misses);
    }
}
