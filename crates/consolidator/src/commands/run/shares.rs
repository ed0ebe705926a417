//! Starts each fitted job on its share of the CPUs, so that whatever counts them agrees, and gives it the rest
//! when that is no longer in its interest.
//!
//! Under a quota there are CPUs enough, and only time is short. A job is then told its share, and runs anywhere.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use engine::{CpuSet, Topology};
use fit::settings::BINDINGS;
use procfs::{CurrentSI, KernelStats};

use crate::base::paths::{proc_root, sys_root};
use crate::fitting::activity::Activity;
use crate::fitting::budget;
use crate::fitting::environment::Variables;
use crate::helpers::tree::Tree;

/// A job's demand is taken to be that of its share if it is within this part of it.
const SLACK: f64 = 0.25;
/// A job is let go once it has suffered at so many looks in a row.
const STRIKES: u32 = 3;
/// A job whose age is within this part of the usual time is about to end.
const NEARLY_DONE: f64 = 0.2;

/// One job's.
pub struct Share {
    cpus: CpuSet,
    began: Instant,
    /// It is still kept on those CPUs.
    is_confined: bool,
    /// Letting go misses a process that is just being born, and a thread that has been calmed onto a part of the
    /// share. So later looks do it again. A thread on a share of one CPU may have pinned itself, and gets just one.
    may_have_stragglers: bool,
    strikes: u32,
    activity: Activity,
}

pub struct Shares {
    all: CpuSet,
    /// The same in an order in which neighbours share a core, and then a cache, and then a node. Each comes with
    /// its node and its cache.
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
    /// The machine's CPUs.
    online: CpuSet,
    /// When we last looked, and how long our CPUs had been idle then.
    idle: Option<(Instant, Duration)>,
}

fn order(topology: &Topology, all: &CpuSet) -> Vec<(u32, [u32; 2])> {
    let place = |cpu: u32| {
        let core = topology.cores.iter().position(|core| core.cpus.contains(cpu));
        (core.map_or([0; 2], |at| [topology.cores[at].node, topology.cores[at].cache]), core, cpu)
    };
    let mut places = Vec::from_iter(all.iter().map(place));
    places.sort();
    places.into_iter().map(|(place, _, cpu)| (cpu, place)).collect()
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

impl Shares {
    /// `None` if there is nothing to divide.
    pub fn new(at_once: usize) -> Option<Self> {
        let (all, most) = budget::cpus().filter(|(_, most)| *most > 1 && at_once > 1)?;
        Some(Self::on(&host::topology(sys_root()), all, most, at_once))
    }

    fn on(topology: &Topology, all: CpuSet, most: u32, at_once: usize) -> Self {
        let online = topology.cores.iter().flat_map(|core| core.cpus.iter()).collect();
        let (widths, ended, idle) = Default::default();
        Self {
            order: order(topology, &all),
            all,
            most,
            at_once,
            room_for: None,
            widths,
            ended,
            online,
            idle,
        }
    }

    fn has_quota(&self) -> bool {
        (self.most as usize) < self.all.len()
    }

    fn is_nearly_done(&self, share: &Share) -> bool {
        let usual = self.ended.1.checked_div(self.ended.0);
        usual.is_some_and(|usual| {
            (share.began.elapsed().div_duration_f64(usual) - 1.0).abs() < NEARLY_DONE
        })
    }

    /// The share for a job, beside those of the `running` ones with the CPUs that each wants. `left` jobs have
    /// yet to start, with this one.
    pub fn give(&self, command: &str, running: &[(&Share, f64)], left: usize) -> Share {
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
        let load = |cpu| {
            let there = running.iter().filter(|(share, _)| share.cpus.contains(cpu));
            there.map(|(share, wanted)| (wanted / share.cpus.len() as f64).clamp(0.1, 1.0)).sum()
        };
        Share {
            cpus: choose(&self.order, load, count),
            began: Instant::now(),
            is_confined: !self.has_quota() && count < most,
            may_have_stragglers: false,
            strikes: 0,
            activity: Activity::default(),
        }
    }

    /// The CPUs to start its job on, unless that is all, and what to add to its environment.
    pub fn settings(&self, share: &Share, is_alone: bool) -> (Option<CpuSet>, Variables) {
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

    /// Gives all the CPUs to each thread of a job that has just its share. Any other has pinned itself.
    pub fn let_go(&self, share: &mut Share, tree: &Tree) {
        share.may_have_stragglers = std::mem::take(&mut share.is_confined) || share.cpus.len() > 1;
        share.strikes = 0;
        for process in &tree.0 {
            host::replace_affinity(proc_root(), process.pid, &share.cpus, &self.all);
        }
    }

    /// Whether our CPUs have had half of one's time to spare since this was last asked.
    pub fn has_idled(&mut self) -> bool {
        let times = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
        // Only those that are online are listed, in order.
        let ours = self.online.iter().zip(times).filter(|(cpu, _)| self.all.contains(*cpu));
        let millis = ours.map(|(_, time)| time.idle_ms() + time.iowait_ms().unwrap_or(0)).sum();
        let (now, idle) = (Instant::now(), Duration::from_millis(millis));
        let before = self.idle.replace((now, idle));
        before.is_some_and(|(then, was)| idle.saturating_sub(was) * 2 > now - then)
    }

    /// Lets a job go if it keeps having more busy threads than its share, or wanting all of that while other
    /// CPUs `have_idled`.
    pub fn look(&mut self, share: &mut Share, command: &str, tree: &Tree, have_idled: bool) {
        if share.may_have_stragglers {
            return self.let_go(share, tree);
        }
        let Some(threads) = share.activity.look(&tree.0).map(|busy| busy.concat()) else { return };
        let wanted: f64 = threads.iter().sum();
        let size = share.cpus.len() as f64;
        let is_wider = wanted > size + (size + 1.0) * SLACK;
        let suffers = is_wider || have_idled && wanted > size * (1.0 - SLACK);
        share.strikes = if suffers { share.strikes + 1 } else { 0 };
        if share.strikes >= STRIKES {
            if is_wider {
                self.widths.insert(program(command), wanted.round() as usize);
            }
            self.let_go(share, tree);
        }
    }
}

impl Share {
    pub fn is_suffering(&self) -> bool {
        self.strikes > 0
    }

    pub fn needs_looks(&self) -> bool {
        self.is_confined || self.may_have_stragglers
    }
}

#[cfg(test)]
mod tests {
    use engine::Core;

    use super::*;

    /// Two nodes, each of two caches, each of two cores, each of two CPUs that are eight apart.
    fn shares(at_once: usize) -> Shares {
        let mut topology = Topology::default();
        for first in 0..8 {
            topology.cores.push(Core::new([first, first + 8].into_iter().collect(), first / 2));
            topology.cores[first as usize].node = first / 4;
        }
        Shares::on(&topology, (0..16).collect(), 16, at_once)
    }

    fn start(shares: &Shares, running: &mut Vec<Share>, left: usize) -> String {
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
