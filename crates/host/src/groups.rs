//! All the registered groups: follows their forks, reads them, and applies a plan.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::rc::{Rc, Weak};
use std::time::Duration;

use engine::{GroupId, Plan, Reading};
use rustix::event::{Timespec, epoll};

use crate::admission::descriptor_hint;
use crate::foreign::Writes;
use crate::forks::Forks;
use crate::gang::{Gang, Seat};
use crate::group::Group;
use crate::process::Process;
use crate::procs::Procs;
use crate::shares::Commons;
use crate::undo::UndoLog;
use crate::{Gate, Lock, Root, UndoError, claim, freezer};

/// Until [`Host::set_lease`] is called: more than the longest pause that can be configured.
const FIRST_LEASE: Duration = Duration::from_secs(601);

/// The registered groups, and every change that has been made to them.
#[derive(Debug)]
pub struct Host {
    pub(crate) procs: Procs,
    pub(crate) gate: Gate,
    pub(crate) log: UndoLog,
    pub(crate) groups: BTreeMap<GroupId, Group>,
    /// Opened with the first group that needs it.
    pub(crate) forks: Option<io::Result<Forks>>,
    /// Opened with the first cgroup that needs it.
    pub(crate) writes: Option<Rc<Writes>>,
    /// The session with the shim, while some group has a seat in it.
    pub(crate) gang: Weak<Gang>,
    pub(crate) lease: Duration,
    pub(crate) commons: Commons,
    pub(crate) isolation: crate::isolation::Isolation,
    /// When this process began, which with its PID names what it makes.
    pub(crate) started: u64,
    /// An epoll set of the pidfds whose exit may end a group.
    pub(crate) exits: OwnedFd,
    /// This process, and its guardian.
    pub(crate) protected: Vec<i32>,
    /// Groups that we have lost our grip on, and why.
    pub(crate) faults: Vec<(GroupId, String)>,
}

/// Whether the freezer and fork events can be used by this process, and if not, why.
pub fn controls(proc_root: &Path) -> (io::Result<()>, io::Result<()>) {
    let freezer = freezer::parent_for(&Procs::new(proc_root), std::process::id() as i32);
    (freezer.map(drop), Forks::open().map(drop))
}

