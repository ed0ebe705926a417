//! One registered group: its cgroups and its loose processes, paused and read as one.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use types::{GroupId, Move, Reading};

use super::meter::ThreadMeter;
use crate::cgroup;
use crate::discover::target::Root;
use crate::gate::foreign::Foreign;
use crate::gate::freezer::Freezer;
use crate::gate::gates::Gate;
use crate::gate::managed::Managed;
use crate::gate::priority::Priority;
use crate::gate::signal::Stops;
use crate::gate::stale::StaleCgroups;
use crate::gate::{Context, Pause};
use crate::limit::cookies;
use crate::limit::limits::Limits;
use crate::members::family::Family;
use crate::process::affinity;
use crate::procfs::files::FileScanner;
use crate::procfs::process::Identity;
use crate::procfs::procs::Procs;
use crate::procfs::strain::StrainCounters;
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

/// A pause has had time to take hold after this long.
const SETTLED: Duration = Duration::from_millis(40);
/// Before a pause, its threads are looked at if it has run for this long since they last were.
const UNSEEN: Duration = Duration::from_millis(500);

/// A group's processes and cgroups, and the gates and limits that they are behind.
#[derive(Debug, Default)]
pub struct Group {
    pub(crate) name: String,
    pub(crate) family: Family,
    pub(crate) freezers: Vec<Freezer>,
    pub(crate) foreigns: Vec<Foreign>,
    pub(crate) paused_at: Option<Instant>,
    pub(crate) stops: Stops,
    /// The gate that was chosen for it.
    pub(crate) chosen: Gate,
    /// `None` if that is one which stops it.
    pub(crate) priority: Option<Priority>,
    pub(crate) limits: Limits,
    pub(crate) cookies: LoggedSettings,
    pub(crate) meter: ThreadMeter,
    /// The job that it is a gang of.
    pub(crate) job: Option<GroupId>,
    /// For a gang, the processes that it was made of.
    pub(crate) gang: Vec<Identity>,
    /// While tenants are kept apart, the cgroups that hold the members of its family.
    pub(crate) tenant_freezers: Vec<Freezer>,
    pub(crate) strain: Option<StrainCounters>,
    moved: Option<(Move, Vec<Change>)>,
    /// Its CPU time, and the part of that which readings have had.
    cpu: Duration,
    cpu_read: Duration,
}

