//! Starts each fitted job on its share of the CPUs, so that whatever counts them agrees, and gives it the rest
//! when that is no longer in its interest.
//!
//! Under a quota there are CPUs enough, and only time is short. A job is then told its share, and runs anywhere.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use api::base::{proc_root, sys_root};
use fit::settings::BINDINGS;
use host::IdleClock;
use types::{CpuSet, Topology};

use super::memory::LOOK_EVERY;
use super::pace::next_look;
use super::share::{JobShare, SLACK};
use super::worker::Worker;
use crate::fitting::budget::{self, Variables};
use crate::jobs::list::Jobs;

/// A job whose age is within this part of the usual time is about to end.
const NEARLY_DONE: f64 = 0.2;

pub struct JobShares {
    all: CpuSet,
    /// The same in the order of [`Topology::in_order`], each with its node and its cache.
    order: Vec<(u32, [u32; 2])>,
    /// How many may be kept busy, and the most jobs that run at once.
    most: u32,
    at_once: usize,
    /// The most that there was lately memory for.
    pub room_for: Option<usize>,
    /// For each program that has outgrown a share, the threads that it kept busy.
    widths: BTreeMap<String, usize>,
    /// The jobs that have ended, and the sum of their times.
    ended: (u32, Duration),
    /// When we last looked, and how long our CPUs had been idle then.
    idle: Option<(Instant, Duration)>,
    look_at: Instant,
}

/// The `count` least loaded CPUs. If that costs nothing, they are all of one cache, or else of one node.
fn choose(order: &[(u32, [u32; 2])], load: impl Fn(u32) -> f64, count: usize) -> CpuSet {
    let loads = Vec::from_iter(order.iter().map(|(cpu, _)| (load(*cpu) * 100.0) as u64));
    let mut idlest = Vec::from_iter(0..order.len());
    idlest.sort_by_key(|at| loads[*at]);
    // The idlest of all, and of each node, and of each cache.
    let domains = order.iter().flat_map(|(_, place)| [&place[..1], &place[..]]).chain([&[][..]]);
    let candidates = std::collections::BTreeSet::from_iter(domains).into_iter().map(|domain| {
        let within = idlest.iter().filter(|at| order[**at].1.starts_with(domain));
        (domain.len(), Vec::from_iter(within.take(count).copied()))
    });
    let best =
        candidates.filter(|(_, chosen)| chosen.len() == count).min_by_key(|(depth, chosen)| {
            (chosen.iter().map(|at| loads[*at]).sum::<u64>(), std::cmp::Reverse(*depth))
        });
    best.into_iter().flat_map(|(_, chosen)| chosen).map(|at| order[at].0).collect()
}

/// How many threads a CPU has from these jobs, each with the CPUs that it wants.
fn load(running: &[(&JobShare, f64)], cpu: u32) -> f64 {
    let there = running.iter().filter(|(share, _)| share.cpus.contains(cpu));
    there.map(|(share, wanted)| (wanted / share.cpus.len() as f64).clamp(0.1, 1.0)).sum()
}

/// Jobs are taken to run the same program if they differ only in their numbers.
fn program(command: &str) -> String {
    command.replace(|letter: char| letter.is_ascii_digit() || letter == '.', "")
}

/// Whether a job would choose its own CPUs, or is to be left as it is.
pub fn wants_no_share(command: &str) -> bool {
    let is_set = |name: &str| std::env::var_os(name).is_some();
    let signs = ["taskset", "numactl", "CONSOLIDATOR_FIT=off"];
    signs.into_iter().any(|sign| command.contains(sign))
        || BINDINGS.into_iter().any(|(name, _)| command.contains(name) || is_set(name))
}

impl JobShares {
    /// `None` if there is nothing to divide.
    pub fn new(at_once: usize) -> Option<Self> {
        let (all, most) = budget::cpus().filter(|(_, most)| *most > 1 && at_once > 1)?;
        Some(Self::on(&host::topology(sys_root()), all, most, at_once))
    }

