//! One registered group: its cgroups and its loose processes, paused and read as one.

use std::collections::HashMap;
use std::io;
use std::time::{Duration, Instant};

use engine::{CpuSet, Move, Reading};

use crate::family::Family;
use crate::foreign::Foreign;
use crate::freezer::Freezer;
use crate::limits::Limits;
use crate::process::Identity;
use crate::procs::Procs;
use crate::stops::Stops;
use crate::undo::{Change, UndoLog};
use crate::{Root, affinity, cookies, vms};

/// Threads are looked at this often even when nothing asks for it.
const THREADS_EVERY: Duration = Duration::from_secs(4);
/// Open files are searched for a GPU or a VM after as long again as the group has lived, up to this.
const FILES_EVERY: Duration = Duration::from_secs(20);
/// A pause has had time to take hold after this long.
const SETTLED: Duration = Duration::from_millis(40);
/// A thread is busy if it has this part of the busiest one's CPU time.
const BUSY: u32 = 10;

#[derive(Debug)]
pub(crate) struct Group {
    pub name: String,
    pub family: Family,
    pub freezers: Vec<Freezer>,
    pub foreigns: Vec<Foreign>,
    pub paused_at: Option<Instant>,
    /// Busiest first, as of the last look.
    pub threads: Vec<i32>,
    pub stops: Stops,
    pub limits: Limits,
    pub cookies: crate::knobs::Knobs,
    moved: Option<(Move, Vec<Change>)>,
    /// Each thread's time run and time waited.
    times: HashMap<i32, (Duration, Duration)>,
    looked_at: Instant,
    /// CPU time since the last look, if that was one window ago or all since were plain Linux.
    unlooked_cpu: Option<Duration>,
    born: Instant,
    files_due: Instant,
    /// Its virtual machines, as of the last search of open files.
    vms: Vec<i32>,
}

impl Group {
    pub fn new(name: &str) -> Self {
        let now = Instant::now();
        Self {
            name: name.to_owned(),
            family: Family::default(),
            freezers: Vec::new(),
            foreigns: Vec::new(),
            paused_at: None,
            threads: Vec::new(),
            stops: Stops::default(),
            limits: Limits::default(),
            cookies: Default::default(),
            moved: None,
            times: HashMap::new(),
            looked_at: now,
            unlooked_cpu: None,
            born: now,
            files_due: now,
            vms: Vec::new(),
        }
    }

    /// Its live processes, the keepers among them.
    pub fn all_pids(&self) -> Vec<i32> {
        let mut pids = self.family.live();
        pids.extend(self.freezers.iter().flat_map(Freezer::pids));
        pids.extend(self.foreigns.iter().filter(|f| f.freezes()).flat_map(Foreign::pids));
        pids
    }

