//! Takes processes and cgroups into groups, and keeps each process in one group only.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;

use engine::GroupId;

use crate::admission::{Admitted, Door};
use crate::foreign::{Foreign, Writes};
use crate::forks::Forks;
use crate::freezer::Freezer;
use crate::gang::Gang;
use crate::group::Group;
use crate::groups::watch;
use crate::{Gate, Host, Match, Refusal, Root, Target, cgroups, claim};

impl Host {
    /// Makes a group or adds to it: all of `targets`, or on a refusal none. `user` is the ordinary
    /// user who asks. Returns warnings for the user.
    pub fn register(
        &mut self,
        id: GroupId,
        name: &str,
        targets: &[Target],
        user: Option<u32>,
    ) -> Result<Vec<String>, Refusal> {
        self.follow_forks();
        let ids: Vec<GroupId> = self.groups.keys().copied().collect();
        ids.into_iter().for_each(|id| self.update(id));
        let mut taken = BTreeMap::new();
        for (_, group) in self.groups.iter().filter(|(other, _)| **other != id) {
            taken.extend(group.all_pids().into_iter().map(|pid| (pid, group.name.clone())));
        }
        let us = rustix::process::geteuid();
        let user = user.or((!us.is_root()).then_some(us.as_raw()));
        let (procs, protected) = (&self.procs, &self.protected);
        let door = Door { procs, gate: self.gate, user, protected, taken: &taken };
        let (mut new, mut admitted) = (Group::new(name), Vec::new());
        new.family.user = user;
        new.family.in_place =
            targets.iter().any(|target| matches!(target, Target::Process(root) if root.in_place));
        let mut held = self.groups.get(&id).map(Group::all_pids).unwrap_or_default();
        for target in targets {
            match target {
                Target::Process(root) => admitted.push(door.admit(*root)?),
                Target::Cgroup { dir, container } => {
                    let freezes = door.admit_cgroup(dir, *container)?;
                    let failed = |error: io::Error| Refusal::Cgroup(dir.clone(), error.to_string());
                    if freezes && cgroups::processes(dir).iter().any(|pid| held.contains(pid)) {
                        return Err(failed(io::Error::other(
                            "part of it is in this group already",
                        )));
                    }
                    if freezes && self.writes.is_none() {
                        self.writes = Some(Rc::new(Writes::open().map_err(failed)?));
                    }
                    let writes = self.writes.clone().filter(|_| freezes);
                    new.foreigns.push(Foreign::new(dir, writes).map_err(failed)?);
                    new.gather(procs).map_err(failed)?;
                }
            }
        }

        // Listen before looking, so that no fork falls between the two.
        if admitted.iter().any(|admitted| !admitted.freezer) || !new.family.members.is_empty() {
            self.forks.get_or_insert_with(Forks::open);
        }
        let mut warnings = Vec::new();
        for admitted in admitted {
            held.extend(new.all_pids());
            if held.contains(&admitted.root.pid) {
                continue;
            }
            held.extend(&self.protected);
            match self.take_hold(&mut new, admitted, &held) {
                Ok(warning) => warnings.extend(warning),
                Err(refusal) => {
                    new.release(&self.procs, &mut self.log);
                    return Err(refusal);
                }
            }
        }
        new.begin(&self.procs);
        new.freezers.iter().for_each(|freezer| watch(&self.exits, &freezer.root, id));
        match self.groups.get_mut(&id) {
            Some(group) => {
                group.family.members.append(&mut new.family.members);
                group.freezers.append(&mut new.freezers);
                group.foreigns.append(&mut new.foreigns);
                group.doubt_kind();
            }
            None => drop(self.groups.insert(id, new)),
        }
        self.search(id);
        self.doubt_limits();
        self.doubt_pause(id);
        warnings.extend(self.seat(id).err().filter(|_| self.gate == Gate::Shim).map(|error| {
            format!("{name} is paused by plain signals, as the shim cannot be used: {error}")
        }));
        Ok(warnings)
    }

