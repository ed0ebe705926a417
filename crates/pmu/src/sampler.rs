//! Samples the groups, one window at a time, and decides what the streams are attached to.
//!
//! Hardware counters are opened only on registered groups: by cgroup where a group has one, else on
//! a bounded number of its threads. Without counters there is only the clock, and with privilege
//! that is sampled on each CPU, which sees every process however short.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use perf_event_open::config::{Cgroup, Cpu, Proc};
use types::{CpuSet, GroupId, Place};

use crate::group;
use crate::places::{Entry, Places, Taken};
use crate::rings::{Allowance, FOR_CACHES, FOR_SAMPLES, FOR_SWITCHES};
use crate::stream::{Health, Item, Reach, Recipe, Stream, time_event};
use crate::topdown::Core;

/// Ring sizes. A sample takes 72 bytes, and 8 more for each counter, so at the default period a
/// small ring holds over 300 ms of one CPU. A longer window is judged by its first part.
const CPU_RING: u64 = 512 << 10;
const SMALL_RING: u64 = 64 << 10;
/// The threads sampled at once, and the cgroups.
const MOST_THREADS: usize = 96;
const MOST_CGROUPS: usize = 7;
/// The streams that are opened on CPUs, for all of them or for cgroups. Each takes descriptors, locked
/// memory, time to open, and two calls in each measured window.
const MOST_ON_CPUS: usize = 256;

/// What a sampler's events are attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every CPU.
    Cpus,
    /// The groups' cgroups, and some threads of the groups that have none.
    Groups,
    /// Some of the groups' threads, while they are in user code.
    Threads,
}

/// Sampling or counting cannot start.
#[derive(Debug, thiserror::Error)]
#[error("cannot use perf_event_open: {0}; {remedy}", remedy = remedy(.0))]
pub struct SamplerError(#[from] io::Error);

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "run `sudo sysctl kernel.perf_event_paranoid=2`, or grant CAP_PERFMON \
             (in Docker, --cap-add PERFMON)"
        }
        io::ErrorKind::OutOfMemory => "raise the limit on locked memory (ulimit -l)",
        _ if error.raw_os_error() == Some(libc::EMFILE) => {
            "raise the hard limit on open files (ulimit -Hn)"
        }
        _ => "the kernel needs CONFIG_PERF_EVENTS, and any sandbox must allow the call",
    }
}

/// A group to sample in the coming window.
#[derive(Clone, Debug)]
pub struct Target {
    /// The group.
    pub id: GroupId,
    /// Its processes.
    pub pids: Vec<u32>,
    /// Its threads, busiest first. [`Scope::Cpus`] does not need them.
    pub threads: Vec<u32>,
    /// The cgroup that holds all of it and nothing else, if there is one.
    pub cgroup: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Cpu(u32),
    /// With its inode, since a restarted unit has a new cgroup of the same name.
    Cgroup(PathBuf, u64, u32),
    Thread(u32),
}

/// A subject, and the number of a recipe.
type Key = (Subject, usize);

/// Takes profiles, one window at a time. It costs nothing between windows.
pub struct Sampler {
    scope: Scope,
    cpus: CpuSet,
    period: Duration,
    recipes: Vec<Recipe>,
    /// The kernel has refused a cgroup, as it does where perf_event is a v1 controller.
    no_cgroups: bool,
    streams: BTreeMap<Key, Stream>,
    /// The streams of this window, and the group that each is for, if it is for one.
    active: Vec<(Key, Option<GroupId>)>,
    places: Places,
    health: Health,
    /// The size of each ring.
    ring: u64,
    /// The groups that had no stream in the last window, for want of room.
    left_out: usize,
}

/// The cgroups that can be sampled at once, each on every one of so many CPUs.
fn most_cgroups(cpus: usize) -> usize {
    MOST_CGROUPS.min(MOST_ON_CPUS / cpus.max(1))
}

impl Sampler {
    /// Opens the best that is permitted, with `period` of CPU time between samples. It reads the
    /// counters of these `cores` if it can.
    pub fn open(
        proc_root: &Path,
        cpus: &CpuSet,
        period: Duration,
        cores: &[Core],
    ) -> Result<Self, SamplerError> {
        // All kinds of core share one TSC, and we may be running on any of them.
        let pace = cores.iter().find_map(|core| time_event(core.code("reference_cycles")?));
        let recipes: Option<Vec<Recipe>> =
            cores.iter().map(|core| Recipe::of(core, |_| pace)).collect();
        let counting = recipes.into_iter().filter(|recipes| !recipes.is_empty());
        let counting = counting
            .flat_map(|recipes| [(Scope::Groups, recipes.clone()), (Scope::Threads, recipes)]);
        let open = |(scope, recipes)| Self::with(proc_root, cpus, period, scope, recipes);
        let found = counting.chain([(Scope::Cpus, vec![Recipe::clock()])]).flat_map(open).next();
        found.map_or_else(|| Self::with_scope(proc_root, cpus, period, Scope::Threads), Ok)
    }

