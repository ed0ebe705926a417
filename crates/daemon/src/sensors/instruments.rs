//! The machine-wide instruments: opened at start, armed when a window begins, read when it ends.

use std::time::{Duration, Instant};

use api::base::{bad, proc_root, sys_root};
use api::config::Config;
use api::protocol::Sampling;
use host::{Group, Host, IdleClock};
use pmu::{Core, Description, Energy, Sampler, Scope, Target};
use scheduler::Meter;
use types::{GroupId, Machine, Sample, Watts};

use super::profiler::Profiler;
use crate::blocking;

/// How often the machine is checked for hotplug, or a new quota.
const MACHINE_EVERY: Duration = Duration::from_secs(10);
/// The samples of this many busy CPUs can be read at a switch. A larger machine is sampled more thinly.
const SAMPLED_IN_FULL: usize = 32;
/// In seconds.
const POWER_MEMORY: f64 = 2.0;

pub struct Instruments {
    pub machine: Machine,
    /// Over the last few seconds.
    pub power: Option<Watts>,
    /// `None` if the meter needs none, and an error if there can be none.
    profiler: Option<Result<Profiler, String>>,
    /// What is odd about the machine, and what is done about its size.
    notes: Vec<String>,
    /// The present window is to be profiled.
    profiling: bool,
    energy: Option<Energy>,
    idle_clock: IdleClock,
    idle_at_start: Option<Duration>,
    began: Instant,
    machine_checked: Instant,
}

impl Instruments {
    /// It is slow. Whether they serve the meter that was asked for, [`Self::check`] says.
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let (cpus, capacity) = host::cpus(proc_root())?;
        let meter = config.scheduler.meter;
        let mut cores = Core::all(&Description::read(proc_root(), sys_root()));
        cores.retain(|_| matches!(meter, Meter::Auto | Meter::Retiring));
        let period = config.sample_period * cpus.len().div_ceil(SAMPLED_IN_FULL) as u32;
        let mut notes = host::quirks(proc_root(), sys_root());
        let profiler = (meter != Meter::Cpu).then(|| {
            let sampler = Sampler::open(proc_root(), &cpus, period, &cores);
            sampler.map(Profiler::new).map_err(|error| error.to_string())
        });
        let counters = profiler.iter().flatten().map(|profiler| profiler.status.counters).next();
        let (profiles, counters) = (counters.is_some(), counters == Some(true));
        notes.extend((profiles && period > config.sample_period).then(|| {
            format!(
                "on {} CPUs, samples are {period:?} apart, so that reading them holds up no switch",
                cpus.len()
            )
        }));
        Ok(Self {
            notes,
            machine: Machine { cpus, capacity, profiles, counters },
            power: None,
            profiler,
            profiling: false,
            energy: Energy::open(sys_root())
                .inspect_err(|e| tracing::info!("the score is per second, not per joule: {e}"))
                .ok(),
            idle_clock: IdleClock::new(proc_root()),
            idle_at_start: None,
            began: Instant::now(),
            machine_checked: Instant::now(),
        })
    }

    /// Refuses a meter that cannot work here. `auto` falls back, with a warning.
    pub fn check(self, meter: Meter) -> anyhow::Result<Self> {
        if let Some(Err(cause)) = self.profiler.as_ref().filter(|_| meter != Meter::Auto) {
            return Err(bad(cause));
        }
        if meter == Meter::Retiring && !self.machine.counters {
            return Err(bad(
                "the retiring meter needs hardware counters, and none can be read here; use the auto, profile or cpu meter",
            ));
        }
        self.blind().inspect(|message| tracing::warn!("{message}"));
        Ok(self)
    }

    /// Goes on with the present window on `new` ones. The old ones are slow to close.
    pub fn replace(&mut self, new: Self) {
        let new = Self { began: self.began, ..new };
        let old = std::mem::replace(self, new);
        blocking::start(|| drop(old));
    }

    /// Why speeds cannot be measured, with the remedy.
    pub fn blind(&self) -> Option<String> {
        match self.profiler.as_ref()? {
            Ok(profiler) => profiler.fault.clone(),
            Err(cause) => Some(format!(
                "{cause}. Until then speeds are not measured, and jobs that fill their CPUs take turns"
            )),
        }
    }

    /// How less is measured than an operator may expect.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let shortfall = self.profiler.iter().flatten().flat_map(|profiler| &profiler.shortfall);
        self.notes.iter().chain(shortfall).cloned()
    }

    pub fn energy_source(&self) -> Option<&'static str> {
        self.energy.as_ref().map(Energy::source)
    }

    pub fn sampling(&self) -> Option<Sampling> {
        Some(self.profiler.as_ref()?.as_ref().ok()?.status.clone())
    }

    /// Whether the sampler needs fresh lists of threads.
    pub fn follows_threads(&self) -> bool {
        self.profiler.iter().flatten().any(|profiler| profiler.scope != Scope::Cpus)
    }

    /// Whether the machine has changed under them. Without `now`, it is looked at only now and then.
    pub fn are_stale(&mut self, now: bool) -> bool {
        if !now && self.machine_checked.elapsed() < MACHINE_EVERY {
            return false;
        }
        self.machine_checked = Instant::now();
        let ours = (&self.machine.cpus, self.machine.capacity);
        host::cpus(proc_root()).is_ok_and(|(cpus, capacity)| (&cpus, capacity) != ours)
    }

    /// Begins a window in which `sampled` groups are profiled, and with `load`, the machine's load read.
    pub fn begin(&mut self, host: &Host, sampled: &[GroupId], load: bool) {
        self.idle_at_start = load.then(|| self.idle_clock.read(&self.machine.cpus)).flatten();
        let Some(Ok(profiler)) = self.profiler.as_mut().filter(|_| !sampled.is_empty()) else {
            return;
        };
        let unsigned = |ids: &[i32]| ids.iter().map(|&id| id as u32).collect();
        let target = |&id| Target {
            id,
            pids: unsigned(&host.groups.pids(id)),
            threads: unsigned(host.groups.get(id).map_or(&[], Group::threads)),
            cgroup: host.groups.get(id).and_then(Group::cgroup).map(Into::into),
        };
        profiler.start(sampled.iter().map(target).collect());
        self.profiling = true;
    }

    /// Ends the window, and adds the machine's figures and the profiles to the groups' readings.
    /// Returns whether it was measured as was asked.
    pub fn finish(&mut self, sample: &mut Sample) -> bool {
        let now = Instant::now();
        sample.length = now - std::mem::replace(&mut self.began, now);
        let idle = self
            .idle_at_start
            .and_then(|start| self.idle_clock.read(&self.machine.cpus)?.checked_sub(start));
        sample.busy =
            idle.map(|idle| (sample.length * self.machine.cpus.len() as u32).saturating_sub(idle));
        sample.energy = self.energy.as_mut().and_then(|energy| energy.take().ok());
        let seconds = sample.length.as_secs_f64();
        self.power = sample.energy.map(|energy| {
            let usual = self.power.map_or(energy.0 / seconds, |power| power.0);
            Watts((usual * POWER_MEMORY + energy.0) / (POWER_MEMORY + seconds))
        });
        let Some(Ok(profiler)) = &mut self.profiler else { return true };
        let taken = profiler.finish();
        if !std::mem::take(&mut self.profiling) {
            return true;
        }
        let Some(taken) = taken else { return false };
        for (id, taken) in taken {
            let Some(reading) = sample.groups.get_mut(&id) else { continue };
            (reading.profile, reading.retired, reading.retiring) =
                (Some(taken.profile), taken.retired, taken.retiring);
        }
        true
    }
}
