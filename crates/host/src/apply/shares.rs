//! Applies a plan's shares to the groups: their CPUs, caps, cookies and cache ways.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use types::{CpuSet, GroupId, Plan, Topology};

use super::outer::OuterCgroups;
use crate::cgroup;
use crate::groups::group::Group;
use crate::groups::table::GroupTable;
use crate::limit::cookies;
use crate::limit::limits::{Limit, Members, Tools};
use crate::limit::resctrl::Resctrl;
use crate::process::affinity;
use crate::procfs::procs::Procs;
use crate::procfs::topology;
use crate::undo::log::Change;
use crate::undo::logged::LoggedSettings;

/// How often limits are read back, and newcomers put under them.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

/// How many ways the last-level cache has, or why it cannot be split.
pub fn cache_ways(sys_root: &Path) -> Result<u32, String> {
    Resctrl::new(sys_root).ways().map(|ways| ways.count)
}

/// Tries resctrl out on `work`, which should move much memory. Returns whether it did as it must, and the
/// figures. The error says why it could not be tried.
pub fn try_resctrl(sys_root: &Path, work: impl FnOnce() + Send) -> Result<(bool, String), String> {
    Resctrl::new(sys_root).try_out(work)
}

fn threads_now(table: &mut GroupTable, id: GroupId) -> BTreeSet<i32> {
    table.follow_forks();
    table.update(id);
    table.groups[&id].all_pids().into_iter().flat_map(|pid| table.procs.threads(pid)).collect()
}

/// Holds groups to their CPUs, caps and cache ways.
#[derive(Debug)]
pub struct ShareEnforcer {
    pub(crate) sys_root: PathBuf,
    pub(crate) resctrl: Resctrl,
    /// The cgroups around the groups.
    pub outer: OuterCgroups,
    /// The groups that have gained processes since the last plan.
    pub(crate) newcomers: BTreeSet<GroupId>,
    /// When this process began, which with its PID names what it makes.
    started: u64,
    controllers: LoggedSettings,
    /// The masks in force.
    ways: BTreeMap<GroupId, u64>,
    ways_fault: Option<String>,
    checked: Instant,
}

impl ShareEnforcer {
    pub(crate) fn new(procs: &Procs, sys_root: &Path) -> Self {
        Self {
            sys_root: sys_root.into(),
            resctrl: Resctrl::new(sys_root),
            outer: OuterCgroups::default(),
            newcomers: BTreeSet::new(),
            started: procs.stat(std::process::id() as i32).map_or(0, |stat| stat.starttime),
            controllers: LoggedSettings::default(),
            ways: BTreeMap::new(),
            ways_fault: None,
            checked: Instant::now(),
        }
    }

    /// The cores and caches, as they are now.
    pub fn topology(&self) -> Topology {
        let mut topology = topology::read(&self.sys_root);
        topology.ways = self.resctrl.ways().ok();
        topology
    }