    /// Opens this scope on the clock alone, or fails.
    pub fn with_scope(
        proc_root: &Path,
        cpus: &CpuSet,
        period: Duration,
        scope: Scope,
    ) -> Result<Self, SamplerError> {
        Self::with(proc_root, cpus, period, scope, vec![Recipe::clock()])
    }

    fn with(
        proc_root: &Path,
        cpus: &CpuSet,
        period: Duration,
        scope: Scope,
        recipes: Vec<Recipe>,
    ) -> Result<Self, SamplerError> {
        let (streams, active, health) = Default::default();
        let (cpus, places) = (cpus.clone(), Places::new(proc_root));
        let (count, wanted) = match scope {
            Scope::Cpus => (cpus.len().min(MOST_ON_CPUS), CPU_RING),
            Scope::Groups => (MOST_THREADS + most_cgroups(cpus.len()) * cpus.len(), SMALL_RING),
            Scope::Threads => (MOST_THREADS, SMALL_RING),
        };
        // Whoever may sample only threads can have no other kind of ring.
        let unused = if scope == Scope::Threads { FOR_SWITCHES + FOR_CACHES } else { 0.0 };
        let mut sampler = Self {
            ring: Allowance::ours().ring(FOR_SAMPLES + unused, count, wanted),
            left_out: 0,
            scope,
            cpus,
            period,
            recipes,
            no_cgroups: false,
            streams,
            active,
            places,
            health,
        };
        if scope == Scope::Cpus {
            let sampled =
                sampler.cpus.iter().step_by(sampler.cpus.len().div_ceil(MOST_ON_CPUS).max(1));
            for key in sampled.map(|cpu| (Subject::Cpu(cpu), 0)).collect::<Vec<Key>>() {
                sampler.streams.insert(key.clone(), sampler.stream(&key)?);
            }
        } else {
            // To perf, thread 0 is the caller.
            (0..sampler.recipes.len())
                .try_for_each(|at| sampler.stream(&(Subject::Thread(0), at)).map(drop))?;
        }
        Ok(sampler)
    }

    /// What its events are attached to.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    /// Whether its samples carry retired slots.
    pub fn has_counters(&self) -> bool {
        self.recipes[0].slots.is_some()
    }

    /// The event that samples: `reference_cycles` or `cpu_clock`.
    pub fn paced_by(&self) -> &str {
        &self.recipes[0].layout[0].0
    }

    /// What it has had and missed since it was opened.
    pub fn health(&self) -> Health {
        self.health
    }

    /// How it measures less than it would with more room, if it does.
    pub fn shortfall(&self) -> Option<String> {
        match self.scope {
            _ if self.left_out > 0 => {
                Some(format!("{} groups were not sampled, since at most {MOST_THREADS} threads are at once", self.left_out))
            }
            Scope::Cpus if self.streams.len() < self.cpus.len() => {
                Some(format!("only {} of the {} CPUs are sampled", self.streams.len(), self.cpus.len()))
            }
            _ => (self.ring < SMALL_RING).then(|| {
                "only the start of a window is sampled, for want of locked memory; raise its limit (ulimit -l)".into()
            }),
        }
    }

    fn stream(&self, (subject, recipe): &Key) -> io::Result<Stream> {
        let kernel = self.scope != Scope::Threads;
        let open = |target, forks| {
            Stream::open(
                &self.recipes[*recipe],
                target,
                self.period,
                Reach { bytes: self.ring, kernel, forks },
            )
        };
        match subject {
            Subject::Cpu(cpu) => open((Proc::ALL, Cpu(*cpu)).into(), true),
            Subject::Thread(tid) => open((Proc(*tid), Cpu::ALL).into(), false),
            Subject::Cgroup(dir, _, cpu) => {
                // It must stay open until the whole group has been.
                let dir = File::open(dir)?;
                open((Cgroup(&dir), Cpu(*cpu)).into(), true)
            }
        }
    }

