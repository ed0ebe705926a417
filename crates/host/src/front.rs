//! [`Host`], the crate's front. It holds the parts, and passes each call to those that it concerns.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;
use std::time::{Duration, Instant};

use types::{CpuSet, GroupId, Plan, Reading, Sample, Strain, Topology};

use crate::discover::finder::Match;
use crate::discover::target::{Root, Target};
use crate::gangs::capture::{self, Capture};
use crate::gangs::sighting::{Brief, Sighting};
use crate::gate::gates::{Gate, Gates};
use crate::gate::leftovers::Leftovers;
use crate::gate::{freezer, salvage};
use crate::groups::cages::{self, Caging};
use crate::groups::enrolment::Enrolment;
use crate::groups::group::Group;
use crate::groups::handover::{Handovers, Isolation};
use crate::groups::offload::Offload;
use crate::groups::refusal::Refusal;
use crate::groups::roster::Roster;
use crate::groups::shares::Shares;
use crate::groups::switch;
use crate::members::forks::Forks;
use crate::read::cgroups;
use crate::read::process::Identity;
use crate::read::procs::Procs;
use crate::undo::lock::{Lock, UndoError};
use crate::write::leases::Leases;

/// Once nothing has been paused for this long, threads leave the priority gate's cgroups.
const GATES_KEPT: Duration = Duration::from_secs(2);

/// The registered groups, and every change that has been made to them.
#[derive(Debug)]
pub struct Host {
    roster: Roster,
    gates: Gates,
    shares: Shares,
    isolation: Isolation,
    offload: Offload,
    leases: Leases,
    /// When a plan last paused any group.
    last_pause: Instant,
    /// The caller removes the cgroups that groups leave behind.
    defers: bool,
}

/// Whether the freezer and fork events can be used by this process, and if not, why.
pub fn controls(proc_root: &Path) -> (io::Result<()>, io::Result<()>) {
    let freezer = freezer::parent_for(&Procs::new(proc_root), std::process::id() as i32);
    (freezer.map(drop), Forks::open().map(drop))
}

/// For when an undo log is damaged: resumes a saved group's processes, whoever stopped them, and
/// removes its cgroups. Returns how many processes and cgroups that was.
pub fn salvage(proc_root: &Path, roots: &[Root]) -> usize {
    let known =
        roots.iter().filter_map(|root| Some(Identity { pid: root.pid, start: root.start? }));
    known.map(|root| salvage::free(proc_root, root)).sum()
}

impl Host {
    /// Begins a new undo log in the locked directory, which must have been restored.
    pub fn new(proc_root: &Path, lock: &Lock, gate: Gate) -> Result<Self, UndoError> {
        let procs = Procs::new(proc_root);
        Ok(Self {
            shares: Shares::new(&procs, Path::new("/sys")),
            roster: Roster::new(procs, lock)?,
            gates: Gates::new(gate),
            isolation: Isolation::default(),
            offload: Offload::default(),
            leases: Leases::new(&lock.dir),
            last_pause: Instant::now(),
            defers: false,
        })
    }

    /// Reads the topology and resctrl from here instead of `/sys`. Call it before any plan.
    pub fn set_sys_root(&mut self, sys_root: &Path) {
        self.shares = Shares::new(&self.roster.procs, sys_root);
    }

    /// Names the guardian, which no group may hold.
    pub fn set_guardian(&mut self, pid: i32) {
        self.roster.protected = vec![std::process::id() as i32, pid];
    }

    /// Chooses the gate for what is registered from now on.
    pub fn set_gate(&mut self, gate: Gate) {
        self.gates.choice = gate;
    }

    /// From the next [`Self::apply`] on: unless another comes within this time, the shim resumes
    /// every group that it has paused.
    pub fn set_lease(&mut self, lease: Duration) {
        self.gates.set_lease(lease);
    }

    /// Makes a group or adds to it: all of `targets`, or on a refusal none. `user` is the ordinary
    /// user who asks. Returns warnings for the user.
    pub fn register(
        &mut self,
        id: GroupId,
        name: &str,
        targets: &[Target],
        user: Option<u32>,
    ) -> Result<Vec<String>, Refusal> {
        let enrolment = self.begin_register(id, name, targets, user, None)?;
        self.finish_register(enrolment)
    }

    /// The first half of [`Self::register`], for a caller that does the slow part on another thread.
    /// Finish one registration before the next is begun.
    pub fn begin_register(
        &mut self,
        id: GroupId,
        name: &str,
        targets: &[Target],
        user: Option<u32>,
        gate: Option<Gate>,
    ) -> Result<Enrolment, Refusal> {
        let gate = gate.unwrap_or(self.chosen_gate(id));
        Enrolment::begin(&mut self.roster, gate, id, name, targets, user)
    }

