//! Samples instruction pointers on the CPU clock, and counts them by group and place.
//!
//! With privilege there is one event for each CPU, which sees every process, however short.
//! Without, there is one for each of a bounded number of threads.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use engine::{CpuSet, GroupId, Place, Profile};
use perf_event_open::config::{Cpu, Opts, Proc, SampleOn, Target as PerfTarget, WakeUpOn};
use perf_event_open::count::Counter;
use perf_event_open::event::sw::Software;
use perf_event_open::sample::Sampler as Ring;
use perf_event_open::sample::record::{Priv, Record};

use crate::maps::Maps;

/// Ring sizes, as powers of two pages: 256 KiB for a CPU and 64 KiB for a thread. A sample takes
/// 32 bytes.
const CPU_RING: u8 = 6;
const THREAD_RING: u8 = 4;
/// The threads sampled at once. Their rings stay within the default locked-memory limit of 8 MiB.
const MOST_THREADS: usize = 96;
/// How often the mappings of ended processes are dropped.
const SWEEP_EVERY: Duration = Duration::from_secs(1);

/// What a sampler's events are attached to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// Every CPU.
    Cpus,
    /// Some of the groups' threads.
    Threads,
}

/// Sampling cannot start.
#[derive(Debug, thiserror::Error)]
#[error("cannot sample with perf_event_open: {0}; {remedy}", remedy = remedy(.0))]
pub struct SamplerError(#[from] io::Error);

fn remedy(error: &io::Error) -> &'static str {
    const EMFILE: i32 = 24;
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            "run `sudo sysctl kernel.perf_event_paranoid=2`, or grant CAP_PERFMON \
             (in Docker, --cap-add PERFMON)"
        }
        _ if error.raw_os_error() == Some(EMFILE) => {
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
    /// Its threads, busiest first. Only [`Scope::Threads`] needs them.
    pub threads: Vec<u32>,
}

struct Event {
    ring: Ring,
    counter: Counter,
    /// For a thread: its group, and its CPU time when the window began.
    thread: Option<(GroupId, u64)>,
}

/// Takes profiles, one window at a time. It costs nothing between windows.
pub struct Sampler {
    proc_root: PathBuf,
    scope: Scope,
    period: Duration,
    /// By CPU or by thread id.
    events: BTreeMap<u32, Event>,
    owners: HashMap<u32, GroupId>,
    maps: HashMap<u32, Maps>,
    swept: Instant,
}

impl Sampler {
    /// Opens the widest scope that is permitted, with `period` of CPU time between samples.
    pub fn open(proc_root: &Path, cpus: &CpuSet, period: Duration) -> Result<Self, SamplerError> {
        Self::with_scope(proc_root, cpus, period, Scope::Cpus)
            .or_else(|_| Self::with_scope(proc_root, cpus, period, Scope::Threads))
    }

    /// Opens this scope, or fails.
    pub fn with_scope(
        proc_root: &Path,
        cpus: &CpuSet,
        period: Duration,
        scope: Scope,
    ) -> Result<Self, SamplerError> {
        let (events, owners, maps) = Default::default();
        let (proc_root, swept) = (proc_root.into(), Instant::now());
        let mut sampler = Self { proc_root, scope, period, events, owners, maps, swept };
        if scope == Scope::Threads {
            sampler.event((Proc::CURRENT, Cpu::ALL).into())?;
            return Ok(sampler);
        }
        for cpu in cpus.iter() {
            let event = sampler.event((Proc::ALL, Cpu(cpu)).into())?;
            sampler.events.insert(cpu, event);
        }
        Ok(sampler)
    }

    /// What its events are attached to.
    pub fn scope(&self) -> Scope {
        self.scope
    }

    fn event(&self, target: PerfTarget) -> io::Result<Event> {
        let per_cpu = self.scope == Scope::Cpus;
        let sample_on = SampleOn::Count(self.period.as_nanos() as u64);
        let mut options = Opts { sample_on, ..Opts::default() };
        options.sample_format.code_addr = true;
        options.record_id_all = true;
        options.record_id_format.task = true;
        options.record_id_format.time = true;
        options.exclude.idle = true;
        options.exclude.hv = true;
        options.exclude.kernel = !per_cpu;
        options.extra_record.task = per_cpu;
        options.extra_record.mmap.code = true;
        // Rings are read when the window ends, so nothing is gained by waking us.
        options.wake_up.on = WakeUpOn::Bytes(u32::MAX);
        let counter = Counter::new(Software::CpuClock, target, options)?;
        let ring = counter.sampler(if per_cpu { CPU_RING } else { THREAD_RING })?;
        Ok(Event { ring, counter, thread: None })
    }

