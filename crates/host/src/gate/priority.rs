//! The priority gate, which withholds CPU time and does nothing else. No thread is woken out of a system
//! call, as it is by a stop or a freeze.
//!
//! A group's busy threads, or their processes, are moved into a cgroup of ours, inside the one that they are
//! in. The rest of it still answers. In a pause that cgroup gets only CPU time that nothing
//! else wants. That counts only among siblings, so where groups have different homes it gets a quota too.
//! So does a group that only computes, in a turn that needs every CPU. In a cluster manager's cgroups,
//! [`Managed`] holds it instead.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, BuildHasherDefault};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use fit::settings::GATE;

use super::managed::{self, Managed};
use super::stale::StaleCgroups;
use super::{Context, Pause};
use crate::cgroup;
use crate::cgroup::throttle::{self, Throttle};
use crate::procfs::procs::{Procs, text};
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

/// One of our cgroups.
#[derive(Debug)]
struct Enclosure {
    throttle: Throttle,
    /// Names the cgroup that it is in.
    home: u64,
    /// Outside it, its threads would share their session's weight.
    is_autogrouped: bool,
    /// The weight that its threads would have outside it, in ordinary threads.
    weight: f64,
}

/// What an enclosure counts for in its home.
pub(crate) struct WeightClaim {
    pub home: u64,
    pub is_autogrouped: bool,
    pub weight: f64,
    pub is_held: bool,
}

/// The kernel's weights fall by a fifth for each step of `nice`.
fn weight_of(procs: &Procs, tid: i32) -> f64 {
    let Some(stat) = procs.stat(tid) else { return 1.0 };
    let is_idle = stat.policy == Some(libc::SCHED_IDLE as u32);
    if is_idle { throttle::IDLE_WEIGHT } else { 0.8_f64.powi(stat.nice as i32) }
}

#[derive(Debug, Default)]
pub(crate) struct Priority {
    /// Why it cannot be used for this group, if it cannot.
    pub obstacle: Option<String>,
    /// Some group that it is to give way to is in another cgroup.
    pub needs_quota: bool,
    /// It is to leave even idle CPUs alone, if the kernel has quotas.
    pub wants_quota: bool,
    /// Names the cgroup that the group was in when it came.
    home: u64,
    enclosures: Vec<Enclosure>,
    pub managed: Managed,
    /// The threads that were last asked for.
    wanted: BTreeSet<i32>,
    is_held: bool,
}

fn name_of(home: &Path) -> u64 {
    BuildHasherDefault::<fnv::FnvHasher>::default().hash_one(home)
}

/// Whether we can have the CPU controller reach the children of this cgroup.
pub(crate) fn check_home(home: &Path) -> io::Result<()> {
    cgroup::check_writable(home)?;
    for dir in home.ancestors().take_while(|_| cgroup::is_v2(home)) {
        let offered = text(dir.join("cgroup.controllers"));
        let offered = offered.ok_or_else(|| io::Error::other("there is no cpu controller"))?;
        cgroup::check_access(&dir.join("cgroup.subtree_control"))?;
        if offered.split_whitespace().any(|name| name == "cpu") {
            break;
        }
    }
    Ok(())
}

/// systemd starts a service's commands for reloading and stopping in its cgroup, which would refuse them while
/// it has a gate. A service that delegates has them in a cgroup of their own.
fn check_manager(home: &Path) -> io::Result<()> {
    if managed::slurm_step(home).is_some() {
        return Err(io::Error::other("Slurm would lose sight of its processes"));
    }
    let is_service = cgroup::is_v2(home) && cgroup::name(home).ends_with(".service");
    match is_service && !cgroup::is_delegated(home) {
        true => Err(io::Error::other(format!("{} lacks Delegate=yes", cgroup::name(home)))),
        false => Ok(()),
    }
}

/// Some runtimes look for their limits only in the very cgroup that they are in, and would miss these.
fn check_limits(home: &Path) -> io::Result<()> {
    let is_set = |file: &&str| text(home.join(file)).is_some_and(|it| !it.starts_with("max"));
    match ["memory.max", "cpu.max"].into_iter().find(is_set) {
        Some(file) => {
            Err(io::Error::other(format!("it would hide the {file} of {}", home.display())))
        }
        None => Ok(()),
    }
}