    /// The gate of this group, or if there is no such group, the one that it would get.
    pub fn chosen_gate(&self, id: GroupId) -> Gate {
        self.roster.groups.get(&id).map_or(self.gates.choice, |group| group.chosen)
    }

    /// The second half of [`Self::register`].
    pub fn finish_register(&mut self, enrolment: Enrolment) -> Result<Vec<String>, Refusal> {
        self.shares.newcomers.insert(enrolment.id);
        self.offload.newcomers.insert(enrolment.id);
        let outcome = enrolment.finish(&mut self.roster, &mut self.gates, &mut self.isolation);
        self.tidy();
        outcome
    }

    /// A brief for the scout that names the gangs that are held, and as yet no place to look.
    pub fn brief(&self) -> Brief {
        let gates = self.roster.groups.iter().map(|(id, group)| (*id, group.chosen)).collect();
        Brief {
            gate: self.gates.choice,
            gates,
            gangs: capture::held(&self.roster),
            ..Brief::default()
        }
    }

    /// Begins to make a group of a gang. One that is `never_paused` is left in its cgroup.
    pub fn begin_capture(&mut self, seen: &Sighting, never_paused: bool) -> Capture {
        Capture::begin(&mut self.roster, seen, never_paused)
    }

    /// The second half of that. `NotFound` says that the gang, or its job, has ended. A gang is released
    /// like any group, and before its job.
    pub fn finish_capture(&mut self, capture: Capture, id: GroupId, name: &str) -> io::Result<()> {
        let outcome = capture.finish(&mut self.roster, id, name);
        self.tidy();
        outcome
    }

    /// The gangs that must be released before these can be registered.
    pub fn gangs_in_the_way(&self, targets: &[Target]) -> Vec<GroupId> {
        capture::in_the_way(&self.roster, targets)
    }

    /// Call from time to time, and then remove the leftovers. While tenants are kept `apart`, every pause
    /// is a stop. A cgroup that has one of the priority gate's in it takes none of the freezer's.
    pub fn review_gates(&mut self, apart: bool) {
        self.gates.must_stop = apart;
        for group in self.roster.groups.values_mut().filter(|group| apart && group.is_held()) {
            // The next plan pauses it again. Should this fail, so will that, which reports it.
            let _ = group.resume(&self.roster.procs, &mut self.roster.log);
        }
        if apart || self.last_pause.elapsed() >= GATES_KEPT {
            self.roster.open_gates();
        }
        self.tidy();
    }

    /// Call from time to time. While tenants are kept `apart`, it begins to put the processes that signals
    /// pause where the freezer can, unless the gate forbids that. Otherwise it takes them out again.
    pub fn begin_caging(&mut self, apart: bool) -> Option<Caging> {
        if apart {
            return Caging::begin(&mut self.roster);
        }
        cages::open(&mut self.roster);
        self.tidy();
        None
    }

    /// The second half of that.
    pub fn finish_caging(&mut self, caging: Caging) {
        caging.finish(&mut self.roster);
        self.tidy();
    }

    /// Resumes a group, undoes every change to it, and forgets it.
    pub fn release(&mut self, id: GroupId) {
        self.shares.unlimit(&mut self.roster, id);
        self.roster.remove(id);
        self.offload.newcomers.remove(&id);
        self.tidy();
    }

    /// From now on, the cgroups that groups leave behind stay until the caller takes them, so that
    /// it can remove them on another thread.
    pub fn defer_leftovers(&mut self) {
        self.defers = true;
    }

    /// The cgroups that groups have left behind since the last call, if there are any.
    pub fn take_leftovers(&mut self) -> Option<Leftovers> {
        Some(std::mem::take(&mut self.roster.leftovers)).filter(|all| !all.is_empty())
    }

    /// Strikes leftovers from the undo log, removing any that are still there.
    pub fn settle(&mut self, leftovers: Leftovers) {
        self.roster.settle(leftovers);
    }

    fn tidy(&mut self) {
        if !self.defers {
            let leftovers = std::mem::take(&mut self.roster.leftovers);
            self.roster.settle(leftovers);
        }
    }