impl Group {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: name.to_owned(), ..Self::default() }
    }

    /// `pid` is one of its processes.
    pub(crate) fn choose_gate(&mut self, procs: &Procs, gate: Gate, pid: i32) {
        let managed = Managed::new(self.foreigns.iter().map(|it| &*it.dir), self.family.in_place);
        self.priority = (!gate.stops()).then(|| Priority::new(procs, pid, managed));
        self.chosen = gate;
    }

    /// Its live processes, the keepers among them, but not those that its gangs hold.
    pub(crate) fn all_pids(&self) -> Vec<i32> {
        let mut pids = self.family.live();
        pids.retain(|pid| !self.family.lent.contains(pid));
        pids.extend(self.freezers.iter().flat_map(Freezer::pids));
        pids.extend(self.foreigns.iter().filter(|f| f.freezes()).flat_map(Foreign::pids));
        pids
    }

    /// The processes to register for the same group again, its registered cgroups apart.
    pub(crate) fn roots(&self, procs: &Procs) -> Vec<Root> {
        let in_place = self.family.in_place;
        let root =
            |pid, keeper, start| Root { keeper, in_place, start: Some(start), ..Root::new(pid) };
        let tops = self.family.tops();
        let mut roots: Vec<Root> =
            tops.map(|top| root(top.identity.pid, top.keeper, top.identity.start)).collect();
        for freezer in &self.freezers {
            let (pids, keeper) = match freezer.root.has_ended() {
                false => (vec![freezer.root.pid()], freezer.root_is_keeper),
                true => (freezer.pids(), false),
            };
            let stats = pids.into_iter().filter_map(|pid| procs.stat(pid));
            roots.extend(stats.map(|stat| root(stat.pid, keeper, stat.starttime)));
        }
        roots
    }

    /// Takes in the newcomers to those of its cgroups that are paused by signals, and those that
    /// the shim has seen born.
    pub(crate) fn gather(&mut self, procs: &Procs) -> io::Result<()> {
        let pids = self.foreigns.iter().filter(|f| !f.freezes()).flat_map(Foreign::pids);
        let mut others = pids.filter(|&pid| pid != std::process::id() as i32);
        others.try_for_each(|pid| self.family.adopt(procs, pid, false).map(drop))?;
        // One who joined in a pause would not be stopped.
        let shim_group = self.stops.shim_group.as_mut().filter(|_| self.paused_at.is_none());
        shim_group.map_or(Ok(()), |shim_group| shim_group.agree(procs, &mut self.family))
    }

    /// Its live processes, ascending, without the keepers.
    pub fn pids(&self) -> Vec<i32> {
        let mut pids = self.all_pids();
        pids.retain(|pid| {
            !self.family.members.get(pid).is_some_and(|member| member.keeper)
                && !self.freezers.iter().any(|f| f.root_is_keeper && f.root.pid() == *pid)
        });
        pids.sort();
        pids
    }

    /// Drops the cgroups that have emptied, and says whether any process is left.
    pub(crate) fn prune(&mut self, log: &mut UndoLog, stale: &mut StaleCgroups) -> bool {
        let empty = |freezer: &mut Freezer| freezer.root.has_ended() && freezer.pids().is_empty();
        stale.add(self.freezers.extract_if(.., empty));
        // Its manager may be waiting to remove the cgroup that a tenant's freezer is in.
        stale.add(self.tenant_freezers.extract_if(.., |freezer| freezer.pids().is_empty()));
        // An empty cgroup may fill again, so it is dropped only once it is thawed.
        self.foreigns.retain_mut(|foreign| foreign.is_populated() || foreign.thaw(log).is_err());
        !self.freezers.is_empty()
            || !self.foreigns.is_empty()
            || self.family.members.values().any(|member| !member.process.has_ended())
    }

    /// Pauses it by the priority gate, or takes in the threads that have become busy since that began.
    pub(crate) fn hold(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        controllers: &mut LoggedSettings,
    ) -> io::Result<()> {
        self.gather(procs)?;
        let (pids, busy) = (self.pids(), &self.meter.busy);
        let is_known = busy.knows(&pids) && busy.to_hold().next().is_some();
        match self.paused_at {
            None if !is_known || busy.unseen() >= UNSEEN => self.meter.look(procs, &pids),
            Some(_) if is_known => return Ok(()),
            _ => {}
        }
        if !is_known {
            self.meter.busy.catch_up(procs, &pids);
        }
        let (Some(gate), busy) = (&mut self.priority, &self.meter.busy) else { return Ok(()) };
        let is_theirs = |pid: i32| {
            let uids = self.family.user.and_then(|uid| Some((uid, procs.status(pid)?.real_uid)));
            uids.is_none_or(|(theirs, real)| {
                theirs == real || procs.is_in_namespace_of(pid, theirs)
            })
        };
        let tids: BTreeSet<i32> =
            busy.to_hold().filter(|(_, pid)| is_theirs(*pid)).map(|(tid, _)| tid).collect();
        // A thread may have been moved out again by whoever owns it.
        if gate.obstacle.is_none() && (!gate.has(&tids) || busy.unseen() < SETTLED) {
            gate.enclose(procs, log, controllers, tids, |id| busy.is_churning() && is_theirs(id))?;
        }
        self.paused_at.get_or_insert_with(Instant::now);
        gate.pause(&mut Context { procs, log, family: &self.family })
    }

    /// Whether the priority gate is holding it back.
    pub fn is_held(&self) -> bool {
        self.priority.as_ref().is_some_and(Priority::is_held)
    }

    /// Whether it is held back by its weight alone, and so has any CPU that would be idle.
    pub fn may_use_idle_cpus(&self) -> bool {
        self.priority.as_ref().is_some_and(Priority::may_use_idle_cpus)
    }

    /// False if it is known to have just one process besides its keeper. It makes no system call.
    pub fn may_have_several(&self) -> bool {
        let own = self.family.members.values().filter(|member| !member.keeper);
        own.count() > 1 || !self.freezers.is_empty() || !self.foreigns.is_empty()
    }

    /// Its threads, busiest first, as of the last close reading.
    pub fn threads(&self) -> &[i32] {
        &self.meter.threads
    }

    /// By the shim's count: how often its threads have left a CPU, and how often unwillingly.
    pub fn switches(&self) -> Option<(u64, u64)> {
        self.stops.shim_group.as_ref()?.switches()
    }

    /// Pauses it by the gates that stop it.
    pub(crate) fn stop(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let gathered = self.gather(procs);
        self.paused_at = Some(Instant::now());
        self.freeze(procs, log)?;
        self.note_freezers();
        gathered?;
        self.stops.pause(&mut Context { procs, log, family: &self.family })
    }

    /// Looks at which members are in its tenant's freezers now, since children are born there.
    pub(crate) fn note_freezers(&mut self) {
        self.family.in_freezers = self.tenant_freezers.iter().flat_map(Freezer::pids).collect();
    }

    /// Its gates that go by cgroups, and then the one that goes by signals.
    fn gates(&mut self) -> (Vec<&mut dyn Pause>, &mut Stops, &Family) {
        let ours = self
            .freezers
            .iter_mut()
            .chain(&mut self.tenant_freezers)
            .map(|it| it as &mut dyn Pause);
        let theirs = self.foreigns.iter_mut().map(|it| it as &mut dyn Pause);
        let held =
            self.priority.iter_mut().filter(|it| it.is_held()).map(|it| it as &mut dyn Pause);
        (ours.chain(theirs).chain(held).collect(), &mut self.stops, &self.family)
    }

    pub(crate) fn freeze(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let (gates, _, family) = self.gates();
        gates.into_iter().try_for_each(|gate| gate.pause(&mut Context { procs, log, family }))
    }

    pub(crate) fn resume(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let was_held = self.is_held();
        // What it got of idle CPUs is no part of the next window's work.
        let got = was_held.then(|| self.take_cpu(procs).0);
        let (gates, stops, family) = self.gates();
        let mut context = Context { procs, log, family };
        let freed: Vec<_> = gates.into_iter().map(|gate| gate.resume(&mut context)).collect();
        let resumed = if was_held { Ok(()) } else { stops.resume(&mut context) };
        // Until every cgroup is free it is still paused, and the next plan tries again.
        log.failures += freed.iter().filter(|outcome| outcome.is_err()).count() as u64;
        if let Some(since) = self.paused_at.take_if(|_| freed.iter().all(Result::is_ok)) {
            self.meter.busy.note_pause(since.elapsed(), got);
        }
        resumed.and(freed.into_iter().collect())
    }

    pub(crate) fn confirm(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        controllers: &mut LoggedSettings,
    ) -> Option<bool> {
        let age = self.paused_at.map(|since| since.elapsed()).filter(|age| *age >= SETTLED)?;
        if self.is_held() && self.hold(procs, log, controllers).is_err() {
            return Some(false);
        }
        let (gates, stops, family) = self.gates();
        let mut context = Context { procs, log, family };
        let held: Option<Vec<bool>> =
            gates.into_iter().map(|gate| gate.confirm(&mut context, age)).collect();
        Some(!held?.contains(&false) && stops.confirm(&mut context, age)?)
    }

    /// Makes `wanted` the move in force.
    pub(crate) fn place(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        wanted: Option<&Move>,
    ) -> io::Result<()> {
        if self.moved.as_ref().map(|(moved, _)| moved) == wanted {
            return Ok(());
        }
        if let Some((moved, changes)) = self.moved.take() {
            // Children born since have inherited the new CPUs, and go back too.
            let mut pids = self.pids();
            pids.extend(&self.family.lent);
            pids.extend(self.freezers.iter().flat_map(|freezer| cgroup::processes(&freezer.dir)));
            pids.iter().try_for_each(|&pid| affinity::undo(procs, pid, &moved).map(drop))?;
            log.settle(&changes);
        }
        let Some(wanted) = wanted else { return Ok(()) };
        self.moved = Some((wanted.clone(), Vec::new()));
        let stats: Vec<_> = self.pids().into_iter().filter_map(|pid| procs.stat(pid)).collect();
        let change = |stat: &procfs::process::Stat| {
            Change::Affinity(Identity { pid: stat.pid, start: stat.starttime }, wanted.clone())
        };
        let changes: Vec<Change> = stats.iter().map(change).collect();
        log.record(&changes)?;
        self.moved = Some((wanted.clone(), changes));
        stats.iter().try_for_each(|stat| affinity::apply(procs, stat.pid, wanted).map(drop))
    }

    pub(crate) fn drop_cookie(&mut self, procs: &Procs, log: &mut UndoLog) {
        if !self.cookies.changes().is_empty() {
            let pids = self.all_pids();
            cookies::withdraw(procs, log, &mut self.cookies, &pids);
        }
    }

    pub(crate) fn release(mut self, procs: &Procs, log: &mut UndoLog, stale: &mut StaleCgroups) {
        if let Err(error) = self.resume(procs, log).and(self.place(procs, log, None)) {
            tracing::warn!("while letting {} go: {error}", self.name);
        }
        self.stops.notices.follow_up(procs, &self.family, log, SETTLED);
        self.stops.notices.forget(log);
        self.drop_cookie(procs, log);
        self.priority.iter_mut().for_each(|gate| gate.open(stale));
        stale.add(self.freezers.into_iter().chain(self.tenant_freezers));
    }

    /// What it has done since the last call. `plain` says that its company is the same as then, and
    /// `closely` asks for a look at every thread.
    pub(crate) fn read(
        &mut self,
        procs: &Procs,
        scanner: &FileScanner,
        plain: bool,
        closely: bool,
    ) -> Reading {
        let (cpu, kernel) = self.take_cpu(procs);
        let pids = (closely || self.meter.wants_look()).then(|| self.pids());
        let mut reading = self.meter.read(procs, cpu, plain, pids.as_deref());
        reading.kernel = self
            .freezers
            .is_empty()
            .then_some(kernel.min(cpu))
            .filter(|_| !self.meter.busy.calmable.is_empty());
        reading.gated =
            self.priority.as_ref().and_then(|gate| gate.obstacle.as_ref().map(|_| false));
        if self.meter.wants_scan() {
            let pids = pids.unwrap_or_else(|| self.pids());
            self.meter.scan(scanner, pids);
        }
        self.meter.is_capped |= self.limits.in_force.cap.is_some();
        reading
    }

    /// Its CPU time since the last call, and the part of that which was in the kernel.
    pub(crate) fn take_cpu(&mut self, procs: &Procs) -> (Duration, Duration) {
        let total = self.cpu_time(procs);
        let cpu = total - std::mem::replace(&mut self.cpu_read, total);
        (cpu, std::mem::take(&mut self.family.in_kernel))
    }

    /// All the CPU time that it has been seen to use.
    pub(crate) fn cpu_time(&mut self, procs: &Procs) -> Duration {
        self.cpu += self.family.take_cpu(procs);
        self.cpu += self.freezers.iter_mut().map(Freezer::take_cpu).sum();
        self.cpu += self.foreigns.iter_mut().map(Foreign::take_cpu).sum();
        self.cpu
    }

    /// Whether a process in this cgroup is one of the group's for that reason.
    pub(crate) fn encloses(&self, dir: &Path) -> bool {
        self.freezers.iter().any(|ours| dir.starts_with(&ours.dir))
            || self.foreigns.iter().any(|theirs| dir.starts_with(&theirs.dir) && theirs.exists())
    }

    /// The cgroup that holds all of it, if there is one.
    pub fn cgroup(&self) -> Option<&Path> {
        let enclosed = self.family.members.is_empty();
        match (&self.freezers[..], &self.foreigns[..]) {
            ([ours], []) if enclosed => Some(&ours.dir),
            ([], [theirs]) if enclosed || !theirs.freezes() => Some(&theirs.dir),
            _ => None,
        }
    }

    /// `priority`, `freezer`, `signal`, `shim`, `mixed`, or `none`.
    pub fn gate(&self) -> &'static str {
        if let Some(gate) = &self.priority {
            return if gate.obstacle.is_some() { "none" } else { "priority" };
        }
        let freezes = !self.freezers.is_empty() || self.foreigns.iter().any(Foreign::freezes);
        match (freezes, &self.stops.shim_group) {
            (true, _) if self.family.members.is_empty() => "freezer",
            (true, _) => "mixed",
            (false, Some(shim_group)) if shim_group.in_step => "shim",
            (false, _) => "signal",
        }
    }
}
