//! What the scanner is told, and what it reports.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use types::{CpuSet, Cpus, GroupId};

use super::route::GateChoice;
use super::scan_scope::ScanScope;
use crate::gate::gates::Gate;
use crate::procfs::process::Identity;

/// A gang that the daemon holds.
#[derive(Clone, Debug)]
pub(crate) struct Held {
    pub job: Option<GroupId>,
    pub members: Vec<Identity>,
    pub cgroups: Vec<PathBuf>,
}

/// Where to look. [`Self::of`] begins one for a daemon.
#[derive(Clone, Debug, Default)]
pub struct ScanRequest {
    /// The jobs to look inside, by their keepers.
    pub jobs: BTreeMap<i32, GroupId>,
    /// Where to look outside jobs.
    pub scopes: Vec<ScanScope>,
    /// One gang outside the jobs is worth reporting, since there is something else for it to take turns with.
    pub has_rivals: bool,
    /// So is a gang that only its own quota holds back, though turns cannot help it.
    pub has_quota_bound: bool,
    pub(crate) gate: Gate,
    /// Each group's gate. A gang has its job's.
    pub(crate) gates: BTreeMap<GroupId, Gate>,
    pub(crate) gangs: BTreeMap<GroupId, Held>,
}

/// Some processes that are busy, wide and contended.
#[derive(Clone, Debug)]
pub struct FoundGang {
    /// Ascending.
    pub pids: Vec<i32>,
    /// The job that they are in.
    pub job: Option<GroupId>,
    /// Otherwise, the places in [`ScanRequest::scopes`] of those that cover them.
    pub scopes: Vec<usize>,
    /// Their real uid.
    pub user: u32,
    /// What the first calls itself, which may be any text.
    pub process: String,
    /// As in [`Reading::program`](types::Reading::program).
    pub program: Option<u64>,
    /// They are the ranks of one launch.
    pub are_ranks: bool,
    /// The CPUs that they want.
    pub wanted: Cpus,
    /// The CPUs that they get.
    pub got: Cpus,
    /// How often their threads go to sleep, in each second of CPU time.
    pub sleep_rate: f64,
    /// Where their busy threads may run.
    pub allowed: CpuSet,
    /// Something may be waiting for an answer from them, so pauses must be short.
    pub answers: bool,
    pub(crate) gate: Gate,
    pub(crate) members: Vec<Identity>,
    pub(crate) route: Result<GateChoice, String>,
}

impl FoundGang {
    /// Why they must not be paused, if they must not.
    pub fn objection(&self) -> Option<&str> {
        self.route.as_ref().err().map(String::as_str)
    }
}

/// What one look has found.
#[derive(Debug, Default)]
pub struct ScanResult {
    /// Gangs that have another to take turns with.
    pub gangs: Vec<FoundGang>,
    /// Those that would be such gangs, but for an objection.
    pub left: Vec<FoundGang>,
    /// Held gangs to let go, and why. One that has only changed is found again.
    pub release: Vec<(GroupId, String)>,
    /// Held gangs that have begun to answer on sockets.
    pub answering: Vec<GroupId>,
    /// Processes that were born in a gang's cgroup, and do not belong there.
    pub strays: Strays,
    /// How long to wait before the next look.
    pub rest: Duration,
}

impl ScanResult {
    /// Whether there is nothing to act on.
    pub fn is_empty(&self) -> bool {
        self.gangs.is_empty()
            && self.release.is_empty()
            && self.answering.is_empty()
            && self.strays.0.is_empty()
    }
}

/// Processes, and the cgroup that each is to leave.
#[derive(Debug, Default)]
pub struct Strays(pub(crate) Vec<(i32, PathBuf)>);