    /// Makes the differences between the plan and what is in force. Returns the groups that
    /// cannot be paused, and why; those are left running.
    pub fn apply(&mut self, plan: &Plan) -> Vec<(GroupId, String)> {
        if !plan.paused.is_empty() {
            self.last_pause = Instant::now();
        }
        let leases =
            plan.leases.iter().filter_map(|(id, lease)| Some((self.roster.groups.get(id)?, lease)));
        let leases = leases.flat_map(|(group, lease)| {
            group.gauge.busy.calmable.iter().map(move |pid| (*pid, lease))
        });
        if let Err(error) = self.leases.grant(leases) {
            tracing::debug!("jobs go by the load that they see, for want of leases: {error}");
        }
        switch::apply(&mut self.roster, &self.gates, &mut self.shares, &mut self.isolation, plan)
    }

    /// Gives new processes to their parents' groups. Call it before reading or pausing.
    pub fn follow_forks(&mut self) {
        self.roster.follow_forks();
    }

    /// The processes that have begun a new program since the last call. `None` if that is not
    /// known: on the first call, and where the kernel does not tell us. Unless they are `wanted`,
    /// they are no longer followed.
    pub fn take_execs(&mut self, wanted: bool) -> Option<Vec<i32>> {
        self.roster.take_execs(wanted)
    }

    /// Call every second or so. A process that has moved into another group's cgroup belongs to
    /// that group alone: paused in the turns of both, it would never run.
    pub fn untangle(&mut self) {
        self.roster.untangle();
    }

    /// The groups that have lost a process since this descriptor became readable.
    pub fn exited(&self) -> Vec<GroupId> {
        self.roster.exited()
    }

    /// Brings a group's membership up to date, and says whether any of it is left.
    pub fn is_alive(&mut self, id: GroupId) -> bool {
        self.roster.update(id);
        let Roster { groups, log, leftovers, .. } = &mut self.roster;
        // An ended gang keeps its cgroup until it is released, so that its last CPU time can be read.
        if let Some(gang) = groups.get(&id).filter(|group| group.family.is_gang) {
            return !gang.all_pids().is_empty();
        }
        let is_split = groups.get(&id).is_some_and(|group| !group.family.lent.is_empty());
        let alive =
            is_split || groups.get_mut(&id).is_some_and(|group| group.prune(log, leftovers));
        self.tidy();
        alive
    }

    /// Drops the matches that some group holds already.
    pub fn keep_new(&self, matches: &mut Vec<Match>) {
        matches.retain(|found| match &found.target {
            Target::Process(root) => self.roster.holder(&[root.pid], None).is_none(),
            Target::Cgroup { dir, .. } => {
                !self.roster.groups.values().any(|group| group.encloses(dir))
            }
        });
    }

    /// The uid whose it is. `None` if it has ended.
    pub fn owner(&self, target: &Target) -> Option<u32> {
        match target {
            Target::Process(root) => {
                self.roster.procs.status(root.pid).filter(|s| s.state != 'Z').map(|s| s.real_uid)
            }
            Target::Cgroup { dir, .. } => cgroups::freezer_owner(dir),
        }
    }

    /// What a group has done since the last call. `plain` says that no group was paused
    /// meanwhile, and `closely` asks for its threads' waits and CPUs, which costs more.
    pub fn read(&mut self, id: GroupId, plain: bool, closely: bool) -> Option<Reading> {
        let Roster { groups, procs, scanner, .. } = &mut self.roster;
        Some(groups.get_mut(&id)?.read(procs, scanner, plain, closely))
    }

    /// What kind of job a group is, if a search of its open files has ended since its last reading.
    pub fn identify(&mut self, id: GroupId) -> Option<Reading> {
        let Roster { groups, procs, .. } = &mut self.roster;
        groups.get_mut(&id)?.gauge.identify(procs)
    }

