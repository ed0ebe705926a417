//! Whoever owns a stopped process can resume it. So while tenants are kept apart, the processes that signals
//! would pause are also put in cgroups of ours, inside those that they are in, and the freezer pauses them instead.

use std::collections::BTreeMap;
use std::path::PathBuf;

use types::GroupId;

use super::group::Group;
use super::roster::Roster;
use crate::gate::freezer::{self, Freezer};
use crate::gate::gates::Gate;
use crate::read::cgroups;
use crate::read::process::Process;
use crate::write::cgroupfs;

/// Processes on their way into such cgroups. Call [`Self::enclose`] on any thread, and then give it to
/// [`Host::finish_caging`](crate::Host::finish_caging).
#[derive(Debug, Default)]
#[must_use]
pub struct Caging {
    new: Vec<(GroupId, Freezer)>,
    moves: Vec<(PathBuf, Vec<i32>)>,
}

fn may_freeze(group: &Group) -> bool {
    !matches!(group.chosen, Gate::Signal | Gate::Shim)
}

impl Caging {
    /// `None` if every process that can be caged is.
    pub(crate) fn begin(roster: &mut Roster) -> Option<Self> {
        let (Roster { groups, procs, log, .. }, mut caging) = (roster, Self::default());
        for (id, group) in groups.iter_mut().filter(|(_, group)| may_freeze(group)) {
            group.note_caged();
            let mut homes: BTreeMap<PathBuf, Vec<i32>> = BTreeMap::new();
            for pid in
                group.family.live().into_iter().filter(|pid| !group.family.caged.contains(pid))
            {
                freezer::parent_for(procs, pid)
                    .into_iter()
                    .for_each(|home| homes.entry(home).or_default().push(pid));
            }
            for (home, pids) in homes {
                let known = group.cages.iter().find(|cage| cage.dir.parent() == Some(&home));
                let mut plan = || {
                    let cage =
                        Freezer::plan(procs, log, Process::open(pids[0]).ok()?, false).ok()?;
                    let dir = cage.dir.clone();
                    caging.new.push((*id, cage));
                    Some(dir)
                };
                let dir = known.map(|cage| cage.dir.clone()).or_else(&mut plan);
                caging.moves.extend(dir.map(|dir| (dir, pids)));
            }
        }
        (!caging.moves.is_empty()).then_some(caging)
    }

    /// It is slow. A process that cannot be moved is still paused by signals, and is tried again.
    pub fn enclose(&mut self) {
        self.new.iter().for_each(|(_, cage)| drop(cage.fill_with(&[])));
        for (dir, pids) in self.moves.drain(..) {
            pids.iter().for_each(|pid| drop(cgroupfs::write(&dir, "cgroup.procs", pid)));
        }
    }

    pub(crate) fn finish(self, roster: &mut Roster) {
        for (id, cage) in self.new {
            match roster.groups.get_mut(&id).filter(|_| !cgroups::listed(&cage.dir).is_empty()) {
                Some(group) => {
                    let frozen =
                        group.paused_at.map(|_| roster.log.check().and_then(|()| cage.set(true)));
                    roster
                        .faults
                        .extend(frozen.and_then(Result::err).map(|error| (id, error.to_string())));
                    group.cages.push(cage);
                }
                None => roster.leftovers.add([cage]),
            }
        }
        roster.groups.values_mut().for_each(Group::note_caged);
    }
}

/// Gives up the cages of the groups that are running. Those of a paused one may be all that holds it.
pub(crate) fn open(roster: &mut Roster) {
    for group in roster.groups.values_mut().filter(|group| group.paused_at.is_none()) {
        roster.leftovers.add(group.cages.drain(..));
        group.note_caged();
    }
}
