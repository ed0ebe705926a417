//! Plays the daemon's part: runs each plan on the world, and hands the engine what it would read.

use std::collections::BTreeSet;
use std::time::Duration;

use engine::report::Phase;
use engine::{
    Cpus, Engine, Event, GroupId, GroupSpec, Joules, Machine, Place, Profile, Reading, Sample,
    Settings,
};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::world::{Pace, World};

const SAMPLES_PER_CPU_SECOND: f64 = 2000.0;
const WORKING_PLACES: u64 = 16;

/// An engine, and the world that it schedules. The world may be changed between calls.
#[derive(Debug)]
pub struct Simulation {
    /// The truth.
    pub world: World,
    /// The real engine.
    pub engine: Engine,
    /// How long after its time each window ends.
    pub lateness: Duration,
    /// Whether perf can be used.
    profiles: bool,
    now: Duration,
    present: BTreeSet<usize>,
    /// By job: seconds of solo work done.
    work: Vec<f64>,
    random: Pcg64Mcg,
}

impl Simulation {
    /// Registers every job of the world.
    pub fn new(world: World, settings: Settings, seed: u64) -> Self {
        let mut simulation = Self::empty(world, settings, seed, true);
        (0..simulation.world.jobs.len()).for_each(|job| simulation.arrive(job, |_| {}));
        simulation
    }

    /// Registers none. Without `profiles`, perf is denied.
    pub fn empty(world: World, settings: Settings, seed: u64, profiles: bool) -> Self {
        let machine = Machine {
            cpus: (0..world.cpus).collect(),
            capacity: Cpus(world.cpus.into()),
            profiles,
            counters: false,
        };
        Self {
            engine: Engine::new(settings, machine),
            lateness: Duration::ZERO,
            profiles,
            now: Duration::ZERO,
            present: BTreeSet::new(),
            work: vec![0.0; world.jobs.len()],
            random: Pcg64Mcg::seed_from_u64(seed),
            world,
        }
    }

    /// Registers a job, with the options that `adjust` sets.
    pub fn arrive(&mut self, job: usize, adjust: impl FnOnce(&mut GroupSpec)) {
        let mut spec = GroupSpec::named(job.to_string());
        adjust(&mut spec);
        self.present.insert(job);
        self.send(Event::Arrive(GroupId(job as u64), spec));
    }

    /// Ends a job.
    pub fn leave(&mut self, job: usize) {
        self.present.remove(&job);
        self.send(Event::Leave(GroupId(job as u64)));
    }

    /// Tells the engine something, now.
    pub fn send(&mut self, event: Event) {
        self.engine.step(self.now, event);
    }

    /// The simulated time.
    pub fn now(&self) -> Duration {
        self.now
    }

    /// Runs for this long, and returns each job's true mean speed meanwhile.
    pub fn run(&mut self, time: Duration) -> Vec<f64> {
        let (began, before) = (self.now, self.work.clone());
        while self.now < began + time {
            self.window();
        }
        let seconds = (self.now - began).as_secs_f64();
        self.work.iter().zip(before).map(|(now, then)| (now - then) / seconds).collect()
    }

    /// Runs until the engine has made up its mind, or for `limit`.
    pub fn settle(&mut self, limit: Duration) {
        let began = self.now;
        let decided = |this: &Self| match this.engine.phase() {
            Phase::Enforcing => true,
            Phase::Observing => this.now > began + Duration::from_secs(5),
            _ => false,
        };
        self.window();
        while !decided(self) && self.now < began + limit {
            self.window();
        }
    }

    /// The enforced partition.
    pub fn schedule(&self) -> Vec<Vec<usize>> {
        let jobs = |slot: &Vec<String>| slot.iter().filter_map(|name| name.parse().ok()).collect();
        self.engine.status().schedule.iter().map(jobs).collect()
    }

    /// True useful CPUs under the enforced partition, with the engine's own slot lengths.
    pub fn worth(&self) -> Cpus {
        let slots = self.schedule().into_iter().zip(self.engine.status().shares);
        Cpus(slots.map(|(slot, share)| share * self.world.useful(&slot)).sum())
    }

    /// Runs one window.
    pub fn window(&mut self) {
        let sample = self.play();
        self.send(Event::Sample(sample));
    }

    /// Lets the engine think, runs the plan to its end, and returns the sample without sending it.
    pub fn play(&mut self) -> Sample {
        while self.engine.plan().thinking {
            self.send(Event::Think);
        }
        let plan = self.engine.plan().clone();
        let mut sample = Sample::default();
        (sample.window, sample.length) =
            (plan.window, plan.until.saturating_sub(self.now) + self.lateness);
        self.now += sample.length;
        let seconds = sample.length.as_secs_f64();
        let runs = |job: &usize| !plan.paused.contains(&GroupId(*job as u64));
        let running: Vec<usize> = self.present.iter().copied().filter(runs).collect();
        let mut busy = self.world.hog_cpus(&running);
        for (&job, pace) in running.iter().zip(self.world.paces(&running)) {
            self.work[job] += pace.speed * seconds;
            busy += pace.cpus;
            let mut reading = Reading::default();
            reading.cpu = sample.length.mul_f64(pace.cpus);
            reading.wait = (plan.paused.is_empty() || self.engine.phase() == Phase::Evaluating)
                .then(|| sample.length.mul_f64(pace.waiting));
            if self.world.jobs[job].counts {
                reading.progress = Some(pace.speed * seconds * self.jitter());
            } else if plan.measure && self.profiles {
                reading.profile = Some(self.profile(job, pace, seconds));
            }
            sample.groups.insert(GroupId(job as u64), reading);
        }
        sample.pauses.extend(plan.paused.iter().map(|&id| (id, true)));
        sample.busy = Some(sample.length.mul_f64(busy));
        sample.energy =
            self.world.power.map(|(idle, each)| Joules((idle.0 + each.0 * busy) * seconds));
        sample
    }

    /// About normal, around 1.
    fn jitter(&mut self) -> f64 {
        let sum: f64 = (0..12).map(|_| self.random.random::<f64>()).sum();
        (1.0 + self.world.noise * (sum - 6.0)).max(0.0)
    }

    fn profile(&mut self, job: usize, pace: Pace, seconds: f64) -> Profile {
        let working = 1.0 - (1.0 - pace.working) * self.jitter();
        let mut profile = Profile::default();
        for _ in 0..(pace.cpus * seconds * SAMPLES_PER_CPU_SECOND) as u32 {
            let place = match self.random.random::<f64>() < working {
                true => Place::new(
                    &[self.world.jobs[job].phase],
                    self.random.random_range(0..WORKING_PLACES) << 8,
                ),
                false => Place::new(b"runtime", 0),
            };
            profile.add(place, 1);
        }
        profile
    }
}