/// The cgroup of this thread's that has the CPU controller, if we may make one of ours in it.
pub(crate) fn home_of(procs: &Procs, tid: i32) -> io::Result<PathBuf> {
    let home = procs.cpu_cgroup(tid).ok_or_else(|| io::Error::other("no cgroups are mounted"))?;
    check_home(&home).and(check_manager(&home)).and(check_limits(&home)).map(|()| home)
}

/// Says what is missing, and what could be used instead.
pub fn lacking(cause: &dyn std::fmt::Display) -> String {
    format!(
        "the priority gate cannot be used ({cause}); `--gate signal` gives turns by SIGSTOP, which can cut a system call short"
    )
}

/// Makes a cgroup of ours if need be, and has the CPU controller reach it.
fn open(
    procs: &Procs,
    log: &mut UndoLog,
    controllers: &mut LoggedSettings,
    dir: &Path,
) -> io::Result<Throttle> {
    let home = dir.parent().ok_or(io::ErrorKind::NotFound)?;
    throttle::create(home, dir)?;
    if cgroup::is_v2(home) {
        controllers.enable(procs, log, dir, "cpu")?;
    }
    Throttle::open(dir)
}

/// Removes what there is of one. Whatever stays is left in the log, for `restore`.
fn discard(log: &mut UndoLog, dir: PathBuf) {
    if throttle::dissolve(&dir).is_ok() {
        log.settle(&[Change::Gate(dir)]);
    }
}

impl Priority {
    /// For a group that has this process.
    pub fn new(procs: &Procs, pid: i32, managed: Managed) -> Self {
        let above = procs.cpu_cgroup(pid).and_then(|home| managed.above(procs, &home).transpose());
        match above.unwrap_or_else(|| home_of(procs, pid)) {
            Ok(home) => Self { home: name_of(&home), managed, ..Self::default() },
            Err(error) => Self { obstacle: Some(error.to_string()), ..Self::default() },
        }
    }

    /// Names the cgroups in which its threads compete.
    pub fn homes(&self) -> impl Iterator<Item = u64> {
        let first = self.enclosures.is_empty().then_some(self.home);
        self.enclosures.iter().map(|enclosure| enclosure.home).chain(first)
    }

    pub fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.enclosures.iter().map(|enclosure| &*enclosure.throttle.dir)
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn may_use_idle_cpus(&self) -> bool {
        self.is_held && !self.enclosures.iter().all(|it| it.throttle.has_quota)
    }

    pub fn has(&self, tids: &BTreeSet<i32>) -> bool {
        self.wanted == *tids
    }

    /// Moves these threads into cgroups of ours, and all others out unless they `may_stay`. The kernel waits
    /// for every CPU before the first of a series of moves, which takes some milliseconds.
    pub fn enclose(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        controllers: &mut LoggedSettings,
        tids: BTreeSet<i32>,
        may_stay: impl Fn(i32) -> bool,
    ) -> io::Result<()> {
        for gone in self.enclosures.extract_if(.., |it| !it.throttle.dir.exists()) {
            discard(log, gone.throttle.dir);
        }
        let mut outside = tids.clone();
        for Enclosure { throttle, weight, .. } in &mut self.enclosures {
            if throttle.is_stale() {
                *throttle = open(procs, log, controllers, &throttle.dir)?;
            }
            // A team's threads are alike, so one stands for all.
            let (mut count, mut each) = (0, None);
            for (member, theirs) in throttle.members(procs) {
                let kept = theirs.iter().filter(|tid| outside.remove(tid)).count();
                count += kept;
                if kept > 0 {
                    each.get_or_insert_with(|| weight_of(procs, member));
                } else if !may_stay(member) {
                    throttle.evict(member);
                }
            }
            *weight = count as f64 * each.unwrap_or(1.0);
        }
        self.wanted.clear();
        self.managed.dirs.clear();
        let mut homes: BTreeMap<String, Vec<i32>> = BTreeMap::new();
        for tid in outside {
            homes.entry(procs.file(tid, "cgroup").unwrap_or_default()).or_default().push(tid);
        }
        for together in homes.into_values() {
            let Some(home) = together.iter().find_map(|tid| procs.cpu_cgroup(*tid)) else {
                continue;
            };
            if let Some(dir) = self.managed.above(procs, &home)? {
                self.managed.dirs.insert(dir);
                continue;
            }
            let enclosure = self.enclosure_in(procs, log, controllers, &home)?;
            let each = weight_of(procs, together[0]);
            for tid in together {
                enclosure.weight += if enclosure.throttle.admit(procs, tid)? { each } else { 0.0 };
            }
        }
        self.wanted = tids;
        Ok(())
    }