    /// The processes to register for the same group again, its registered cgroups apart.
    pub fn roots(&self, procs: &Procs) -> Vec<Root> {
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
    pub fn gather(&mut self, procs: &Procs) -> io::Result<()> {
        let pids = self.foreigns.iter().filter(|f| !f.freezes()).flat_map(Foreign::pids);
        let mut others = pids.filter(|&pid| pid != std::process::id() as i32);
        others.try_for_each(|pid| self.family.adopt(procs, pid, false).map(drop))?;
        // One who joined in a pause would not be stopped.
        let seat = self.stops.seat.as_mut().filter(|_| self.paused_at.is_none());
        seat.map_or(Ok(()), |seat| seat.agree(procs, &mut self.family))
    }

    pub fn has_freezer(&self) -> bool {
        !self.freezers.is_empty() || self.foreigns.iter().any(Foreign::freezes)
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
    pub fn prune(&mut self, log: &mut UndoLog) -> bool {
        let empty = |freezer: &mut Freezer| freezer.root.has_ended() && freezer.pids().is_empty();
        self.freezers.extract_if(.., empty).for_each(|freezer| freezer.release(log));
        // An empty cgroup may fill again, so it is dropped only once it is thawed.
        self.foreigns.retain_mut(|foreign| foreign.is_populated() || foreign.thaw(log).is_err());
        !self.freezers.is_empty()
            || !self.foreigns.is_empty()
            || self.family.members.values().any(|member| !member.process.has_ended())
    }

    pub fn pause(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let gathered = self.gather(procs);
        self.paused_at = Some(Instant::now());
        self.freeze(log)?;
        gathered?;
        self.stops.pause(procs, &self.family, log)
    }

    pub fn freeze(&mut self, log: &mut UndoLog) -> io::Result<()> {
        if !self.freezers.is_empty() {
            log.check()?;
        }
        self.freezers.iter().try_for_each(|freezer| freezer.set(true))?;
        self.foreigns.iter_mut().try_for_each(|foreign| foreign.freeze(log))
    }

    pub fn resume(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let mut thawed: Vec<_> = self.freezers.iter().map(Freezer::thaw).collect();
        thawed.extend(self.foreigns.iter_mut().map(|foreign| foreign.thaw(log)));
        // Until every thaw has worked it is still paused, and the next plan tries again.
        log.failures += thawed.iter().filter(|thaw| thaw.is_err()).count() as u64;
        self.paused_at.take_if(|_| thawed.iter().all(Result::is_ok));
        self.stops.resume(procs, &self.family, log)?;
        thawed.into_iter().collect()
    }

    pub fn confirm(&mut self, procs: &Procs, log: &mut UndoLog) -> Option<bool> {
        let age = self.paused_at.map(|since| since.elapsed()).filter(|age| *age >= SETTLED)?;
        let ours = self.freezers.iter().map(|freezer| freezer.confirm(procs, age));
        let theirs = self.foreigns.iter_mut().map(|foreign| foreign.confirm(procs, log, age));
        let frozen: Option<Vec<bool>> = ours.chain(theirs).collect();
        Some(!frozen?.contains(&false) && self.stops.confirm(procs, &self.family))
    }

    /// Makes `wanted` the move in force.
    pub fn place(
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
            self.pids().iter().try_for_each(|&pid| affinity::undo(procs, pid, &moved).map(drop))?;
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

    pub fn drop_cookie(&mut self, procs: &Procs, log: &mut UndoLog) {
        if !self.cookies.changes().is_empty() {
            let pids = self.all_pids();
            cookies::withdraw(procs, log, &mut self.cookies, &pids);
        }
    }

    pub fn release(mut self, procs: &Procs, log: &mut UndoLog) {
        if let Err(error) = self.resume(procs, log).and(self.place(procs, log, None)) {
            tracing::warn!("while letting {} go: {error}", self.name);
        }
        self.drop_cookie(procs, log);
        self.freezers.iter().for_each(|freezer| freezer.release(log));
    }

    /// Passes over what it has done so far, which is no part of the present window's work.
    pub fn begin(&mut self, procs: &Procs) {
        self.read(procs, true, true);
        self.doubt_kind();
    }

    /// Has the next reading look for a GPU or a VM.
    pub fn doubt_kind(&mut self) {
        self.files_due = self.born;
    }

    /// What it has done since the last call. `plain` says that no group was paused meanwhile, and
    /// `closely` asks for a look at every thread.
    pub fn read(&mut self, procs: &Procs, plain: bool, closely: bool) -> Reading {
        let mut reading = self.measure(procs, plain, closely);
        let each = self.vms.iter().filter_map(|&pid| vms::is_migrating(procs.root(), pid));
        reading.migrating = each.max();
        reading
    }

    fn measure(&mut self, procs: &Procs, plain: bool, closely: bool) -> Reading {
        let mut reading = Reading::default();
        reading.cpu = self.family.take_cpu(procs);
        reading.cpu += self.freezers.iter_mut().map(Freezer::take_cpu).sum();
        reading.cpu += self.foreigns.iter_mut().map(Foreign::take_cpu).sum();
        self.unlooked_cpu = self
            .unlooked_cpu
            .filter(|before| plain || (closely && before.is_zero()))
            .map(|before| before + reading.cpu);
        let now = Instant::now();
        if !closely && now < self.files_due.min(self.looked_at + THREADS_EVERY) {
            return reading;
        }
        let pids = self.pids();
        let (wait, allowed) = self.look_at_threads(procs, &pids);
        // The look may span several windows; this one gets its part of the wait.
        reading.wait = self.unlooked_cpu.map(|cpu| match cpu {
            Duration::ZERO => wait,
            _ => wait.mul_f64(reading.cpu.div_duration_f64(cpu)),
        });
        reading.allowed = Some(allowed);
        (self.unlooked_cpu, self.looked_at) = (Some(Duration::ZERO), now);
        if now >= self.files_due {
            let kinds: Vec<_> = pids.iter().map(|&pid| procs.is_gpu_job_and_vm(pid)).collect();
            reading.gpu = Some(kinds.iter().any(|(gpu, _)| *gpu));
            self.vms = pids.iter().zip(kinds).filter(|(_, (_, vm))| *vm).map(|(p, _)| *p).collect();
            reading.vm = Some(!self.vms.is_empty());
            self.files_due = now + (now - self.born).min(FILES_EVERY);
        }
        reading
    }

    /// Time waited since the last look, and where the busy threads may run. An idle `mpirun` may
    /// run anywhere, while its ranks are bound.
    fn look_at_threads(&mut self, procs: &Procs, pids: &[i32]) -> (Duration, CpuSet) {
        let before = std::mem::take(&mut self.times);
        let (mut waited, mut ran) = (Duration::ZERO, Vec::new());
        for &pid in pids {
            for tid in procs.threads(pid) {
                let Some((run, wait)) = procs.run_and_wait(pid, tid) else { continue };
                let (run_before, wait_before) = before.get(&tid).copied().unwrap_or_default();
                waited += wait.saturating_sub(wait_before);
                ran.push((run.saturating_sub(run_before), tid));
                self.times.insert(tid, (run, wait));
            }
        }
        ran.sort_by(|a, b| b.cmp(a));
        self.threads = ran.iter().map(|(_, tid)| *tid).collect();
        let least = ran.first().map_or(Duration::ZERO, |(most, _)| *most / BUSY);
        let busy = ran.iter().take_while(|(run, _)| *run > least);
        let mut allowed = CpuSet::default();
        busy.filter_map(|(_, tid)| affinity::of(*tid)).for_each(|set| allowed.extend(set.iter()));
        (waited, allowed)
    }
}