    /// Begins a window. A thread that has gone, or that we may not observe, is passed over; any
    /// other failure is returned once the rest have been started.
    pub fn start(&mut self, targets: &[Target]) -> Result<(), SamplerError> {
        let owned = targets.iter().flat_map(|t| t.pids.iter().map(|&pid| (pid, t.id)));
        self.owners = owned.collect();
        let mut outcome = Ok(());
        if self.scope == Scope::Threads {
            let each = (MOST_THREADS / targets.len().max(1)).max(1);
            let chosen =
                targets.iter().flat_map(|t| t.threads.iter().take(each).map(|&tid| (tid, t.id)));
            let chosen: Vec<(u32, GroupId)> = chosen.take(MOST_THREADS).collect();
            // Closing the last event makes the kernel patch its own code, so events are kept.
            let mut kept = std::mem::take(&mut self.events);
            let reused: Vec<_> = chosen.iter().map(|(tid, _)| kept.remove(tid)).collect();
            kept.values_mut().for_each(|event| event.thread = None);
            self.events.extend(kept.into_iter().take(MOST_THREADS - chosen.len()));
            for ((tid, id), event) in chosen.into_iter().zip(reused) {
                let event = event.map_or_else(|| self.event((Proc(tid), Cpu::ALL).into()), Ok);
                match event.and_then(|event| Ok((event.counter.stat()?.count, event))) {
                    Ok((ran, event)) => {
                        self.events.insert(tid, Event { thread: Some((id, ran)), ..event });
                    }
                    Err(error) if is_about_the_thread(&error) => {}
                    Err(error) => outcome = Err(error.into()),
                }
            }
        }
        for event in self.events.values() {
            if self.scope == Scope::Cpus || event.thread.is_some() {
                event.counter.enable()?;
            }
        }
        outcome
    }

    /// Ends the window. Every group that could be sampled has a profile, if only an empty one.
    pub fn finish(&mut self) -> BTreeMap<GroupId, Profile> {
        let mut profiles: BTreeMap<GroupId, Profile> = BTreeMap::new();
        if self.scope == Scope::Cpus {
            profiles.extend(self.owners.values().map(|&id| (id, Profile::default())));
        }
        let mut records = Vec::new();
        for event in self.events.values() {
            // An event that cannot be disabled has lost its CPU or its thread, and is silent.
            let _ = event.counter.disable();
            let before = records.len();
            records.extend(event.ring.iter().into_iter().flatten());
            if let (Some((id, ran)), Ok(now)) = (event.thread, event.counter.stat()) {
                // Without privilege, time in the kernel shows only as samples that never came.
                let due = (now.count - ran) / self.period.as_nanos() as u64;
                let came = records[before..].iter().filter(|(_, r)| matches!(r, Record::Sample(_)));
                let missing = due.saturating_sub(came.count() as u64);
                profiles.entry(id).or_default().add(Place::KERNEL, missing as u32);
            }
        }
        // A fork or a mapping may be on another CPU's ring than the samples that follow it.
        records.sort_by_key(|(_, record)| match record {
            Record::Sample(sample) => sample.record_id.time,
            Record::Mmap(map) => map.record_id.as_ref().and_then(|id| id.time),
            Record::Fork(fork) => Some(fork.time),
            _ => None,
        });
        for (privilege, record) in records {
            if let Some((id, place)) = self.take(privilege, record) {
                profiles.entry(id).or_default().add(place, 1);
            }
        }
        if self.swept.elapsed() >= SWEEP_EVERY {
            self.maps.retain(|pid, _| self.proc_root.join(pid.to_string()).exists());
            self.swept = Instant::now();
        }
        profiles
    }

    fn take(&mut self, privilege: Priv, record: Record) -> Option<(GroupId, Place)> {
        match record {
            Record::Fork(fork) if fork.task.pid != fork.parent_task.pid => {
                let id = *self.owners.get(&fork.parent_task.pid)?;
                self.owners.insert(fork.task.pid, id);
                let inherited = self.maps.get(&fork.parent_task.pid).cloned().unwrap_or_default();
                self.maps.insert(fork.task.pid, inherited);
                None
            }
            Record::Mmap(map) if self.owners.contains_key(&map.task.pid) => {
                let maps = self.maps.entry(map.task.pid).or_default();
                maps.insert(map.addr, map.addr + map.len, map.page_offset, map.file.to_bytes());
                None
            }
            Record::Sample(sample) => {
                let pid = sample.record_id.task?.pid;
                let (id, address) = (*self.owners.get(&pid)?, sample.code_addr?.0);
                let place = match privilege {
                    Priv::User => self.place(pid, address),
                    Priv::GuestUser | Priv::GuestKernel => Place::new(b"[guest]", address),
                    _ => Place::KERNEL,
                };
                Some((id, place))
            }
            _ => None,
        }
    }

    fn place(&mut self, pid: u32, address: u64) -> Place {
        let maps = self.maps.entry(pid).or_default();
        maps.place(address).unwrap_or_else(|| {
            // It was mapped between windows. If the process has gone, note the page as unknown,
            // so that /proc is not asked again for every sample.
            let fresh = Maps::read(&self.proc_root, pid);
            if fresh.place(address).is_some() {
                *maps = fresh;
            } else {
                maps.insert(address & !0xfff, (address | 0xfff).saturating_add(1), 0, b"[unknown]");
            }
            maps.place(address).unwrap_or(Place::KERNEL)
        })
    }
}

fn is_about_the_thread(error: &io::Error) -> bool {
    const ESRCH: i32 = 3;
    error.kind() == io::ErrorKind::PermissionDenied || error.raw_os_error() == Some(ESRCH)
}