    fn enclosure_in(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        controllers: &mut LoggedSettings,
        home: &Path,
    ) -> io::Result<&mut Enclosure> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        if let Some(at) = self.enclosures.iter().position(|it| it.home == name_of(home)) {
            return Ok(&mut self.enclosures[at]);
        }
        check_manager(home)?;
        // The first was checked as the group came, and a limit that it has now may be our own.
        if name_of(home) != self.home {
            check_limits(home)?;
        }
        let us = std::process::id() as i32;
        let start = procs.stat(us).map_or(0, |stat| stat.starttime);
        let dir = home.join(format!("{GATE}{us}-{start}-{}", MADE.fetch_add(1, Relaxed)));
        log.record(&[Change::Gate(dir.clone())])?;
        let throttle = open(procs, log, controllers, &dir).inspect_err(|_| discard(log, dir))?;
        let (is_autogrouped, home) =
            (cgroup::is_root(home) && procs.has_autogroups(), name_of(home));
        Ok(self.enclosures.push_mut(Enclosure { throttle, home, is_autogrouped, weight: 0.0 }))
    }

    pub fn claims(&self) -> impl Iterator<Item = WeightClaim> {
        self.enclosures.iter().map(|&Enclosure { home, is_autogrouped, weight, .. }| WeightClaim {
            home,
            is_autogrouped,
            weight,
            is_held: self.is_held,
        })
    }

    /// Unless it is paused, multiplies its threads' own weight by the factor for their home.
    pub fn weigh(&mut self, factor: impl Fn(u64) -> f64) -> io::Result<()> {
        let Self { is_held, needs_quota, wants_quota, .. } = *self;
        self.each(|Enclosure { throttle, home, weight, .. }| match is_held {
            true => throttle.hold(needs_quota || wants_quota && throttle.can_have_quota),
            // Threads may yet be born in one that is empty.
            false => throttle.weigh(if *weight > 0.0 { *weight * factor(*home) } else { 1.0 }),
        })
    }

    /// That a cgroup is stale is no error: a manager removes ours with its own. It holds nothing back then.
    fn each(&mut self, mut act: impl FnMut(&mut Enclosure) -> io::Result<()>) -> io::Result<()> {
        let mut outcome = Ok(());
        for enclosure in &mut self.enclosures {
            match act(enclosure) {
                Err(_) if enclosure.throttle.is_stale() => self.wanted.clear(),
                done => outcome = outcome.and(done),
            }
        }
        outcome
    }

    /// Gives its threads back to their session, if they share its weight outside our cgroups. Inside, no
    /// weight gives them their due against both the session's other work and other sessions.
    pub fn return_to_session(&mut self, procs: &Procs) {
        let may_go = |it: &&mut Enclosure| it.is_autogrouped && it.weight > 0.0 && !self.is_held;
        for Enclosure { throttle, weight, .. } in self.enclosures.iter_mut().filter(may_go) {
            throttle.members(procs).into_iter().for_each(|(member, _)| throttle.evict(member));
            *weight = 0.0;
            self.wanted.clear();
        }
    }

    /// Gives its cgroups up. Call it when the group is not paused.
    pub fn open(&mut self, stale: &mut StaleCgroups) {
        self.wanted.clear();
        self.enclosures.drain(..).for_each(|it| stale.add_gate(it.throttle.dir));
    }
}

impl Pause for Priority {
    fn pause(&mut self, context: &mut Context) -> io::Result<()> {
        if let Some(obstacle) = &self.obstacle {
            return Err(io::Error::other(obstacle.clone()));
        }
        context.log.check()?;
        self.is_held = true;
        self.managed.hold(context.log)?;
        self.weigh(|_| 1.0)
    }

    fn resume(&mut self, Context { procs, log, .. }: &mut Context) -> io::Result<()> {
        self.managed.lift(procs, log).and(self.each(|enclosure| enclosure.throttle.lift()))?;
        self.is_held = false;
        Ok(())
    }

    /// A group that has had no busy thread may yet start one.
    fn confirm(&mut self, _: &mut Context, _: Duration) -> Option<bool> {
        (!self.is_held || !self.wanted.is_empty()).then_some(true)
    }
}
