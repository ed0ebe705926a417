//! The registered groups: which processes are in each, as they fork, move and end.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{Timespec, epoll};
use types::GroupId;

use super::group::Group;
use crate::discover::target::{Root, Target};
use crate::gate::foreign::Foreign;
use crate::gate::stale::StaleCgroups;
use crate::members::forks::Forks;
use crate::members::ownership;
use crate::procfs::files::FileScanner;
use crate::procfs::process::Process;
use crate::procfs::procs::Procs;
use crate::undo::lock::{Lock, UndoError};
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

/// Every registered group, and the undo log of what has been done to them.
#[derive(Debug)]
pub struct GroupTable {
    pub(crate) procs: Procs,
    pub(crate) log: UndoLog,
    pub(crate) groups: BTreeMap<GroupId, Group>,
    /// Opened with the first group that needs it.
    pub(crate) forks: Option<io::Result<Forks>>,
    /// An epoll set of the pidfds whose exit may end a group.
    pub(crate) exits: OwnedFd,
    /// This process, and its guardian.
    pub(crate) protected: Vec<i32>,
    /// Groups that we have lost our grip on, and why.
    pub(crate) faults: Vec<(GroupId, String)>,
    pub(crate) stale: StaleCgroups,
    pub(crate) scanner: FileScanner,
    /// The controllers that have been switched on for the priority gate.
    pub(crate) controllers: LoggedSettings,
}

pub(crate) fn descriptor_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            "; each process needs a descriptor, so raise the hard limit (ulimit -Hn)"
        }
        _ => "",
    }
}

pub(crate) fn watch(exits: &OwnedFd, process: &Process, id: GroupId) {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
    // Without the watch, the exit is noticed when the window ends.
    let _ = epoll::add(exits, process, epoll::EventData::new_u64(id.0), flags);
}

impl GroupTable {
    pub(crate) fn new(procs: Procs, lock: &Lock) -> Result<Self, UndoError> {
        let exits = epoll::create(epoll::CreateFlags::CLOEXEC);
        let scanner = FileScanner::start(procs.clone());
        Ok(Self {
            log: UndoLog::create(&procs, lock)?,
            exits: exits.map_err(|error| UndoError::Io("epoll".into(), error.into()))?,
            scanner: scanner.map_err(|error| UndoError::Io("a thread".into(), error))?,
            procs,
            groups: BTreeMap::new(),
            forks: None,
            protected: vec![std::process::id() as i32],
            faults: Vec::new(),
            stale: StaleCgroups::default(),
            controllers: LoggedSettings::default(),
        })
    }

    /// One group.
    pub fn get(&self, id: GroupId) -> Option<&Group> {
        self.groups.get(&id)
    }

    /// A group's live processes, ascending, without those that its gangs hold.
    pub fn pids(&self, id: GroupId) -> Vec<i32> {
        self.get(id).map(Group::pids).unwrap_or_default()
    }

    /// The processes to register for the same group again. Its registered cgroups are left out.
    pub fn roots(&self, id: GroupId) -> Vec<Root> {
        self.get(id).map(|group| group.roots(&self.procs)).unwrap_or_default()
    }

    /// Names the guardian, which no group may hold.
    pub fn set_guardian(&mut self, pid: i32) {
        self.protected = vec![std::process::id() as i32, pid];
    }

