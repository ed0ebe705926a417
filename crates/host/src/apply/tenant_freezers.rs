//! Whoever owns a stopped process can resume it. So while tenants are kept apart, the processes that signals
//! would pause are also put in cgroups of ours, inside those that they are in, and the freezer pauses them instead.

use std::collections::BTreeMap;
use std::path::PathBuf;

use types::GroupId;

use crate::cgroup::{self, cgroupfs};
use crate::gate::freezer::{self, Freezer};
use crate::gate::gates::Gate;
use crate::groups::group::Group;
use crate::groups::table::GroupTable;
use crate::procfs::process::Process;

/// Processes on their way into such cgroups. [`Self::enclose`] moves them on any thread, and then comes [`Self::join`].
#[derive(Debug, Default)]
#[must_use]
pub struct TenantFreezers {
    new: Vec<(GroupId, Freezer)>,
    moves: Vec<(PathBuf, Vec<i32>)>,
}

fn may_freeze(group: &Group) -> bool {
    group.chosen != Gate::Signal
}

impl TenantFreezers {
    /// `None` if every process that can be in such a cgroup is.
    pub fn plan(table: &mut GroupTable) -> Option<Self> {
        let (GroupTable { groups, procs, log, .. }, mut plan) = (table, Self::default());
        for (id, group) in groups.iter_mut().filter(|(_, group)| may_freeze(group)) {
            group.note_freezers();
            let mut homes: BTreeMap<PathBuf, Vec<i32>> = BTreeMap::new();
            for pid in group
                .family
                .live()
                .into_iter()
                .filter(|pid| !group.family.in_freezers.contains(pid))
            {
                freezer::parent_for(procs, pid)
                    .into_iter()
                    .for_each(|home| homes.entry(home).or_default().push(pid));
            }
            for (home, pids) in homes {
                let known = group
                    .tenant_freezers
                    .iter()
                    .find(|freezer| freezer.dir.parent() == Some(&home));
                let mut make = || {
                    let freezer =
                        Freezer::plan(procs, log, Process::open(pids[0]).ok()?, false).ok()?;
                    let dir = freezer.dir.clone();
                    plan.new.push((*id, freezer));
                    Some(dir)
                };
                let dir = known.map(|freezer| freezer.dir.clone()).or_else(&mut make);
                plan.moves.extend(dir.map(|dir| (dir, pids)));
            }
        }
        (!plan.moves.is_empty()).then_some(plan)
    }

    /// It is slow. A process that cannot be moved is still paused by signals, and is tried again.
    pub fn enclose(mut self) -> Self {
        self.new.iter().for_each(|(_, freezer)| drop(freezer.fill_with(&[])));
        for (dir, pids) in self.moves.drain(..) {
            pids.iter().for_each(|pid| drop(cgroupfs::write(&dir, "cgroup.procs", pid)));
        }
        self
    }

    /// Gives the cgroups to their groups.
    pub fn join(self, table: &mut GroupTable) {
        for (id, freezer) in self.new {
            match table.groups.get_mut(&id).filter(|_| !cgroup::listed(&freezer.dir).is_empty()) {
                Some(group) => {
                    let frozen =
                        group.paused_at.map(|_| table.log.check().and_then(|()| freezer.set(true)));
                    table
                        .faults
                        .extend(frozen.and_then(Result::err).map(|error| (id, error.to_string())));
                    group.tenant_freezers.push(freezer);
                }
                None => table.stale.add([freezer]),
            }
        }
        table.groups.values_mut().for_each(Group::note_freezers);
    }
}

/// Gives up those cgroups of the groups that are running. Those of a paused one may be all that holds it.
pub(crate) fn open(table: &mut GroupTable) {
    for group in table.groups.values_mut().filter(|group| group.paused_at.is_none()) {
        table.stale.add(group.tenant_freezers.drain(..));
        group.note_freezers();
    }
}