pub(crate) fn watch(exits: &OwnedFd, process: &Process, id: GroupId) {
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
            isolation: Default::default(),
            commons: Commons::new(Path::new("/sys")),
            started: procs.stat(std::process::id() as i32).map_or(0, |stat| stat.starttime),
            procs,
            gate,
            groups: BTreeMap::new(),
            forks: None,
            writes: None,
            gang: Weak::new(),
            lease: FIRST_LEASE,
            protected: vec![std::process::id() as i32],
            faults: Vec::new(),
        })
    }

    /// Names the guardian, which no group may hold.
    pub fn set_guardian(&mut self, pid: i32) {
        self.protected = vec![std::process::id() as i32, pid];
    }

    /// Chooses the gate for what is registered from now on.
    pub fn set_gate(&mut self, gate: Gate) {
        self.gate = gate;
    }

    /// From the next [`Self::apply`] on: unless another comes within this time, the shim resumes
    /// every group that it has paused.
    pub fn set_lease(&mut self, lease: Duration) {
        self.lease = lease;
        self.gang.upgrade().into_iter().for_each(|gang| gang.lease.set(lease));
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

    /// Resumes a group, undoes every change to it, and forgets it.
    pub fn release(&mut self, id: GroupId) {
        self.unlimit(id);
        if let Some(group) = self.groups.remove(&id) {
            group.release(&self.procs, &mut self.log);
        }
        if self.groups.is_empty() && !matches!(&self.forks, Some(Ok(f)) if f.execs.is_some()) {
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
    pub(crate) fn search(&mut self, id: GroupId) {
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
        let Some(family) = self.groups.get_mut(&id).map(|g| &mut g.family) else { return };
        let tops = family.tops().filter(|member| member.claim.is_none());
        for pid in tops.map(|member| member.identity.pid).collect::<Vec<_>>() {
            family.members.entry(pid).and_modify(|member| {
                member.claim = claim::take(claim::Subject::Process(member.identity)).ok();
                watch(&self.exits, &member.process, id);
            });
        }
    }

    pub(crate) fn update(&mut self, id: GroupId) {
        // Should this fail, so will the next pause, which reports it.
        let _ = self.groups.get_mut(&id).map(|group| group.gather(&self.procs));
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
        let held = self.groups.get_mut(&id)?.confirm(&self.procs, &mut self.log);
        if self.isolation.late.contains(&id) { Some(false) } else { held }
    }

    /// A group's live processes, ascending.
    pub fn pids(&self, id: GroupId) -> Vec<i32> {
        self.groups.get(&id).map(Group::pids).unwrap_or_default()
    }

    /// The processes to register for the same group again. Its registered cgroups are left out.
    pub fn roots(&self, id: GroupId) -> Vec<Root> {
        self.groups.get(&id).map(|group| group.roots(&self.procs)).unwrap_or_default()
    }

    /// What a process calls itself, which may be any text.
    pub fn process_name(&self, pid: i32) -> Option<String> {
        self.procs.name(pid)
    }

    /// How often resuming a process, or thawing or removing a cgroup, has failed.
    pub fn restore_failures(&self) -> u64 {
        self.log.failures
    }

    /// The cgroup that holds all of a group, if there is one.
    pub fn cgroup(&self, id: GroupId) -> Option<&Path> {
        let group = self.groups.get(&id)?;
        match (&group.freezers[..], &group.foreigns[..]) {
            ([ours], []) if group.family.members.is_empty() => Some(&ours.dir),
            ([], [theirs]) if group.family.members.is_empty() || !theirs.freezes() => {
                Some(&theirs.dir)
            }
            _ => None,
        }
    }

    /// A group's threads, busiest first, as of the last close reading.
    pub fn threads(&self, id: GroupId) -> &[i32] {
        self.groups.get(&id).map_or(&[], |group| &group.threads)
    }

    /// By the shim's count: how often a group's threads have left a CPU, and how often unwillingly.
    pub fn switches(&self, id: GroupId) -> Option<(u64, u64)> {
        self.groups.get(&id)?.stops.seat.as_ref()?.switches()
    }

    /// `freezer`, `signal`, `shim`, or `mixed`.
    pub fn gate(&self, id: GroupId) -> &'static str {
        match self.groups.get(&id).map(|g| (g.has_freezer(), g.family.members.is_empty())) {
            Some((true, true)) => "freezer",
            Some((true, false)) => "mixed",
            _ if self.groups.get(&id).is_some_and(|group| {
                group.stops.seat.as_ref().is_some_and(|seat| seat.in_step)
            }) =>
            {
                "shim"
            }
            _ => "signal",
        }
    }

    /// Makes the differences between the plan and what is in force. Returns the groups that
    /// cannot be paused, and why; those are left running.
    pub fn apply(&mut self, plan: &Plan) -> Vec<(GroupId, String)> {
        self.vacate(plan);
        // Setting limits takes time, in which CPUs would be idle once the pauses have begun.
        let handover = self.is_handover(plan);
        if !handover {
            self.share_out(plan);
        }
        // Pauses go first, so that two slots never overlap.
        let strict = handover.then(|| self.for_handover(plan));
        let strict = strict.as_ref().unwrap_or(plan);
        self.pause(strict);
        if !strict.isolated.is_empty() || handover {
            self.switch_gang();
        }
        self.see_off(&strict.isolated);
        self.sanitise(plan);
        if handover {
            self.share_out(plan);
        }
        self.resume(|id| !plan.paused.contains(id));
        for (id, group) in &mut self.groups {
            if let Err(error) = group.place(&self.procs, &mut self.log, plan.moves.get(id)) {
                tracing::warn!("cannot move {} to other CPUs: {error}", group.name);
            }
        }
        std::mem::take(&mut self.faults)
    }

    fn pause(&mut self, plan: &Plan) {
        let (procs, log) = (&self.procs, &mut self.log);
        for (id, group) in self.groups.iter_mut().filter(|(id, _)| plan.paused.contains(id)) {
            let strict = plan.isolated.contains(id);
            let again = strict && !group.stops.stops_all() && !group.family.members.is_empty();
            let resumed = (again && group.paused_at.is_some()).then(|| group.resume(procs, log));
            group.stops.strict |= strict;
            let paused = group.paused_at.is_none().then(|| group.pause(procs, log));
            if let Some(error) = [resumed, paused].into_iter().flatten().find_map(Result::err) {
                self.faults.push((*id, error.to_string()));
            }
        }
    }

    fn switch_gang(&mut self) {
        if let Some(Err(error)) = self.gang.upgrade().map(|gang| gang.switch()) {
            let seated = self.groups.iter().filter(|(_, group)| group.stops.seat.is_some());
            self.faults.extend(seated.map(|(id, _)| (*id, format!("the shim failed: {error}"))));
        }
    }

    /// Resumes the groups that pass `runs`, and those that could not be paused.
    fn resume(&mut self, runs: impl Fn(&GroupId) -> bool) {
        let running = self.groups.iter().filter(|(id, _)| runs(id));
        running.flat_map(|(_, group)| &group.stops.seat).for_each(Seat::unpause);
        self.switch_gang();
        for (id, group) in &mut self.groups {
            if (runs(id) || self.faults.iter().any(|(faulty, _)| faulty == id))
                && group.paused_at.is_some()
                && let Err(error) = group.resume(&self.procs, &mut self.log)
            {
                self.faults.push((*id, error.to_string()));
            }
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
}

/// Readable when [`Host::exited`] has something to say.
impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.exits.as_fd()
    }
}
