//! All the registered groups: admits them, follows their forks, reads them, and applies a plan.

use std::collections::BTreeMap;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use engine::{GroupId, Plan, Reading};
use rustix::event::{Timespec, epoll};

use crate::admission::{Admitted, admit, descriptor_hint};
use crate::forks::Forks;
use crate::freezer::{self, Freezer};
use crate::group::Group;
use crate::process::Process;
use crate::procs::Procs;
use crate::undo::UndoLog;
use crate::{Gate, Lock, Refusal, Root, UndoError, claim};

/// The registered groups, and every change that has been made to them.
#[derive(Debug)]
pub struct Host {
    procs: Procs,
    gate: Gate,
    log: UndoLog,
    groups: BTreeMap<GroupId, Group>,
    /// Opened with the first group that needs it.
    forks: Option<io::Result<Forks>>,
    /// An epoll set of the pidfds whose exit may end a group.
    exits: OwnedFd,
    /// This process, and its guardian.
    protected: Vec<i32>,
    /// Groups that we have lost our grip on, and why.
    faults: Vec<(GroupId, String)>,
}

/// Whether the freezer and fork events can be used by this process, and if not, why.
pub fn controls(proc_root: &Path) -> (io::Result<()>, io::Result<()>) {
    let freezer = freezer::parent_for(&Procs::new(proc_root), std::process::id() as i32);
    (freezer.map(drop), Forks::open().map(drop))
}

fn watch(exits: &OwnedFd, process: &Process, id: GroupId) {
    let flags = epoll::EventFlags::IN | epoll::EventFlags::ONESHOT;
    // Without the watch, the exit is noticed when the window ends.
    let _ = epoll::add(exits, process, epoll::EventData::new_u64(id.0), flags);
}

impl Host {
    /// Begins a new undo log in the locked directory, which must have been restored.
    pub fn new(proc_root: &Path, lock: &Lock, gate: Gate) -> Result<Self, UndoError> {
        let procs = Procs::new(proc_root);
        let exits = epoll::create(epoll::CreateFlags::CLOEXEC);
        Ok(Self {
            log: UndoLog::create(&procs, lock)?,
            exits: exits.map_err(|error| UndoError::Io("epoll".into(), error.into()))?,
            procs,
            gate,
            groups: BTreeMap::new(),
            forks: None,
            protected: vec![std::process::id() as i32],
            faults: Vec::new(),
        })
    }

    /// Names the guardian, which no group may hold.
    pub fn set_guardian(&mut self, pid: i32) {
        self.protected = vec![std::process::id() as i32, pid];
    }

