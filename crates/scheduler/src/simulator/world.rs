//! The simulated truth: how fast each job really runs in any company.
//!
//! It is deliberately not the scheduler's model. Cache harm saturates, bandwidth is a threshold on a
//! sum over all who run, and barrier loss is a power of the load.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use types::{Cpus, Watts};

/// One job.
#[derive(Clone, Debug, Default)]
pub struct SimulatedJob {
    /// The CPUs that it uses alone.
    pub width: f64,
    /// How badly it takes oversubscription: 0 not at all, 1 like a barrier job.
    pub spin: f64,
    /// The part of its CPU time that it spends in code that plainly waits, even when it is alone. If that is
    /// none, its spinning in a crowd looks like any other code.
    pub waits_alone: f64,
    /// The part of its CPU time that goes on switches when it is calmed. `None` if it cannot be.
    pub calm_cost: Option<f64>,
    /// Its threads are separate programs, as in a build.
    pub is_build: bool,
    /// Its use of memory bandwidth, for each CPU. The machine supplies 1 for each.
    pub bandwidth: f64,
    /// By job: the cache harm that each would do it, if that one filled the machine.
    pub harm: Vec<f64>,
    /// It stalls unless this job runs too.
    pub needs: Option<usize>,
    /// Which code it runs. Change it for a change of phase.
    pub phase: u8,
    /// It reports its own progress. Otherwise it is profiled.
    pub counts: bool,
}

/// A machine and its jobs.
#[derive(Clone, Debug, Default)]
pub struct World {
    /// How many CPUs it has.
    pub cpus: u32,
    /// The jobs. A job's index is its group's id and name.
    pub jobs: Vec<SimulatedJob>,
    /// Unregistered threads that always want a CPU.
    pub hogs: f64,
    /// Power when idle, and for each busy CPU. `None` if energy cannot be read.
    pub power: Option<(Watts, Watts)>,
    /// The standard deviation of each reading, as a part of it.
    pub noise: f64,
}

/// What one job does in some company.
#[derive(Clone, Copy)]
pub(crate) struct JobRate {
    pub cpus: f64,
    pub waiting: f64,
    /// Its work in each second of CPU time, against running alone.
    pub working: f64,
    /// The part of its CPU time that goes on switches.
    pub switching: f64,
    pub speed: f64,
}

const NOISE: f64 = 0.05;

impl World {
    /// Jobs of these widths and spins that do each other no other harm, with 5% noise.
    pub fn plain(cpus: u32, jobs: &[(f64, f64)]) -> Self {
        let job =
            |&(width, spin): &(f64, f64)| SimulatedJob { width, spin, ..SimulatedJob::default() };
        Self { cpus, jobs: jobs.iter().map(job).collect(), noise: NOISE, ..Self::default() }
    }

    /// Jobs of any width. Half are barrier jobs, and one pair in three is antagonistic.
    pub fn random(groups: usize, cpus: u32, seed: u64) -> Self {
        let random = &mut Pcg64Mcg::seed_from_u64(seed);
        let mut sometimes = |chance, most: f64| match random.random_bool(chance) {
            true => random.random_range(most / 3.0..most),
            false => 0.0,
        };
        let job = |_| SimulatedJob {
            width: (sometimes(1.0, 1.0).powi(2) * f64::from(cpus)).ceil(),
            spin: sometimes(0.5, 1.5),
            bandwidth: sometimes(0.7, 1.6),
            harm: (0..groups).map(|_| sometimes(0.33, 1.0)).collect(),
            counts: true,
            ..SimulatedJob::default()
        };
        Self { cpus, jobs: (0..groups).map(job).collect(), noise: NOISE, ..Self::default() }
    }

    /// A world with a hidden partition whose slots fill the machine and do themselves no harm,
    /// so nothing can beat it. Across its slots, one pair in three is antagonistic.
    pub fn planted(groups: usize, cpus: u32, seed: u64) -> (Self, Vec<Vec<usize>>) {
        let mut world = Self::random(groups, cpus, seed);
        let random = &mut Pcg64Mcg::seed_from_u64(!seed);
        let mut order: Vec<usize> = (0..groups).collect();
        order.shuffle(random);
        let count = (groups.isqrt() / 2).max(2).max(groups.div_ceil(cpus as usize));
        let slots: Vec<Vec<usize>> = (0..count)
            .map(|slot| order.iter().copied().skip(slot).step_by(count).collect())
            .collect();
        for slot in &slots {
            slot.iter().for_each(|&job| world.jobs[job].width = 1.0);
            // Twice over, so that the first jobs get more than the last.
            for _ in slot.len()..cpus as usize {
                let most = random.random_range(0..slot.len());
                world.jobs[slot[random.random_range(0..=most)]].width += 1.0;
            }
            let excess = world.bandwidth(slot, 1.0).max(1.0);
            for &job in slot {
                world.jobs[job].bandwidth /= excess;
                slot.iter().for_each(|&mate| world.jobs[job].harm[mate] = 0.0);
            }
        }
        (world, slots)
    }