    fn on(topology: &Topology, all: CpuSet, most: u32, at_once: usize) -> Self {
        let (room_for, widths, ended, idle) = Default::default();
        let (order, look_at) = (topology.in_order(&all), Instant::now());
        Self { order, all, most, at_once, room_for, widths, ended, idle, look_at }
    }

    fn has_quota(&self) -> bool {
        (self.most as usize) < self.all.len()
    }

    fn is_nearly_done(&self, share: &JobShare) -> bool {
        let usual = self.ended.1.checked_div(self.ended.0);
        usual.is_some_and(|usual| {
            (share.began.elapsed().div_duration_f64(usual) - 1.0).abs() < NEARLY_DONE
        })
    }

    /// The share for a job, beside those of the `running` ones with the CPUs that each wants. `left` jobs have
    /// yet to start, with this one.
    pub fn give(&self, command: &str, running: &[(&JobShare, f64)], left: usize) -> JobShare {
        let most = self.most as usize;
        // The last jobs take the CPUs of those that are about to end too.
        let at_once = self.room_for.filter(|room| running.len() < *room).unwrap_or(self.at_once);
        let is_last_wave = left < most.min(at_once);
        let stay =
            running.iter().filter(|(share, _)| !(is_last_wave && self.is_nearly_done(share)));
        let stay = Vec::from_iter(stay);
        let taken: usize = stay.iter().map(|(share, _)| share.cpus.len()).sum();
        let takers = left.min(at_once.saturating_sub(stay.len())).max(1);
        let known = self.widths.get(&program(command)).copied().unwrap_or(1);
        let count = (most.saturating_sub(taken) / takers).max(known).min(most);
        let cpus = choose(&self.order, |cpu| load(running, cpu), count);
        JobShare::new(cpus, !self.has_quota() && count < most)
    }

    pub fn note_start(&mut self) {
        self.look_at = self.look_at.min(Instant::now() + LOOK_EVERY);
    }

    /// The CPUs to start its job on, unless that is all, and what to add to its environment.
    pub fn settings(&self, share: &JobShare, is_alone: bool) -> (Option<CpuSet>, Variables) {
        let count = share.cpus.len() as u32;
        let variables = match self.has_quota() {
            _ if is_alone && count == self.most => Variables::new(),
            true => budget::variables(&self.all, count, None),
            false => budget::variables(&self.all, self.most, Some(&share.cpus)),
        };
        (share.is_confined.then(|| share.cpus.clone()), variables)
    }

    pub fn note_end(&mut self, wall: Duration) {
        self.ended = (self.ended.0 + 1, self.ended.1 + wall);
    }

    /// Call when a job has ended and none is to have its CPUs, so that those that still run do.
    pub fn let_all_go(&mut self, running: &mut [Worker]) {
        for Worker { keeper, current, .. } in running {
            let confined = current.share.iter_mut().filter(|share| share.needs_looks());
            confined.for_each(|share| share.let_go(&keeper.tree(), &self.all));
        }
        self.look_at = Instant::now() + LOOK_EVERY;
    }

    /// Whether our CPUs have had half of one's time to spare since this was last asked.
    fn has_idled(&mut self) -> bool {
        let Some(idle) = IdleClock::new(proc_root()).read(&self.all) else { return false };
        let now = Instant::now();
        let before = self.idle.replace((now, idle));
        before.is_some_and(|(then, was)| idle.saturating_sub(was) * 2 > now - then)
    }

    /// The CPUs that are in the shares of more busy jobs than some other CPU is.
    fn overloaded(&self, running: &[Worker]) -> CpuSet {
        let shares = running.iter().filter_map(|worker| worker.current.share.as_ref());
        let shares = Vec::from_iter(shares.map(|share| (share, share.wanted)));
        let loads = Vec::from_iter(self.all.iter().map(|cpu| (cpu, load(&shares, cpu))));
        let least = loads.iter().map(|(_, load)| *load).fold(f64::INFINITY, f64::min).max(1.0);
        loads.into_iter().filter(|(_, load)| *load > least + 1.0 - SLACK).map(|it| it.0).collect()
    }

