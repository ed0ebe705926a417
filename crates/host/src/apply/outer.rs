//! Applies what a plan means for the cgroups around the groups: the fence about reserved cores, and the
//! weights above batch work.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use types::{CpuSet, Plan, Share};

use crate::groups::group::Group;
use crate::groups::table::GroupTable;
use crate::limit::fence::{CgroupLayout, Fence};
use crate::limit::limits::Tools;
use crate::limit::weights::ParentWeights;
use crate::procfs::procs::Procs;
use crate::undo::logged::LoggedSettings;

/// What is done to the cgroups that hold no group.
#[derive(Debug, Default)]
pub struct OuterCgroups {
    /// Unregistered work is to be kept off reserved cores.
    pub exclusive: bool,
    fence: Fence,
    branches: ParentWeights,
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

fn layout(table: &GroupTable) -> Option<CgroupLayout> {
    let pids: BTreeSet<i32> = table
        .groups
        .values()
        .flat_map(Group::all_pids)
        .chain(table.protected.iter().copied())
        .collect();
    let mut homes = homes(&table.procs, pids.iter().copied(), "");
    for group in table.groups.values() {
        homes.extend(group.foreigns.iter().map(|theirs| theirs.dir.clone()));
        homes.extend(
            group
                .tenant_freezers
                .iter()
                .filter_map(|freezer| freezer.dir.parent().map(PathBuf::from)),
        );
    }
    Some(CgroupLayout { mount: table.procs.cgroup_dir("", "/")?, homes, pids })
}

impl OuterCgroups {
    fn wanted(&self, plan: &Plan) -> (CpuSet, bool) {
        let reserving = plan.shares.values().filter(|_| self.exclusive);
        let reserved = reserving.flat_map(|share| &share.own_cpus).flat_map(CpuSet::iter).collect();
        (reserved, plan.shares.values().any(|share| share.yields))
    }

    pub(crate) fn has_changed(&self, plan: &Plan) -> bool {
        self.wanted(plan) != self.in_force
    }

    /// Call before any limit is set, if groups have come or the plan has changed.
    pub(crate) fn make_way(&mut self, table: &mut GroupTable, plan: &Plan) {
        if self.fence.is_up() {
            let kept = layout(table)
                .filter(|_| !self.wanted(plan).0.is_empty())
                .map(|layout| layout.outside());
            self.fence.shrink(&table.procs, &mut table.log, &kept.unwrap_or_default());
        }
    }

    /// Call once the limits are set.
    pub(crate) fn apply(
        &mut self,
        table: &mut GroupTable,
        plan: &Plan,
        sys_root: &std::path::Path,
        controllers: &mut LoggedSettings,
    ) {
        self.in_force = self.wanted(plan);
        let reserved = &self.in_force.0;
        self.fence.fault = (!reserved.is_empty()).then(|| "cgroup v2 is not mounted".into());
        if let Some(layout) = (!reserved.is_empty()).then(|| layout(table)).flatten() {
            let mut tools =
                Tools { procs: &table.procs, sys_root, log: &mut table.log, controllers };
            self.fence.raise(&mut tools, &layout, &layout.outside(), reserved);
        }
        let yields = |id| plan.shares.get(id).is_some_and(|share: &Share| share.yields);
        let groups = table.groups.iter().filter(|_| self.in_force.1);
        let (batch, services): (Vec<_>, Vec<_>) = groups.partition(|(id, _)| yields(id));
        let lowered =
            batch.iter().flat_map(|(_, group)| group.limits.cpu_homes()).cloned().collect();
        let pids = batch.iter().flat_map(|(_, group)| group.all_pids()).collect();
        let services =
            homes(&table.procs, services.iter().flat_map(|(_, group)| group.pids()), "cpu");
        self.branches.apply(&table.procs, &mut table.log, &lowered, &pids, &services);
    }

    /// What keeps the fence, or the low weight of batch work, from having its full effect.
    pub fn notes(&self) -> Vec<String> {
        let fence = self.fence.fault.iter().map(|cause| {
            format!("not all unregistered work is kept off the reserved cores: {cause}")
        });
        let weights = self.branches.fault.iter().map(|cause| format!("batch work does not give way to a service by its weight, only by cores and caps: {cause}"));
        fence.chain(weights).collect()
    }
}