    /// The streams that these targets need, within the limits.
    fn wanted(&self, targets: &[Target]) -> Vec<(Key, Option<GroupId>)> {
        if self.scope == Scope::Cpus {
            return self.streams.keys().map(|key| (key.clone(), None)).collect();
        }
        let (mut wanted, mut loose) = (Vec::new(), Vec::new());
        for target in targets {
            let room = self.scope == Scope::Groups
                && !self.no_cgroups
                && wanted.len() < most_cgroups(self.cpus.len()) * self.cpus.len();
            let inode = |dir: &PathBuf| {
                std::fs::metadata(dir).ok().map(|dir| std::os::unix::fs::MetadataExt::ino(&dir))
            };
            let Some((dir, inode)) =
                target.cgroup.as_ref().filter(|_| room).and_then(|dir| Some((dir, inode(dir)?)))
            else {
                loose.push(target);
                continue;
            };
            let serves = |cpu| {
                self.recipes
                    .iter()
                    .position(|recipe| recipe.cpus.as_ref().is_none_or(|cpus| cpus.contains(cpu)))
            };
            let keys = self
                .cpus
                .iter()
                .filter_map(|cpu| Some((Subject::Cgroup(dir.clone(), inode, cpu), serves(cpu)?)));
            wanted.extend(keys.map(|key| (key, Some(target.id))));
        }
        let most = MOST_THREADS / self.recipes.len();
        let each = (most / loose.len().max(1)).max(1);
        let threads = loose
            .iter()
            .flat_map(|target| target.threads.iter().take(each).map(|&tid| (tid, target.id)));
        let kinds = |(tid, id)| {
            (0..self.recipes.len()).map(move |at| ((Subject::Thread(tid), at), Some(id)))
        };
        wanted.extend(threads.take(most).flat_map(kinds));
        wanted
    }

    /// Whether [`Self::start`] would have no stream to open for these targets, which is its slow part.
    pub fn is_ready(&self, targets: &[Target]) -> bool {
        self.wanted(targets).iter().all(|(key, _)| self.streams.contains_key(key))
    }

    /// Begins a window. A thread that has gone, or that we may not observe, is passed over; any
    /// other failure is returned once the rest have been started.
    pub fn start(&mut self, targets: &[Target]) -> Result<(), SamplerError> {
        let owned = targets.iter().flat_map(|t| t.pids.iter().map(|&pid| (pid, t.id)));
        self.places.owners = owned.collect();
        let wanted = self.wanted(targets);
        let served: BTreeSet<GroupId> = wanted.iter().filter_map(|(_, id)| *id).collect();
        let lacks = |target: &&Target| {
            self.scope != Scope::Cpus && !target.threads.is_empty() && !served.contains(&target.id)
        };
        self.left_out = targets.iter().filter(lacks).count();
        // Closing the last event makes the kernel patch its own code, so streams are kept.
        let mut spare = std::mem::take(&mut self.streams);
        self.streams.extend(wanted.iter().filter_map(|(key, _)| spare.remove_entry(key)));
        let cgroups = if self.scope == Scope::Groups {
            most_cgroups(self.cpus.len()) * self.cpus.len()
        } else {
            0
        };
        self.streams
            .extend(spare.into_iter().take((MOST_THREADS + cgroups).saturating_sub(wanted.len())));
        let mut outcome = Ok(());
        self.active.clear();
        for (key, id) in wanted {
            let stream = self.streams.remove(&key).map_or_else(|| self.stream(&key), Ok);
            match stream.and_then(|stream| stream.switch(true).map(|()| stream)) {
                Ok(stream) => {
                    self.streams.insert(key.clone(), stream);
                    self.active.push((key, id));
                }
                Err(error) if refuses_cgroups(&key.0, &error) => {
                    self.no_cgroups = true;
                    self.active.iter().for_each(|(key, _)| _ = self.streams[key].switch(false));
                    return self.start(targets);
                }
                Err(error) if is_about_the_subject(&error) => {}
                Err(error) => outcome = Err(error.into()),
            }
        }
        outcome
    }