    /// Lets go of the jobs that suffer on their shares. Returns when to call it again.
    pub fn watch(&mut self, jobs: &Jobs, running: &mut [Worker]) -> Option<Instant> {
        let is_watched =
            |worker: &Worker| worker.current.share.as_ref().is_some_and(JobShare::needs_looks);
        let began = Instant::now();
        let ages =
            running.iter().filter(|worker| is_watched(worker)).map(|it| began - it.current.began);
        let mut youngest = ages.min()?;
        if began < self.look_at {
            return Some(self.look_at);
        }
        let (have_idled, overloaded) = (self.has_idled(), self.overloaded(running));
        for Worker { keeper, current, job, .. } in
            running.iter_mut().filter(|worker| is_watched(worker))
        {
            let Some(share) = current.share.as_mut().filter(|_| current.started) else { continue };
            let are_idler = have_idled || share.cpus.iter().any(|cpu| overloaded.contains(cpu));
            if let Some(width) = share.look(&keeper.tree(), &self.all, are_idler) {
                self.widths.insert(program(&jobs[*job].text()), width);
            }
            if share.is_suffering() {
                youngest = Duration::ZERO;
            }
        }
        self.look_at = next_look(began, youngest);
        Some(self.look_at)
    }
}

#[cfg(test)]
mod tests {
    use types::Core;

    use super::*;

    /// Two nodes, each of two caches, each of two cores, each of two CPUs that are eight apart.
    fn shares(at_once: usize) -> JobShares {
        let mut topology = Topology::default();
        for first in 0..8 {
            topology.cores.push(Core::new([first, first + 8].into_iter().collect(), first / 2));
            topology.cores[first as usize].node = first / 4;
        }
        JobShares::on(&topology, (0..16).collect(), 16, at_once)
    }

    fn start(shares: &JobShares, running: &mut Vec<JobShare>, left: usize) -> String {
        let others = Vec::from_iter(running.iter().map(|it| (it, it.cpus.len() as f64)));
        let share = shares.give("job 1", &others, left);
        running.push_mut(share).cpus.to_string()
    }

    #[test]
    fn shares_are_disjoint_and_keep_within_a_cache_or_a_node_where_they_fit() {
        let all = |at_once, jobs: usize| {
            let (shares, mut running) = (shares(at_once), Vec::new());
            let lefts = (1..=jobs).rev().take(at_once);
            Vec::from_iter(lefts.map(|left| start(&shares, &mut running, left))).join(" ")
        };
        assert_eq!(all(512, 2), "0-3,8-11 4-7,12-15");
        assert_eq!(all(4, 100), "0-1,8-9 2-3,10-11 4-5,12-13 6-7,14-15");
        assert_eq!(all(512, 3), "0-2,8-9 4-6,12-13 3,7,10-11,14-15");
    }

    #[test]
    fn the_last_job_takes_the_cpus_of_those_that_are_about_to_end() {
        for (age, cpus) in [(95, "0-15"), (50, "4-7,12-15"), (300, "4-7,12-15")] {
            let (mut shares, mut running) = (shares(2), Vec::new());
            start(&shares, &mut running, 3);
            running[0].began -= Duration::from_millis(age * 100);
            shares.note_end(Duration::from_secs(10));
            assert_eq!(start(&shares, &mut running, 1), cpus);
        }
    }

    #[test]
    fn a_queue_that_memory_holds_back_has_wider_shares() {
        let (mut shares, mut running) = (shares(512), Vec::new());
        shares.room_for = Some(2);
        assert_eq!(start(&shares, &mut running, 100), "0-3,8-11");
    }

    #[test]
    fn a_program_that_has_outgrown_a_share_gets_a_wider_one() {
        let mut shares = shares(512);
        shares.widths.insert(program("job 27"), 4);
        assert_eq!(start(&shares, &mut Vec::new(), 100), "0-1,8-9");
    }
}
