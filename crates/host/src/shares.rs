//! Applies a plan's shares to the groups, and takes the readings that the policies need.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use engine::{GroupId, Plan, Sample, Topology};

use crate::forks::Forks;
use crate::group::Group;
use crate::knobs::Knobs;
use crate::limits::{Limit, Members, Tools};
use crate::resctrl::Resctrl;
use crate::workers::{Client, Workers};
use crate::{Host, affinity, cgroups, cookies, masks, topology};

/// How often limits are read back, and newcomers put under them.
const RECHECK_EVERY: Duration = Duration::from_secs(1);

/// What the groups' shares have in common.
#[derive(Debug)]
pub(crate) struct Commons {
    pub sys_root: PathBuf,
    controllers: Knobs,
    pub resctrl: Resctrl,
    /// The masks in force.
    pub ways: BTreeMap<GroupId, u64>,
    ways_fault: Option<String>,
    checked: Instant,
    /// Processes have been registered since the last plan.
    newcomers: bool,
    workers: Workers,
    /// Counts forks, and follows no group's membership.
    counter: Option<std::io::Result<Forks>>,
    seen: BTreeSet<i32>,
}

impl Commons {
    pub fn new(sys_root: &Path) -> Self {
        Self {
            sys_root: sys_root.into(),
            controllers: Knobs::default(),
            resctrl: Resctrl::new(sys_root),
            ways: BTreeMap::new(),
            ways_fault: None,
            checked: Instant::now(),
            newcomers: false,
            workers: Workers::default(),
            counter: None,
            seen: BTreeSet::new(),
        }
    }
}

/// How many ways the last-level cache has, or why it cannot be split.
pub fn cache_ways(sys_root: &Path) -> Result<u32, String> {
    Resctrl::new(sys_root).ways().map(|ways| ways.count)
}

impl Host {
    /// Reads the topology and resctrl from here instead of `/sys`. Call it before any plan.
    pub fn set_sys_root(&mut self, sys_root: &Path) {
        self.commons = Commons::new(sys_root);
    }

    /// The cores and caches, as they are now.
    pub fn topology(&self) -> Topology {
        let mut topology = topology::read(&self.commons.sys_root);
        topology.ways = self.commons.resctrl.ways().ok();
        topology
    }

    /// Why a group is not held to its CPUs, its cap and its ways, for each that it is not.
    pub fn limit_faults(&self, id: GroupId) -> [Option<&str>; 3] {
        let limits = self.groups.get(&id).map(|group| &group.limits);
        let ways =
            self.commons.ways_fault.as_deref().filter(|_| self.commons.ways.contains_key(&id));
        [
            limits.and_then(|l| l.cpus_fault.as_deref()),
            limits.and_then(|l| l.cap_fault.as_deref()),
            ways,
        ]
    }

    /// The name of a cgroup or a resctrl group that is made for a group's limits.
    pub(crate) fn name_for(&self, id: GroupId) -> String {
        let us = std::process::id() as i32;
        format!("{}{us}-{}-group{}", cgroups::PREFIX, self.started, id.0)
    }

    pub(crate) fn limit(&mut self, id: GroupId, wanted: &Limit, recheck: bool) {
        let Some(limits) = self.groups.get(&id).map(|group| &group.limits) else { return };
        if limits.in_force == *wanted && (!recheck || *wanted == Limit::default()) {
            return;
        }
        let Some(old) =
            limits.by_affinity().filter(|_| limits.in_force.cpus != wanted.cpus).cloned()
        else {
            return self.set_limit(id, wanted, recheck);
        };
        // A thread that inherits the old mask unseen would later seem to have chosen it.
        let known = self.threads_now(id);
        self.set_limit(id, wanted, recheck);
        for &tid in self.threads_now(id).difference(&known) {
            if affinity::of(tid).as_ref() == Some(&old) {
                // One that we may not set has changed its user, and is beyond any limit of ours.
                let _ = masks::set(tid, self.groups[&id].limits.held.as_ref());
            }
        }
    }

    fn threads_now(&mut self, id: GroupId) -> BTreeSet<i32> {
        self.follow_forks();
        self.update(id);
        self.groups[&id].all_pids().into_iter().flat_map(|pid| self.procs.threads(pid)).collect()
    }

    fn set_limit(&mut self, id: GroupId, wanted: &Limit, recheck: bool) {
        let name = self.name_for(id);
        let Some(group) = self.groups.get_mut(&id) else { return };
        let dirs = group.freezers.iter().map(|ours| ours.dir.clone());
        let dirs = dirs.chain(group.foreigns.iter().map(|theirs| theirs.dir.clone())).collect();
        let members = Members { pids: group.all_pids().into_iter().collect(), dirs, name };
        let Commons { sys_root, controllers, .. } = &mut self.commons;
        let mut tools = Tools { procs: &self.procs, sys_root, log: &mut self.log, controllers };
        group.limits.apply(&mut tools, &members, wanted, recheck);
    }

    /// Lifts a departing group's limits. Its processes can return to their own cgroup only once
    /// that passes no controller on.
    pub(crate) fn unlimit(&mut self, id: GroupId) {
        self.limit(id, &Limit::default(), false);
        let freezers = self.groups.get(&id).into_iter().flat_map(|group| &group.freezers);
        let homes = freezers.filter_map(|freezer| freezer.dir.parent());
        let homes: Vec<&Path> = homes.filter(|home| home.join("cgroup.type").exists()).collect();
        self.commons.controllers.undo(&self.procs, &mut self.log, |change| {
            matches!(change, crate::undo::Change::Controller(dir, _) if homes.contains(&dir.as_path()) || !dir.exists())
        });
    }

