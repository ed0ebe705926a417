//! The machine-wide instruments: opened at start, armed when a window begins, read when it ends.

use std::time::{Duration, Instant};

use engine::{GroupId, Machine, Meter, Sample, Watts};
use host::{Host, IdleClock};
use pmu::{Energy, Sampler, Scope, Target};

use crate::config::Config;
use crate::input::bad;
use crate::{proc_root, sys_root};

/// How often the machine is checked for hotplug, or a new quota.
const MACHINE_EVERY: Duration = Duration::from_secs(10);
/// In seconds.
const POWER_MEMORY: f64 = 2.0;

pub struct Instruments {
    pub machine: Machine,
    /// Why speeds cannot be measured, with the remedy.
    pub blind: Option<String>,
    /// Over the last few seconds.
    pub power: Option<Watts>,
    sampler: Option<Sampler>,
    sampling: bool,
    period: Duration,
    energy: Option<Energy>,
    idle_clock: IdleClock,
    idle_at_start: Option<Duration>,
    began: Instant,
    machine_checked: Instant,
}

impl Instruments {
    pub fn open(config: &Config) -> anyhow::Result<Self> {
        let (cpus, capacity) = host::cpus(proc_root())?;
        let meter = config.scheduler.meter;
        let opened =
            (meter != Meter::Cpu).then(|| Sampler::open(proc_root(), &cpus, config.sample_period));
        let (sampler, blind) = match opened.transpose() {
            Ok(sampler) => (sampler, None),
            Err(error) if meter == Meter::Profile => return Err(bad(error)),
            Err(error) => {
                let message = format!(
                    "{error}. Until then speeds are not measured, and jobs that fill their CPUs take turns"
                );
                tracing::warn!("{message}");
                (None, Some(message))
            }
        };
        let energy = Energy::open(sys_root());
        Ok(Self {
            machine: Machine { cpus, capacity, profiles: sampler.is_some() },
            blind,
            power: None,
            sampler,
            sampling: false,
            period: config.sample_period,
            energy: energy
                .inspect_err(|e| tracing::info!("the score is per second, not per joule: {e}"))
                .ok(),
            idle_clock: IdleClock::new(proc_root()),
            idle_at_start: None,
            began: Instant::now(),
            machine_checked: Instant::now(),
        })
    }

    pub fn energy_source(&self) -> Option<&'static str> {
        self.energy.as_ref().map(Energy::source)
    }

    /// Whether the sampler needs fresh lists of threads.
    pub fn follows_threads(&self) -> bool {
        self.sampler.as_ref().is_some_and(|sampler| sampler.scope() == Scope::Threads)
    }

    /// The machine, if it has changed. Call between windows.
    pub fn changed_machine(&mut self) -> Option<Machine> {
        if self.machine_checked.elapsed() < MACHINE_EVERY {
            return None;
        }
        self.machine_checked = Instant::now();
        let (cpus, capacity) = host::cpus(proc_root()).ok()?;
        if (&cpus, capacity) == (&self.machine.cpus, self.machine.capacity) {
            return None;
        }
        if self.sampler.take().is_some() {
            self.sampler = Sampler::open(proc_root(), &cpus, self.period).ok();
        }
        self.machine = Machine { cpus, capacity, profiles: self.sampler.is_some() };
        Some(self.machine.clone())
    }

    /// Begins a window in which `sampled` groups are profiled, and with `load`, the machine's load read.
    pub fn begin(&mut self, host: &Host, sampled: &[GroupId], load: bool) {
        self.idle_at_start = load.then(|| self.idle_clock.read(&self.machine.cpus)).flatten();
        let Some(sampler) = self.sampler.as_mut().filter(|_| !sampled.is_empty()) else { return };
        let unsigned = |ids: &[i32]| ids.iter().map(|&id| id as u32).collect();
        let target = |&id| Target {
            id,
            pids: unsigned(&host.pids(id)),
            threads: unsigned(host.threads(id)),
        };
        let failure = sampler.start(&sampled.iter().map(target).collect::<Vec<_>>()).err();
        (self.blind, self.sampling) = (failure.map(|error| error.to_string()), true);
    }

    /// Ends the window, and adds the machine's figures and the profiles to the groups' readings.
    pub fn finish(&mut self, sample: &mut Sample) {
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
        if let Some(sampler) = self.sampler.as_mut().filter(|_| std::mem::take(&mut self.sampling))
        {
            for (id, profile) in sampler.finish() {
                sample.groups.entry(id).and_modify(|reading| reading.profile = Some(profile));
            }
        }
    }
}