    /// Readable when [`Self::exited`] has something to say.
    pub fn exit_alarm(&self) -> BorrowedFd<'_> {
        self.exits.as_fd()
    }

    /// How often resuming a process, or thawing or removing a cgroup, has failed.
    pub fn restore_failures(&self) -> u64 {
        self.log.failures
    }

    /// The cgroups that groups have left behind since the last call, if there are any.
    pub fn take_stale(&mut self) -> Option<StaleCgroups> {
        Some(std::mem::take(&mut self.stale)).filter(|all| !all.is_empty())
    }

    /// Brings a group's membership up to date, and says whether any of it is left.
    pub fn is_alive(&mut self, id: GroupId) -> bool {
        self.update(id);
        match self.groups.get_mut(&id) {
            // An ended gang keeps its cgroup until it is released, so that its last CPU time can be read.
            Some(gang) if gang.family.is_gang => !gang.all_pids().is_empty(),
            Some(job) => !job.family.lent.is_empty() || job.prune(&mut self.log, &mut self.stale),
            None => false,
        }
    }

    /// Whether some group holds it already.
    pub fn holds(&self, target: &Target) -> bool {
        match target {
            Target::Process(root) => self.holder(&[root.pid], None).is_some(),
            Target::Cgroup { dir, .. } => self.groups.values().any(|group| group.encloses(dir)),
        }
    }

    /// Resumes a group and forgets it. Its cgroups become stale.
    pub(crate) fn remove(&mut self, id: GroupId) {
        if let Some(group) = self.groups.remove(&id) {
            if let Some(job) = group.job.and_then(|job| self.groups.get_mut(&job)) {
                group.gang.iter().for_each(|member| _ = job.family.lent.remove(&member.pid));
            }
            group.release(&self.procs, &mut self.log, &mut self.stale);
        }
        if self.groups.is_empty() && !matches!(&self.forks, Some(Ok(f)) if f.execs.is_some()) {
            self.forks = None;
        }
    }

    /// Gives up the priority gate's cgroups of the groups that are running.
    pub(crate) fn open_gates(&mut self) {
        let gates = self.groups.values_mut().filter_map(|group| group.priority.as_mut());
        gates.filter(|gate| !gate.is_held()).for_each(|gate| gate.open(&mut self.stale));
    }

    /// Strikes stale cgroups from the log, and switches off the controllers that only they needed.
    pub fn settle(&mut self, stale: StaleCgroups) {
        stale.settle(&mut self.log);
        let gates =
            || self.groups.values().flat_map(|group| &group.priority).flat_map(|it| it.dirs());
        self.controllers.undo(&self.procs, &mut self.log, |change| {
            let Change::Controller(dir, _) = change else { return true };
            !gates().chain(self.stale.dirs()).any(|gate| gate.starts_with(dir))
        });
    }

    /// The first of `pids` that is in a group other than `except`, and that group. It reads about
    /// these processes alone, however many groups there are. A gang is no obstacle, as it gives way.
    pub(crate) fn holder(&self, pids: &[i32], except: Option<GroupId>) -> Option<(i32, &Group)> {
        let groups = || self.groups.iter().filter(|(_, group)| !group.family.is_gang);
        let by_family = |pid: i32| {
            groups().find(|(_, group)| {
                group.family.members.get(&pid).is_some_and(|m| !m.process.has_ended())
            })
        };
        let mut dirs = BTreeMap::new();
        pids.iter().find_map(|&pid| {
            let dir = dirs
                .entry(self.procs.file(pid, "cgroup")?)
                .or_insert_with(|| self.procs.cgroup(pid, ""));
            let by_cgroup =
                || groups().find(|(_, group)| dir.as_ref().is_some_and(|dir| group.encloses(dir)));
            // Without fork events, a member's latest children are not members yet.
            let unseen = !matches!(self.forks, Some(Ok(_)));
            let by_descent = || {
                let above = self.procs.ancestors(pid).map(|stat| stat.pid);
                above.take_while(|pid| unseen && !self.protected.contains(pid)).find_map(by_family)
            };
            let (id, group) = by_family(pid).or_else(by_cgroup).or_else(by_descent)?;
            (Some(*id) != except).then_some((pid, group))
        })
    }

    /// The processes that have begun a new program since the last call. `None` if that is not
    /// known: on the first call, and where the kernel does not tell us. Unless they are `wanted`,
    /// they are no longer followed.
    pub fn take_execs(&mut self, wanted: bool) -> Option<Vec<i32>> {
        if wanted {
            self.forks.get_or_insert_with(Forks::open);
        }
        self.follow_forks();
        let forks = self.forks.as_mut()?.as_mut().ok()?;
        let execs = std::mem::replace(&mut forks.execs, wanted.then(BTreeSet::new));
        Some(execs?.into_iter().collect())
    }

    /// Gives new processes to their parents' groups. Call it before reading or pausing.
    pub fn follow_forks(&mut self) {
        let Some(Ok(forks)) = &mut self.forks else { return };
        let groups = &mut self.groups;
        let births = forks
            .drain(|pid, id| groups.get(&id).is_some_and(|g| g.family.members.contains_key(&pid)));
        for (pid, id) in births.children {
            let Some(group) = groups.get_mut(&id) else { continue };
            if let Err(error) = group.family.adopt(&self.procs, pid, false) {
                self.faults.push((
                    id,
                    format!("cannot follow a fork: {error}{}", descriptor_hint(&error)),
                ));
            }
        }
        if births.lost {
            self.groups
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|id| self.search(id));
        }
    }

    /// Finds a group's descendants in procfs.
    pub(crate) fn search(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Err(error) = group.family.search(&self.procs, &self.protected) {
            self.faults
                .push((id, format!("cannot follow a fork: {error}{}", descriptor_hint(&error))));
        }
        if let Some(Ok(forks)) = self.forks.as_mut().filter(|_| !group.family.is_gang) {
            group.family.live().into_iter().for_each(|pid| forks.follow(pid, id));
        }
        self.take_ownership(id);
    }

    /// Takes ownership of, and watches, the members whose parent is not one.
    fn take_ownership(&mut self, id: GroupId) {
        let Some(family) = self.groups.get_mut(&id).map(|g| &mut g.family) else { return };
        let tops = family.tops().filter(|member| member.ownership.is_none());
        let subject =
            if family.is_gang { ownership::Owned::Member } else { ownership::Owned::Process };
        for pid in tops.map(|member| member.identity.pid).collect::<Vec<_>>() {
            family.members.entry(pid).and_modify(|member| {
                member.ownership = ownership::take(subject(member.identity)).ok();
                watch(&self.exits, &member.process, id);
            });
        }
    }

    pub(crate) fn update(&mut self, id: GroupId) {
        // Should this fail, so will the next pause, which reports it.
        let _ = self.groups.get_mut(&id).map(|group| group.gather(&self.procs));
        match self.forks {
            Some(Ok(_)) => self.take_ownership(id),
            _ => self.search(id),
        }
    }

    /// The groups that have lost a process since this descriptor became readable.
    pub fn exited(&self) -> Vec<GroupId> {
        let mut ids = Vec::new();
        let mut buffer = [MaybeUninit::uninit(); 64];
        while let Ok((events @ [_, ..], _)) =
            epoll::wait(&self.exits, &mut buffer, Some(&Timespec::default()))
        {
            ids.extend(events.iter().map(|event: &epoll::Event| GroupId(event.data.u64())));
        }
        ids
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
            group.foreigns.iter().flat_map(|foreign| &foreign.ownership).for_each(ownership::clear);
            group
                .family
                .members
                .values()
                .flat_map(|member| &member.ownership)
                .for_each(ownership::clear);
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