    /// Ends the window. Every group that could be sampled has a profile, if only an empty one.
    pub fn finish(&mut self) -> BTreeMap<GroupId, Taken> {
        let mut taken: BTreeMap<GroupId, Taken> = BTreeMap::new();
        if self.scope == Scope::Cpus {
            taken.extend(self.places.owners.values().map(|&id| (id, Taken::default())));
        }
        let mut slots: BTreeMap<GroupId, [f64; 2]> = BTreeMap::new();
        for (key, id) in std::mem::take(&mut self.active) {
            let Some(stream) = self.streams.get_mut(&key) else { continue };
            // One that cannot be switched off has lost its CPU or its thread, and is silent.
            let _ = stream.switch(false);
            let (recipe, places, before) =
                (&self.recipes[key.1], &mut self.places, self.health.samples);
            let totals = stream.drain(&mut self.health, |item| match item {
                Item::Other(record) => places.note_record(id, record),
                Item::Tick(tick) if tick.after_gap => {}
                Item::Tick(tick) => {
                    let retired = recipe.slots(tick.counts).map(|[retired, _]| retired);
                    let (pid, address, mode) = (tick.pid, tick.address, tick.mode);
                    places.note(tick.time, id, Entry::Sample { pid, address, mode, retired });
                }
            });
            let Some(id) = id else { continue };
            let profile = &mut taken.entry(id).or_default().profile;
            if self.scope == Scope::Threads && !stream.is_crowded(self.health.samples - before) {
                // Without privilege, time in the kernel shows only as samples that never came.
                let due = totals.running.div_duration_f64(self.period) as u64;
                profile.add(Place::KERNEL, due.saturating_sub(self.health.samples - before) as u32);
            }
            if let Some([retired, offered]) = recipe.slots(&totals.counts) {
                let sums = slots.entry(id).or_default();
                *sums = [sums[0] + retired, sums[1] + offered];
            }
        }
        self.places.settle(&mut taken);
        for (id, [retired, offered]) in slots.into_iter().filter(|(_, [_, offered])| *offered > 0.0)
        {
            taken.entry(id).or_default().retiring = Some(retired / offered);
        }
        taken
    }
}

fn refuses_cgroups(subject: &Subject, error: &io::Error) -> bool {
    matches!(subject, Subject::Cgroup(dir, ..) if dir.exists())
        && matches!(
            error.raw_os_error(),
            Some(libc::ENOENT | libc::EBADF | libc::EINVAL | libc::EACCES)
        )
}

fn is_about_the_subject(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::PermissionDenied | io::ErrorKind::NotFound)
        || group::is_gone(error)
}

#[cfg(test)]
mod tests {
    //! On software events, with page faults standing in for retired slots.

    use super::*;
    use crate::stream::tests::{Toucher, recipe};

    struct Made(PathBuf);

    impl Drop for Made {
        fn drop(&mut self) {
            std::fs::remove_dir(&self.0).unwrap();
        }
    }

    /// A cgroup inside our own.
    fn cgroup() -> Option<Made> {
        let own = std::fs::read_to_string("/proc/self/cgroup").ok()?;
        let own = own.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let mount =
            procfs::mounts().ok()?.into_iter().find(|mount| mount.fs_vfstype == "cgroup2")?;
        let dir =
            Path::new(&mount.fs_file).join(own).join(format!("test-pmu-{}", std::process::id()));
        std::fs::create_dir(&dir).ok().map(|()| Made(dir))
    }

    #[test]
    fn only_the_registered_group_is_counted_by_cgroup_or_by_thread() {
        let cpus =
            std::fs::read_to_string("/sys/devices/system/cpu/online").unwrap().parse().unwrap();
        let sampler = Sampler::with(
            "/proc".as_ref(),
            &cpus,
            Duration::from_millis(2),
            Scope::Groups,
            vec![recipe()],
        );
        let (Ok(mut sampler), Some(home)) = (sampler, cgroup()) else {
            return skips::skip("it needs perf with privilege, and a cgroup");
        };
        let (mut job, mut stranger) = (Toucher::start(), Toucher::start());
        let pid = job.0.id();
        std::fs::write(home.0.join("cgroup.procs"), pid.to_string()).unwrap();
        for (threads, cgroup) in [(vec![], Some(home.0.clone())), (vec![pid], None)] {
            let before = job.faults();
            sampler.start(&[Target { id: GroupId(1), pids: vec![pid], threads, cgroup }]).unwrap();
            [&mut job, &mut stranger].into_iter().for_each(Toucher::go);
            [&mut job, &mut stranger].into_iter().for_each(Toucher::wait);
            let taken = sampler.finish().remove(&GroupId(1)).unwrap();
            let (counted, truth) =
                (taken.retired.unwrap().samples(), (job.faults() - before) as f64);
            assert!(
                (0.95..=1.0).contains(&(counted / truth)) && taken.retiring > Some(0.0),
                "{counted} of {truth}"
            );
        }
    }
}
