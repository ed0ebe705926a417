//! Applies what a plan means for the cgroups around the groups: the fence about reserved cores, and the
//! weights above batch work.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use types::{CpuSet, Plan, Share};

use super::group::Group;
use super::roster::Roster;
use crate::limit::fence::{Fence, Ground};
use crate::limit::limits::Tools;
use crate::limit::weights::Branches;
use crate::read::procs::Procs;
use crate::undo::knobs::Knobs;

#[derive(Debug, Default)]
pub(crate) struct Surroundings {
    /// Unregistered work is to be kept off reserved cores.
    pub exclusive: bool,
    fence: Fence,
    branches: Branches,
    /// The reserved CPUs, and whether any group gave way, when all this was last applied.
    in_force: (CpuSet, bool),
}

/// The cgroups that hold these processes for a controller.
fn homes(
    procs: &Procs,
    pids: impl IntoIterator<Item = i32>,
    controller: &str,
) -> BTreeSet<PathBuf> {
    let distinct: BTreeMap<_, i32> =
        pids.into_iter().map(|pid| (procs.file(pid, "cgroup"), pid)).collect();
    distinct
        .into_values()
        .filter_map(|pid| procs.cgroup(pid, controller).or_else(|| procs.cgroup(pid, "")))
        .collect()
}

fn ground(roster: &Roster) -> Option<Ground> {
    let pids: BTreeSet<i32> = roster
        .groups
        .values()
        .flat_map(Group::all_pids)
        .chain(roster.protected.iter().copied())
        .collect();
    let mut homes = homes(&roster.procs, pids.iter().copied(), "");
    for group in roster.groups.values() {
        homes.extend(group.foreigns.iter().map(|theirs| theirs.dir.clone()));
        homes.extend(group.cages.iter().filter_map(|cage| cage.dir.parent().map(PathBuf::from)));
    }
    Some(Ground { mount: roster.procs.cgroup_dir("", "/")?, homes, pids })
}

impl Surroundings {
    fn wanted(&self, plan: &Plan) -> (CpuSet, bool) {
        let reserving = plan.shares.values().filter(|share| self.exclusive && !share.floats);
        let reserved = reserving.flat_map(|share| &share.own_cpus).flat_map(CpuSet::iter).collect();
        (reserved, plan.shares.values().any(|share| share.yields))
    }

    pub fn has_changed(&self, plan: &Plan) -> bool {
        self.wanted(plan) != self.in_force
    }

    /// Call before any limit is set, if groups have come or the plan has changed.
    pub fn make_way(&mut self, roster: &mut Roster, plan: &Plan) {
        if self.fence.is_up() {
            let kept = ground(roster)
                .filter(|_| !self.wanted(plan).0.is_empty())
                .map(|ground| ground.outside());
            self.fence.shrink(&roster.procs, &mut roster.log, &kept.unwrap_or_default());
        }
    }

    /// Call once the limits are set.
    pub fn apply(
        &mut self,
        roster: &mut Roster,
        plan: &Plan,
        sys_root: &std::path::Path,
        controllers: &mut Knobs,
    ) {
        self.in_force = self.wanted(plan);
        let reserved = &self.in_force.0;
        self.fence.fault = (!reserved.is_empty()).then(|| "cgroup v2 is not mounted".into());
        if let Some(ground) = (!reserved.is_empty()).then(|| ground(roster)).flatten() {
            let mut tools =
                Tools { procs: &roster.procs, sys_root, log: &mut roster.log, controllers };
            self.fence.raise(&mut tools, &ground, &ground.outside(), reserved);
        }
        let yields = |id| plan.shares.get(id).is_some_and(|share: &Share| share.yields);
        let groups = roster.groups.iter().filter(|_| self.in_force.1);
        let (batch, services): (Vec<_>, Vec<_>) = groups.partition(|(id, _)| yields(id));
        let lowered =
            batch.iter().flat_map(|(_, group)| group.limits.cpu_homes()).cloned().collect();
        let pids = batch.iter().flat_map(|(_, group)| group.all_pids()).collect();
        let services =
            homes(&roster.procs, services.iter().flat_map(|(_, group)| group.pids()), "cpu");
        self.branches.apply(&roster.procs, &mut roster.log, &lowered, &pids, &services);
    }

    pub fn notes(&self) -> Vec<String> {
        let fence = self.fence.fault.iter().map(|cause| {
            format!("not all unregistered work is kept off the reserved cores: {cause}")
        });
        let weights = self.branches.fault.iter().map(|cause| format!("batch work does not give way to a service by its weight, only by cores and caps: {cause}"));
        fence.chain(weights).collect()
    }
}