    /// Wakes an edge-triggered poll whenever such a search has found a GPU or a virtual machine.
    pub fn search_alarm(&self) -> BorrowedFd<'_> {
        self.roster.scanner.alarm.as_fd()
    }

    /// What a service has had to put up with on these CPUs since the last call. `None` at the first.
    pub fn strain(&mut self, id: GroupId, cpus: &CpuSet) -> Option<Strain> {
        self.roster.strain(id, cpus)
    }

    /// Whether a pause is holding. `None` if there is none, or it is too young to tell.
    pub fn confirm(&mut self, id: GroupId) -> Option<bool> {
        let Roster { groups, procs, log, controllers, .. } = &mut self.roster;
        groups.get_mut(&id)?.confirm(procs, log, controllers)
    }

    /// Whether the priority gate is holding a group back.
    pub fn is_held(&self, id: GroupId) -> bool {
        self.roster.groups.get(&id).is_some_and(Group::is_held)
    }

    /// Whether it is held back by its weight alone, and so has any CPU that would be idle.
    pub fn may_use_idle_cpus(&self, id: GroupId) -> bool {
        let gate = self.roster.groups.get(&id).and_then(|group| group.priority.as_ref());
        gate.is_some_and(|gate| gate.may_use_idle_cpus())
    }

    /// The CPU time that a paused group has had since the last call. No reading will have it.
    pub fn skip(&mut self, id: GroupId) -> Duration {
        let Roster { groups, procs, .. } = &mut self.roster;
        groups.get_mut(&id).map_or(Duration::ZERO, |group| group.take_cpu(procs).0)
    }

    /// Adds the work done on the groups' behalf to a sample. `helpers` has each group's, by name or PID.
    pub fn read_offload<'a>(
        &mut self,
        sample: &mut Sample,
        helpers: impl Fn(GroupId) -> &'a [String],
    ) {
        self.offload.read_offload(&self.roster, sample, helpers);
    }

    /// Call instead of [`Self::read_offload`], so that what is done meanwhile is never charged.
    pub fn forget_offload(&mut self) {
        self.offload.forget_offload();
    }

    /// Adds each group's forks to a sample: by the kernel's events, or without those, by the
    /// processes that are new. Without a sample, it stops counting.
    pub fn read_forks(&mut self, sample: Option<&mut Sample>) {
        self.offload.read_forks(&self.roster, sample);
    }

    /// Adds the machine's memory bandwidth to a sample.
    pub fn read_bandwidth(&mut self, sample: &mut Sample) {
        sample.bandwidth = self.shares.resctrl.take_bandwidth();
    }

    /// The cores and caches, as they are now.
    pub fn topology(&self) -> Topology {
        self.shares.topology()
    }

    /// Why a group is not held to its CPUs, its cap and its ways, for each that it is not.
    pub fn limit_faults(&self, id: GroupId) -> [Option<&str>; 3] {
        self.shares.faults(&self.roster, id)
    }

    /// Has unregistered work kept off reserved cores too, from the next [`Self::apply`] on.
    pub fn set_exclusive(&mut self, exclusive: bool) {
        self.shares.surroundings.exclusive = exclusive;
    }

    /// What keeps that, or the low weight of batch work, from having its full effect.
    pub fn notes(&self) -> Vec<String> {
        self.shares.surroundings.notes()
    }

    /// What has been done to keep tenants apart.
    pub fn handovers(&self) -> &Handovers {
        &self.isolation.handovers
    }

    /// How often resuming a process, or thawing or removing a cgroup, has failed.
    pub fn restore_failures(&self) -> u64 {
        self.roster.log.failures
    }

    /// A group's live processes, ascending, without those that its gangs hold.
    pub fn pids(&self, id: GroupId) -> Vec<i32> {
        self.roster.groups.get(&id).map(Group::pids).unwrap_or_default()
    }

    /// False if a group is known to have just one process besides its keeper. It makes no system call.
    pub fn may_have_several(&self, id: GroupId) -> bool {
        self.roster.groups.get(&id).is_some_and(|Group { family, freezers, foreigns, .. }| {
            let own = family.members.values().filter(|member| !member.keeper);
            own.count() > 1 || !freezers.is_empty() || !foreigns.is_empty()
        })
    }

    /// The processes to register for the same group again. Its registered cgroups are left out.
    pub fn roots(&self, id: GroupId) -> Vec<Root> {
        self.roster.groups.get(&id).map(|group| group.roots(&self.roster.procs)).unwrap_or_default()
    }

    /// What a process calls itself, which may be any text.
    pub fn process_name(&self, pid: i32) -> Option<String> {
        self.roster.procs.name(pid)
    }

    /// The cgroup that holds all of a group, if there is one.
    pub fn cgroup(&self, id: GroupId) -> Option<&Path> {
        self.roster.groups.get(&id)?.cgroup()
    }

    /// A group's threads, busiest first, as of the last close reading.
    pub fn threads(&self, id: GroupId) -> &[i32] {
        self.roster.groups.get(&id).map_or(&[], |group| &group.gauge.threads)
    }

    /// By the shim's count: how often a group's threads have left a CPU, and how often unwillingly.
    pub fn switches(&self, id: GroupId) -> Option<(u64, u64)> {
        self.roster.groups.get(&id)?.stops.seat.as_ref()?.switches()
    }

    /// `priority`, `freezer`, `signal`, `shim`, `mixed`, or `none`.
    pub fn gate(&self, id: GroupId) -> &'static str {
        self.roster.groups.get(&id).map_or("none", Group::gate)
    }
}

/// Readable when [`Host::exited`] has something to say.
impl AsFd for Host {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.roster.exits.as_fd()
    }
}