    /// Why a group is not held to its CPUs, its cap and its ways, for each that it is not.
    pub fn faults<'a>(&'a self, table: &'a GroupTable, id: GroupId) -> [Option<&'a str>; 3] {
        let limits = table.groups.get(&id).map(|group| &group.limits);
        let ways = self.ways_fault.as_deref().filter(|_| self.ways.contains_key(&id));
        [
            limits.and_then(|l| l.cpus_fault.as_deref()),
            limits.and_then(|l| l.cap_fault.as_deref()),
            ways,
        ]
    }

    /// The machine's memory bandwidth since the last call.
    pub fn take_bandwidth(&mut self) -> Option<f64> {
        self.resctrl.take_bandwidth()
    }

    /// The name of a cgroup or a resctrl group that is made for a group's limits.
    pub(crate) fn name_for(&self, id: GroupId) -> String {
        let us = std::process::id() as i32;
        format!("{}{us}-{}-group{}", cgroup::PREFIX, self.started, id.0)
    }

    pub(crate) fn limit(
        &mut self,
        table: &mut GroupTable,
        id: GroupId,
        wanted: &Limit,
        recheck: bool,
    ) {
        let Some(limits) = table.groups.get(&id).map(|group| &group.limits) else { return };
        if limits.in_force == *wanted && (!recheck || *wanted == Limit::default()) {
            return;
        }
        let Some(old) =
            limits.by_affinity().filter(|_| limits.in_force.cpus != wanted.cpus).cloned()
        else {
            return self.set_limit(table, id, wanted, recheck);
        };
        // A thread that inherits the old mask unseen would later seem to have chosen it.
        let known = threads_now(table, id);
        self.set_limit(table, id, wanted, recheck);
        for &tid in threads_now(table, id).difference(&known) {
            if affinity::of(tid).as_ref() == Some(&old) {
                // One that we may not set has changed its user, and is beyond any limit of ours.
                let _ = affinity::set(tid, table.groups[&id].limits.held.as_ref());
            }
        }
    }

    fn set_limit(&mut self, table: &mut GroupTable, id: GroupId, wanted: &Limit, recheck: bool) {
        let name = self.name_for(id);
        let Some(group) = table.groups.get_mut(&id) else { return };
        let dirs = group.freezers.iter().map(|ours| ours.dir.clone());
        let dirs = dirs.chain(group.foreigns.iter().map(|theirs| theirs.dir.clone())).collect();
        let tenant_freezers =
            group.tenant_freezers.iter().map(|freezer| freezer.dir.clone()).collect();
        let members =
            Members { pids: group.all_pids().into_iter().collect(), dirs, tenant_freezers, name };
        let Self { sys_root, controllers, .. } = self;
        let mut tools = Tools { procs: &table.procs, sys_root, log: &mut table.log, controllers };
        // A cap would take the quota of a pause for the manager's own bound.
        let gate = group.priority.as_mut().filter(|gate| gate.is_held());
        let mut managed = gate.map(|gate| &mut gate.managed);
        let lifted = managed.as_mut().map(|it| it.lift(tools.procs, tools.log));
        group.limits.apply(&mut tools, &members, wanted, recheck);
        let held = managed.map(|it| it.hold(tools.log));
        let errors = [lifted, held].into_iter().flatten().filter_map(Result::err);
        table.faults.extend(errors.map(|error| (id, error.to_string())));
    }

    /// Lifts a departing group's limits. Its processes can return to their own cgroup only once
    /// that passes no controller on.
    pub(crate) fn unlimit(&mut self, table: &mut GroupTable, id: GroupId) {
        self.limit(table, id, &Limit::default(), false);
        let freezers = table.groups.get(&id).into_iter().flat_map(|group| &group.freezers);
        let homes = freezers.filter_map(|freezer| freezer.dir.parent());
        let homes: Vec<&Path> = homes.filter(|home| cgroup::is_below_v2_root(home)).collect();
        self.controllers.undo(&table.procs, &mut table.log, |change| {
            matches!(change, Change::Controller(dir, _) if homes.contains(&dir.as_path()) || !dir.exists())
        });
    }

    /// Takes groups off the CPUs that pass to a new owner, who must never find them there.
    pub(crate) fn vacate(&mut self, table: &mut GroupTable, plan: &Plan) {
        if self.checked.elapsed() >= RECHECK_EVERY
            || !self.newcomers.is_empty()
            || self.outer.has_changed(plan)
        {
            self.outer.make_way(table, plan);
        }
        let owned: CpuSet =
            plan.shares.values().flat_map(|s| &s.own_cpus).flat_map(|c| c.iter()).collect();
        for (id, share) in plan.shares.iter().filter(|_| !owned.is_empty()) {
            let Some(now) = table.groups.get(id).map(|group| group.limits.in_force.clone()) else {
                continue;
            };
            let kept = now.cpus.as_ref().zip(share.cpus.as_ref()).map(|(old, new)| old.and(new));
            let cpus = kept.filter(|kept| !kept.is_empty()).or_else(|| share.cpus.clone());
            self.limit(table, *id, &Limit { cpus, floats: share.floats, ..now }, false);
        }
    }

    pub(crate) fn share_out(&mut self, table: &mut GroupTable, plan: &Plan) {
        let recheck = self.checked.elapsed() >= RECHECK_EVERY;
        let newcomers = std::mem::take(&mut self.newcomers);
        if recheck {
            self.checked = Instant::now();
        }
        let limited = |(id, group): &(&GroupId, &Group)| {
            plan.shares.contains_key(id) || group.limits.in_force != Limit::default()
        };
        for id in table.groups.iter().filter(limited).map(|(id, _)| *id).collect::<Vec<_>>() {
            let share = plan.shares.get(&id).cloned().unwrap_or_default();
            self.limit(
                table,
                id,
                &Limit {
                    cpus: share.cpus,
                    floats: share.floats,
                    cap: share.cap,
                    yields: share.yields,
                },
                recheck || newcomers.contains(&id),
            );
        }
        for (id, group) in &mut table.groups {
            let (secret, has) = (
                plan.shares.get(id).is_some_and(|share| share.secret),
                !group.cookies.changes().is_empty(),
            );
            if !secret {
                group.drop_cookie(&table.procs, &mut table.log);
            } else if (!has || newcomers.contains(id)) && cookies::core_scheduling().is_ok() {
                let pids = group.all_pids();
                if let Err(error) =
                    cookies::give(&table.procs, &mut table.log, &mut group.cookies, &pids)
                {
                    tracing::warn!("{} gets no core-scheduling cookie: {error}", group.name);
                }
            }
        }

        if recheck || !newcomers.is_empty() || self.outer.has_changed(plan) {
            self.outer.apply(table, plan, &self.sys_root, &mut self.controllers);
        }
        if plan.shares.is_empty() {
            self.controllers.undo(&table.procs, &mut table.log, |_| true);
        }
        let ways: BTreeMap<GroupId, u64> =
            plan.shares.iter().filter_map(|(id, s)| Some((*id, s.ways?))).collect();
        if recheck || ways != self.ways || ways.keys().any(|id| newcomers.contains(id)) {
            let class = |(id, mask): (&GroupId, &u64)| {
                let threads = table
                    .groups
                    .get(id)?
                    .all_pids()
                    .into_iter()
                    .flat_map(|pid| table.procs.threads(pid));
                Some((self.resctrl.class(&self.name_for(*id)), (*mask, threads.collect())))
            };
            let classes = ways.iter().filter_map(class).collect();
            let owners = plan.shares.values().filter(|share| share.ways.is_some());
            let homes: Option<Vec<&CpuSet>> =
                owners.map(|share| share.cpus.as_ref().filter(|_| !share.floats)).collect();
            let cache_of = |cpu| topology::cache_id(&self.sys_root, cpu);
            let caches = homes
                .and_then(|homes| homes.into_iter().flat_map(CpuSet::iter).map(cache_of).collect());
            let outcome = self.resctrl.apply(
                &table.procs,
                &mut table.log,
                plan.common_ways,
                caches.as_ref(),
                &classes,
            );
            (self.ways, self.ways_fault) = (ways, outcome.err().map(|error| error.to_string()));
        }
    }
}
