//! The machine-wide instruments: opened at start, armed when a window begins, read when it ends.

use std::time::{Duration, Instant};

use engine::{GroupId, Machine, Meter, Sample, Watts};
use host::{Host, IdleClock};
use pmu::{Core, Description, Energy, Sampler, Scope, Target};

use crate::config::Config;
use crate::input::bad;
use crate::protocol::Sampling;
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
    /// Those whose counters the meter wants.
    cores: Vec<Core>,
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
        let mut cores = Core::all(&Description::read(proc_root(), sys_root()));
        cores.retain(|_| matches!(meter, Meter::Auto | Meter::Retiring));
        let opened = (meter != Meter::Cpu)
            .then(|| Sampler::open(proc_root(), &cpus, config.sample_period, &cores));
        let (sampler, blind) = match opened.transpose() {
            Ok(sampler) => (sampler, None),
            Err(error) if meter != Meter::Auto => return Err(bad(error)),
            Err(error) => {
                let message = format!(
                    "{error}. Until then speeds are not measured, and jobs that fill their CPUs take turns"
                );
                tracing::warn!("{message}");
                (None, Some(message))
            }
        };
        let counters = sampler.as_ref().is_some_and(Sampler::has_counters);
        if meter == Meter::Retiring && !counters {
            return Err(bad(
                "the retiring meter needs hardware counters, and none can be read here; use the auto, profile or cpu meter",
            ));
        }
        let energy = Energy::open(sys_root());
        Ok(Self {
            machine: Machine { cpus, capacity, profiles: sampler.is_some(), counters },
            cores,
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

    pub fn sampling(&self) -> Option<Sampling> {
        let sampler = self.sampler.as_ref()?;
        Some(Sampling {
            event: sampler.paced_by().into(),
            counters: sampler.has_counters(),
            health: sampler.health(),
        })
    }

    pub fn set_period(&mut self, period: Duration) {
        self.period = period;
        self.sampler.iter_mut().for_each(|sampler| sampler.set_period(period));
    }

    /// Whether the sampler needs fresh lists of threads.
    pub fn follows_threads(&self) -> bool {
        self.sampler.as_ref().is_some_and(|sampler| sampler.scope() != Scope::Cpus)
    }

    /// The machine, if it has changed. Without `now`, it is looked at only now and then.
    pub fn changed_machine(&mut self, now: bool) -> Option<Machine> {
        if !now && self.machine_checked.elapsed() < MACHINE_EVERY {
            return None;
        }
        self.machine_checked = Instant::now();
        let (cpus, capacity) = host::cpus(proc_root()).ok()?;
        if (&cpus, capacity) == (&self.machine.cpus, self.machine.capacity) {
            return None;
        }
        if self.sampler.take().is_some() {
            self.sampler = Sampler::open(proc_root(), &cpus, self.period, &self.cores).ok();
        }
        let counters = self.sampler.as_ref().is_some_and(Sampler::has_counters);
        self.machine = Machine { cpus, capacity, profiles: self.sampler.is_some(), counters };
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
            cgroup: host.cgroup(id).map(Into::into),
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
            for (id, taken) in sampler.finish() {
                let Some(reading) = sample.groups.get_mut(&id) else { continue };
                (reading.profile, reading.retired, reading.retiring) =
                    (Some(taken.profile), taken.retired, taken.retiring);
            }
        }
    }
}