    /// Makes a group or adds to it: all of `roots`, or on a refusal none. Returns the uid that
    /// owns the first root, and warnings for the user.
    pub fn register(
        &mut self,
        id: GroupId,
        name: &str,
        roots: &[Root],
    ) -> Result<(u32, Vec<String>), Refusal> {
        self.follow_forks();
        let ids: Vec<GroupId> = self.groups.keys().copied().collect();
        ids.into_iter().for_each(|id| self.update(id));
        let mut owners = BTreeMap::new();
        for (_, group) in self.groups.iter().filter(|(other, _)| **other != id) {
            owners.extend(group.all_pids().into_iter().map(|pid| (pid, group.name.clone())));
        }
        let rival = |pid| owners.get(&pid).cloned();
        let admitted =
            roots.iter().map(|&root| admit(&self.procs, self.gate, root, &self.protected, rival));
        let admitted: Vec<Admitted> = admitted.collect::<Result<_, _>>()?;
        let owner = admitted.first().map_or(0, |first| first.owner);

        // Listen before looking, so that no fork falls between the two.
        if admitted.iter().any(|admitted| !admitted.freezer) {
            self.forks.get_or_insert_with(Forks::open);
        }
        let mut held = self.groups.get(&id).map(Group::all_pids).unwrap_or_default();
        let (mut new, mut warnings) = (Group::new(name), Vec::new());
        for admitted in admitted {
            let pid = admitted.root.pid;
            if held.contains(&pid) {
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
            held.extend(new.all_pids());
        }
        new.begin(&self.procs);
        new.freezers.iter().for_each(|freezer| watch(&self.exits, &freezer.root, id));
        match self.groups.get_mut(&id) {
            Some(group) => {
                group.family.members.append(&mut new.family.members);
                group.freezers.append(&mut new.freezers);
            }
            None => drop(self.groups.insert(id, new)),
        }
        self.search(id);
        Ok((owner, warnings))
    }

    fn take_hold(
        &mut self,
        group: &mut Group,
        admitted: Admitted,
        except: &[i32],
    ) -> Result<Option<String>, Refusal> {
        let Admitted { process, root: Root { pid, keeper }, freezer, mut risk, .. } = admitted;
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

    /// Resumes a group, undoes every change to it, and forgets it.
    pub fn release(&mut self, id: GroupId) {
        if let Some(group) = self.groups.remove(&id) {
            group.release(&self.procs, &mut self.log);
        }
        if self.groups.is_empty() {
            self.forks = None;
        }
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
    fn search(&mut self, id: GroupId) {
        let Some(group) = self.groups.get_mut(&id) else { return };
        if let Err(error) = group.family.search(&self.procs, &self.protected) {
            self.faults
                .push((id, format!("cannot follow a fork: {error}{}", descriptor_hint(&error))));
        }
        if let Some(Ok(forks)) = &mut self.forks {
            group.family.live().into_iter().for_each(|pid| forks.follow(pid, id));
        }
        self.claim_tops(id);
    }

    /// Claims and watches the members whose parent is not one.
    fn claim_tops(&mut self, id: GroupId) {
        let Some(members) = self.groups.get_mut(&id).map(|g| &mut g.family.members) else { return };
        let tops =
            members.values().filter(|m| m.claim.is_none() && !members.contains_key(&m.parent));
        for pid in tops.map(|member| member.identity.pid).collect::<Vec<_>>() {
            members.entry(pid).and_modify(|member| {
                member.claim = claim::take(member.identity).ok();
                watch(&self.exits, &member.process, id);
            });
        }
    }

    fn update(&mut self, id: GroupId) {
        match self.forks {
            Some(Ok(_)) => self.claim_tops(id),
            _ => self.search(id),
        }
    }

    /// Brings a group's membership up to date, and says whether any of it is left.
    pub fn is_alive(&mut self, id: GroupId) -> bool {
        self.update(id);
        self.groups.get_mut(&id).is_some_and(|group| group.prune(&mut self.log))
    }

    /// What a group has done since the last call. `plain` says that no group was paused
    /// meanwhile, and `closely` asks for its threads' waits and CPUs, which costs more.
    pub fn read(&mut self, id: GroupId, plain: bool, closely: bool) -> Option<Reading> {
        Some(self.groups.get_mut(&id)?.read(&self.procs, plain, closely))
    }

    /// Whether a pause is holding. `None` if there is none, or it is too young to tell.
    pub fn confirm(&mut self, id: GroupId) -> Option<bool> {
        self.groups.get_mut(&id)?.confirm(&self.procs)
    }

    /// A group's live processes, ascending.
    pub fn pids(&self, id: GroupId) -> Vec<i32> {
        self.groups.get(&id).map(Group::pids).unwrap_or_default()
    }

    /// A group's threads, busiest first, as of the last close reading.
    pub fn threads(&self, id: GroupId) -> &[i32] {
        self.groups.get(&id).map_or(&[], |group| &group.threads)
    }

    /// `freezer`, `signal`, or `mixed`.
    pub fn gate(&self, id: GroupId) -> &'static str {
        match self.groups.get(&id).map(|g| (g.freezers.is_empty(), g.family.members.is_empty())) {
            Some((false, true)) => "freezer",
            Some((false, false)) => "mixed",
            _ => "signal",
        }
    }

    /// Makes the differences between the plan and what is in force. Returns the groups that
    /// cannot be paused, and why; those are left running.
    pub fn apply(&mut self, plan: &Plan) -> Vec<(GroupId, String)> {
        let (procs, log, faults) = (&self.procs, &mut self.log, &mut self.faults);
        // Pauses go first, so that two slots never overlap.
        for (id, group) in &mut self.groups {
            if plan.paused.contains(id)
                && group.paused_at.is_none()
                && let Err(error) = group.pause(procs, log)
            {
                faults.push((*id, error.to_string()));
            }
        }
        for (id, group) in &mut self.groups {
            let runs = !plan.paused.contains(id) || faults.iter().any(|(faulty, _)| faulty == id);
            if runs
                && group.paused_at.is_some()
                && let Err(error) = group.resume(procs, log)
            {
                faults.push((*id, error.to_string()));
            }
            if let Err(error) = group.place(procs, log, plan.moves.get(id)) {
                tracing::warn!("cannot move {} to other CPUs: {error}", group.name);
            }
        }
        std::mem::take(faults)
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
}

/// Readable when [`Host::exited`] has something to say.
impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exits.as_fd()
    }
}