    fn bandwidth(&self, running: &[usize], share: f64) -> f64 {
        let used =
            running.iter().map(|&job| self.jobs[job].bandwidth * self.jobs[job].width * share);
        used.sum::<f64>() / f64::from(self.cpus)
    }

    fn load(&self, running: &[usize]) -> f64 {
        let wanted = running.iter().filter(|&&job| self.can_run(job, running));
        ((wanted.map(|&job| self.jobs[job].width).sum::<f64>() + self.hogs) / f64::from(self.cpus))
            .max(1.0)
    }

    fn can_run(&self, job: usize, running: &[usize]) -> bool {
        self.jobs[job].needs.is_none_or(|other| running.contains(&other))
    }

    pub(crate) fn hog_cpus(&self, running: &[usize]) -> f64 {
        self.hogs / self.load(running)
    }

    /// `is_calmed` says which of them give up their CPUs while they wait, if they can.
    pub(crate) fn paces(
        &self,
        running: &[usize],
        is_calmed: impl Fn(usize) -> bool,
    ) -> Vec<JobRate> {
        let load = self.load(running);
        let starved = self.bandwidth(running, 1.0 / load).max(1.0);
        let pace = |&index: &usize| {
            let job = &self.jobs[index];
            let mates = running.iter().filter(|&&mate| mate != index);
            let harms =
                mates.map(|&mate| job.harm.get(mate).unwrap_or(&0.0) * self.jobs[mate].width);
            let harm = harms.sum::<f64>() / load / f64::from(self.cpus);
            let alone = self.bandwidth(&[index], 1.0).max(1.0);
            let memory = (alone / starved).min(1.0).powf(job.bandwidth.min(1.0));
            let switching = job.calm_cost.filter(|_| is_calmed(index) && load > 1.0);
            let spinning = 1.0 / (1.0 + 2.0 * job.spin * (load - 1.0).powf(0.6));
            let working = switching.map_or(spinning, |cost| (1.0 - cost) / (1.0 - job.waits_alone));
            let share = if self.can_run(index, running) { 1.0 / load } else { 0.0 };
            JobRate {
                cpus: job.width * share,
                // A calmed thread sleeps once it has done its part.
                waiting: job.width * share * (load - 1.0) / switching.map_or(1.0, |_| 2.0),
                working,
                switching: switching.unwrap_or(0.0),
                speed: share * working * memory * (1.0 - 0.6 * (harm / 0.6).tanh()),
            }
        };
        running.iter().map(pace).collect()
    }

    /// The sum of speed x solo CPUs while exactly these jobs run, and none is calmed.
    pub(crate) fn useful(&self, running: &[usize]) -> f64 {
        running
            .iter()
            .zip(self.paces(running, |_| false))
            .map(|(&job, pace)| self.jobs[job].width * pace.speed)
            .sum()
    }

    fn width(&self, jobs: &[usize]) -> f64 {
        jobs.iter().map(|&job| self.jobs[job].width).sum()
    }

    /// Useful CPUs under a partition whose slots last so that all advance equally.
    pub fn worth(&self, slots: &[Vec<usize>]) -> Cpus {
        let time: f64 = slots.iter().map(|slot| self.width(slot) / self.useful(slot)).sum();
        Cpus(self.width(&slots.concat()) / time)
    }

    /// The greatest [`World::worth`] of any partition.
    pub fn brute_force(&self) -> Cpus {
        fn best(turns: &[f64], slots: &mut Vec<usize>, job: usize) -> f64 {
            if 1 << job == turns.len() {
                return slots.iter().map(|&set| turns[set]).sum();
            }
            slots.push(0);
            let mut least = f64::INFINITY;
            for at in (0..slots.len()).rev() {
                slots[at] |= 1 << job;
                least = least.min(best(turns, slots, job + 1));
                slots[at] ^= 1 << job;
                slots.retain(|&set| set != 0);
            }
            least
        }
        let all: Vec<usize> = (0..self.jobs.len()).collect();
        let turn = |set: usize| {
            let slot: Vec<usize> = all.iter().copied().filter(|job| set >> job & 1 == 1).collect();
            self.width(&slot) / self.useful(&slot)
        };
        let turns: Vec<f64> = (0..1 << all.len()).map(turn).collect();
        Cpus(self.width(&all) / best(&turns, &mut Vec::new(), 0))
    }
}