    /// Takes groups off the CPUs that pass to a new owner, who must never find them there.
    pub(crate) fn vacate(&mut self, plan: &Plan) {
        let owned: engine::CpuSet =
            plan.shares.values().flat_map(|s| &s.own_cpus).flat_map(|c| c.iter()).collect();
        for (id, share) in plan.shares.iter().filter(|_| !owned.is_empty()) {
            let Some(now) = self.groups.get(id).map(|group| group.limits.in_force.clone()) else {
                continue;
            };
            let kept = now.cpus.as_ref().zip(share.cpus.as_ref()).map(|(old, new)| old.and(new));
            let cpus = kept.filter(|kept| !kept.is_empty()).or_else(|| share.cpus.clone());
            self.limit(*id, &Limit { cpus, floats: share.floats, ..now }, false);
        }
    }

    pub(crate) fn share_out(&mut self, plan: &Plan) {
        let recheck = self.commons.newcomers || self.commons.checked.elapsed() >= RECHECK_EVERY;
        if recheck {
            self.commons.checked = Instant::now();
        }
        let limited = |(id, group): &(&GroupId, &Group)| {
            plan.shares.contains_key(id) || group.limits.in_force != Limit::default()
        };
        for id in self.groups.iter().filter(limited).map(|(id, _)| *id).collect::<Vec<_>>() {
            let share = plan.shares.get(&id).cloned().unwrap_or_default();
            self.limit(
                id,
                &Limit {
                    cpus: share.cpus,
                    floats: share.floats,
                    cap: share.cap,
                    yields: share.yields,
                },
                recheck,
            );
        }
        for (id, group) in &mut self.groups {
            let (secret, has) = (
                plan.shares.get(id).is_some_and(|share| share.secret),
                !group.cookies.changes().is_empty(),
            );
            if !secret {
                group.drop_cookie(&self.procs, &mut self.log);
            } else if (!has || self.commons.newcomers) && cookies::core_scheduling().is_ok() {
                let pids = group.all_pids();
                if let Err(error) =
                    cookies::give(&self.procs, &mut self.log, &mut group.cookies, &pids)
                {
                    tracing::warn!("{} gets no core-scheduling cookie: {error}", group.name);
                }
            }
        }
        self.commons.newcomers = false;
        if plan.shares.is_empty() {
            self.commons.controllers.undo(&self.procs, &mut self.log, |_| true);
        }
        let ways: BTreeMap<GroupId, u64> =
            plan.shares.iter().filter_map(|(id, s)| Some((*id, s.ways?))).collect();
        if recheck || ways != self.commons.ways {
            let class = |(id, mask): (&GroupId, &u64)| {
                let threads = self
                    .groups
                    .get(id)?
                    .all_pids()
                    .into_iter()
                    .flat_map(|pid| self.procs.threads(pid));
                Some((self.commons.resctrl.class(&self.name_for(*id)), (*mask, threads.collect())))
            };
            let classes = ways.iter().filter_map(class).collect();
            let outcome =
                self.commons.resctrl.apply(&self.procs, &mut self.log, plan.common_ways, &classes);
            (self.commons.ways, self.commons.ways_fault) =
                (ways, outcome.err().map(|error| error.to_string()));
        }
    }

    /// Has the next [`Self::apply`] put newcomers under their groups' limits, and the next
    /// [`Self::read_offload`] look for workers.
    pub(crate) fn doubt_limits(&mut self) {
        self.commons.newcomers = true;
        self.commons.workers.searched = None;
    }

    /// Adds the work done on the groups' behalf to a sample. `helpers` has each group's, by name or PID.
    pub fn read_offload<'a>(
        &mut self,
        sample: &mut Sample,
        helpers: impl Fn(GroupId) -> &'a [String],
    ) {
        let workers = &mut self.commons.workers;
        sample.shared_work = workers.take(&self.procs);
        for (id, reading) in &mut sample.groups {
            reading.offloaded = Some(workers.dedicated.remove(id).unwrap_or_default());
        }
        if workers.is_due() {
            let client = |(id, group): (&GroupId, &Group)| {
                (*id, Client { pids: group.all_pids(), helpers: helpers(*id) })
            };
            workers.search(&self.procs, &self.groups.iter().map(client).collect());
        }
    }

    /// Call instead of [`Self::read_offload`], so that what is done meanwhile is never charged.
    pub fn forget_offload(&mut self) {
        self.commons.workers = Workers::default();
    }

    /// Adds the machine's memory bandwidth to a sample.
    pub fn read_bandwidth(&mut self, sample: &mut Sample) {
        sample.bandwidth = self.commons.resctrl.take_bandwidth();
    }

    /// Adds each group's forks to a sample: by the kernel's events, or without those, by the
    /// processes that are new. Without a sample, it stops counting.
    pub fn read_forks(&mut self, sample: Option<&mut Sample>) {
        let Some(sample) = sample else { return self.commons.counter = None };
        let mut counter = self.commons.counter.get_or_insert_with(Forks::open).as_mut().ok();
        let births = counter
            .as_mut()
            .map(|counter| counter.drain(|_, _| false).children)
            .unwrap_or_default();
        let before = std::mem::take(&mut self.commons.seen);
        for (id, group) in &self.groups {
            let pids = group.all_pids();
            counter
                .iter_mut()
                .for_each(|counter| pids.iter().for_each(|pid| counter.follow(*pid, *id)));
            let known = pids.iter().filter(|pid| before.contains(pid)).count();
            let new = if known == 0 { 0 } else { pids.len() - known };
            let forks = births.values().filter(|owner| *owner == id).count().max(new);
            sample.groups.entry(*id).and_modify(|reading| reading.forks = Some(forks as u32));
            self.commons.seen.extend(pids);
        }
    }
}