    /// Has the shim pause those of a group's processes that signals otherwise would.
    fn seat(&mut self, id: GroupId) -> io::Result<()> {
        let wanted = |group: &&mut Group| {
            matches!(self.gate, Gate::Auto | Gate::Shim) && !group.family.members.is_empty()
        };
        let Some(group) = self.groups.get_mut(&id).filter(wanted) else { return Ok(()) };
        if group.stops.seat.is_none() {
            let gang = self.gang.upgrade().map_or_else(|| Gang::open(self.lease), Ok)?;
            self.gang = Rc::downgrade(&gang);
            group.stops.seat = Some(gang.seat().ok_or(io::ErrorKind::QuotaExceeded)?);
        }
        group.gather(&self.procs)
    }

    /// Drops the matches that some group holds already.
    pub fn keep_new(&self, matches: &mut Vec<Match>) {
        let held = std::cell::LazyCell::new(|| {
            self.groups.values().flat_map(Group::all_pids).collect::<BTreeSet<i32>>()
        });
        let foreigns = || self.groups.values().flat_map(|group| &group.foreigns);
        matches.retain(|found| match &found.target {
            Target::Process(root) => !held.contains(&root.pid),
            Target::Cgroup { dir, .. } => {
                !foreigns().any(|f| dir.starts_with(&f.dir) && f.exists())
            }
        });
    }

    /// The uid whose it is. `None` if it has ended.
    pub fn owner(&self, target: &Target) -> Option<u32> {
        match target {
            Target::Process(root) => {
                self.procs.status(root.pid).filter(|s| s.state != 'Z').map(|s| s.real_uid)
            }
            Target::Cgroup { dir, .. } => cgroups::freezer_owner(dir),
        }
    }

    fn take_hold(
        &mut self,
        group: &mut Group,
        admitted: Admitted,
        except: &[i32],
    ) -> Result<Option<String>, Refusal> {
        let Admitted { process, root: Root { pid, keeper, .. }, freezer, mut risk, .. } = admitted;
        let mut loose = vec![pid];
        if freezer {
            match Freezer::enclose(&self.procs, &mut self.log, process, keeper, except) {
                Ok((freezer, elsewhere)) => {
                    group.freezers.push(freezer);
                    (loose, risk) = (elsewhere, None);
                }
                Err(error) if self.gate == Gate::Freezer || !keeper => {
                    return Err(Refusal::NoFreezer(pid, error));
                }
                Err(error) => tracing::info!("process {pid} is paused by signals: {error}"),
            }
        }
        let mut adopt = || {
            for &member in &loose {
                group.family.adopt(&self.procs, member, keeper && member == pid)?;
            }
            group.family.search(&self.procs, except)
        };
        adopt().map(|()| risk).map_err(|error| Refusal::Io(pid, error))
    }

    /// Call every second or so. A process that has moved into another group's cgroup belongs to
    /// that group alone: paused in the turns of both, it would never run.
    pub fn untangle(&mut self) {
        let mut homes: BTreeMap<i32, GroupId> = BTreeMap::new();
        if self.groups.values().any(|group| !group.family.members.is_empty()) {
            for (id, group) in &self.groups {
                homes.extend(group.foreigns.iter().flat_map(Foreign::pids).map(|pid| (pid, *id)));
            }
        }
        for (id, group) in &mut self.groups {
            group.foreigns.iter().flat_map(|foreign| &foreign.claim).for_each(claim::clear);
            group.family.members.values().flat_map(|member| &member.claim).for_each(claim::clear);
            let elsewhere = |pid: &i32| homes.get(pid).is_some_and(|home| home != id);
            group.family.ceded.retain(elsewhere);
            let gone: Vec<i32> = group.family.members.keys().copied().filter(elsewhere).collect();
            if !gone.is_empty() {
                // The next plan pauses the rest again.
                if let Err(error) = group.resume(&self.procs, &mut self.log) {
                    self.faults.push((*id, error.to_string()));
                }
                group.family.members.retain(|pid, _| !gone.contains(pid));
                group.family.ceded.extend(gone);
            }
        }
    }
}
