//! Plays the daemon's part: runs each plan on the world, and hands the scheduler what it would read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use types::{Cpus, GroupId, Machine, Place, Profile, Sample, Team};

use super::world::{JobRate, SimulatedJob, World};
use crate::report::Phase;
use crate::{Event, GroupSpec, Scheduler, Settings};

const SAMPLES_PER_CPU_SECOND: f64 = 2000.0;
const WORKING_PLACES: u64 = 16;

/// A scheduler, and the world that it schedules. The world may be changed between calls.
#[derive(Debug)]
pub struct Simulation {
    /// The truth.
    pub world: World,
    /// The real scheduler.
    pub scheduler: Scheduler,
    /// How long after its time each window ends.
    pub lateness: Duration,
    /// Whether perf can be used.
    profiles: bool,
    now: Duration,
    present: BTreeSet<usize>,
    programs: BTreeMap<usize, u64>,
    /// By job: seconds of solo work done.
    work: Vec<f64>,
    /// What has been read so far in the present window.
    sample: Sample,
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
            scheduler: Scheduler::new(settings, machine),
            lateness: Duration::ZERO,
            profiles,
            now: Duration::ZERO,
            present: BTreeSet::new(),
            programs: BTreeMap::new(),
            sample: Sample::default(),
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

    /// Says which program a job runs. The scheduler remembers nothing of a job that has none.
    pub fn name_program(&mut self, job: usize, program: u64) {
        self.programs.insert(job, program);
    }

    /// Ends a job.
    pub fn leave(&mut self, job: usize) {
        self.present.remove(&job);
        self.sample.groups.remove(&GroupId(job as u64));
        self.send(Event::Leave(GroupId(job as u64)));
    }

    /// Tells the scheduler something, now.
    pub fn send(&mut self, event: Event) {
        self.scheduler.step(self.now, event);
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

    /// Runs for exactly this long, so that the next event comes in the middle of a window. Returns
    /// the seconds of solo work that each job did meanwhile.
    pub fn pass(&mut self, time: Duration) -> Vec<f64> {
        let (end, before) = (self.now + time, self.work.clone());
        while self.scheduler.plan().until + self.lateness <= end {
            self.window();
        }
        self.advance(end.saturating_sub(self.now));
        self.work.iter().zip(before).map(|(now, then)| now - then).collect()
    }

    /// Runs until the scheduler has made up its mind, or for `limit`.
    pub fn settle(&mut self, limit: Duration) {
        let began = self.now;
        let decided = |this: &Self| match this.scheduler.phase() {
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
        self.scheduler.status().schedule.iter().map(jobs).collect()
    }

    /// True useful CPUs under the enforced partition, with the scheduler's own slot lengths.
    pub fn worth(&self) -> Cpus {
        let slots = self.schedule().into_iter().zip(self.scheduler.status().shares);
        Cpus(slots.map(|(slot, share)| share * self.world.useful(&slot)).sum())
    }

    /// Runs one window.
    pub fn window(&mut self) {
        let sample = self.play();
        self.send(Event::Sample(sample));
    }

    /// Lets the scheduler think, runs the plan to its end, and returns the sample without sending it.
    pub fn play(&mut self) -> Sample {
        while self.scheduler.plan().thinking {
            self.send(Event::Think);
        }
        self.advance(self.scheduler.plan().until.saturating_sub(self.now) + self.lateness);
        let (plan, mut sample) = (self.scheduler.plan(), std::mem::take(&mut self.sample));
        sample.window = plan.window;
        sample.pauses.extend(plan.paused.iter().map(|&id| (id, true)));
        sample
    }

    /// Runs the plan for this long, and adds to the window's readings.
    fn advance(&mut self, time: Duration) {
        let (plan, mut sample) = (self.scheduler.plan().clone(), std::mem::take(&mut self.sample));
        (self.now, sample.length) = (self.now + time, sample.length + time);
        let seconds = time.as_secs_f64();
        let runs = |job: &usize| !plan.paused.contains(&GroupId(*job as u64));
        let running: Vec<usize> = self.present.iter().copied().filter(runs).collect();
        // With no lease, the library calms a job whenever CPUs are short.
        let is_calmed = |job| plan.leases.get(&GroupId(job as u64)).is_none_or(|lease| lease.calm);
        let mut busy = self.world.hog_cpus(&running);
        for (&job, pace) in running.iter().zip(self.world.paces(&running, is_calmed)) {
            self.work[job] += pace.speed * seconds;
            busy += pace.cpus;
            let reading = sample.groups.entry(GroupId(job as u64)).or_default();
            reading.cpu += time.mul_f64(pace.cpus);
            reading.program = self.programs.get(&job).copied();
            let SimulatedJob { width, calm_cost, is_build, .. } = self.world.jobs[job];
            let threads = if is_build || width <= 1.0 { 0 } else { width.ceil() as u32 };
            reading.team = Some(Team { threads, is_calmable: calm_cost.is_some() });
            *reading.kernel.get_or_insert_default() += time.mul_f64(pace.cpus * pace.switching);
            if plan.paused.is_empty() || plan.measure {
                *reading.wait.get_or_insert_default() += time.mul_f64(pace.waiting);
            }
            if self.world.jobs[job].counts {
                *reading.progress.get_or_insert_default() += pace.speed * seconds * self.jitter();
            } else if plan.measure && self.profiles {
                self.take_samples(reading.profile.get_or_insert_default(), job, pace, seconds);
            }
        }
        *sample.busy.get_or_insert_default() += time.mul_f64(busy);
        if let Some((idle, each)) = self.world.power {
            sample.energy.get_or_insert_default().0 += (idle.0 + each.0 * busy) * seconds;
        }
        self.sample = sample;
    }

    /// About normal, around 1.
    fn jitter(&mut self) -> f64 {
        let sum: f64 = (0..12).map(|_| self.random.random::<f64>()).sum();
        (1.0 + self.world.noise * (sum - 6.0)).max(0.0)
    }

    fn take_samples(&mut self, profile: &mut Profile, job: usize, pace: JobRate, seconds: f64) {
        let waits_alone = self.world.jobs[job].waits_alone;
        let working = 1.0 - (1.0 - pace.working * (1.0 - waits_alone)) * self.jitter();

        for _ in 0..(pace.cpus * seconds * SAMPLES_PER_CPU_SECOND) as u32 {
            let place = match self.random.random::<f64>() < working {
                true => Place::new(
                    &[self.world.jobs[job].phase],
                    self.random.random_range(0..WORKING_PLACES) << 8,
                ),
                false if pace.switching > 0.0 => Place::KERNEL,
                false if waits_alone > 0.0 => Place::WAITING,
                false => Place::new(b"runtime", 0),
            };
            profile.add(place, 1);
        }
    }
}
