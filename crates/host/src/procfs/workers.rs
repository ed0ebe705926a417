//! Finds the work that is done for a group outside it: by kernel threads that are named after one
//! of its threads, by the helpers that its registration names, and in softirqs. Whatever is in a
//! group is already in that group's CPU time, and is not counted here again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use procfs::{CurrentSI, KernelStats};
use types::GroupId;

use super::process::Process;
use super::procs::Procs;

const SEARCH_EVERY: Duration = Duration::from_secs(2);
const KTHREADD: i32 = 2;
/// Each is followed by the id of the thread that it works for. From Linux 6.4, vhost's workers are
/// threads of their owner instead.
const KERNEL_WORKERS: [&str; 3] = ["vhost-", "kvm-pit/", "kvm-nx-lpage-recovery-"];
/// The kernel keeps this much of a process's name.
const NAME_BYTES: usize = 15;

/// A group, as the search needs to know it.
pub(crate) struct Client<'a> {
    pub pids: Vec<i32>,
    pub helpers: &'a [String],
}

#[derive(Debug)]
struct Worker {
    process: Process,
    /// Whom it works for. Empty for everyone.
    clients: Vec<GroupId>,
    counted: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Workers {
    workers: BTreeMap<i32, Worker>,
    /// Helpers that were named by a PID which is no longer theirs.
    ended: BTreeSet<i32>,
    searched: Option<Instant>,
    softirq: Option<Duration>,
    /// Dedicated work that has not been handed over, as its group was paused.
    pub dedicated: BTreeMap<GroupId, Duration>,
}

/// Only with CONFIG_IRQ_TIME_ACCOUNTING, which gives this file, is a softirq left out of the time
/// of the task that it interrupts. Otherwise only ksoftirqd's time is nobody's yet.
fn times_softirqs(procs: &Procs) -> bool {
    procs.root().join("pressure/irq").exists()
}

impl Workers {
    pub fn is_due(&self) -> bool {
        self.searched.is_none_or(|at| at.elapsed() >= SEARCH_EVERY)
    }

    pub fn search(&mut self, procs: &Procs, groups: &BTreeMap<GroupId, Client>) {
        self.searched = Some(Instant::now());
        self.dedicated.retain(|id, _| groups.contains_key(id));
        let members: BTreeSet<i32> =
            groups.values().flat_map(|group| group.pids.iter().copied()).collect();
        let kernel: BTreeSet<i32> = procs.children(KTHREADD).into_iter().collect();
        let any_helpers = groups.values().any(|group| !group.helpers.is_empty());
        let candidates = if any_helpers { procs.all() } else { kernel.iter().copied().collect() };
        let mut before = std::mem::take(&mut self.workers);
        self.ended.extend(
            before.iter().filter(|(_, worker)| worker.process.has_ended()).map(|(pid, _)| *pid),
        );
        self.ended
            .retain(|pid| groups.values().any(|group| group.helpers.contains(&pid.to_string())));
        for pid in candidates.into_iter().filter(|pid| !members.contains(pid)) {
            let name = procs.name(pid).unwrap_or_default();
            let owner = KERNEL_WORKERS
                .iter()
                .find_map(|prefix| name.strip_prefix(prefix)?.parse::<i32>().ok());
            let owner = owner.filter(|_| kernel.contains(&pid));
            let serves = |group: &Client| {
                let named = |helper: &String| match helper.parse::<i32>() {
                    Ok(number) => number == pid && !self.ended.contains(&pid),
                    // Anyone can call a program anything, and must not run up another's bill.
                    Err(_) => {
                        let uid = |pid: &i32| procs.status(*pid).map(|status| status.real_uid);
                        helper.bytes().take(NAME_BYTES).eq(name.bytes().take(NAME_BYTES))
                            && (uid(&pid) == Some(0)
                                || group.pids.iter().any(|member| uid(member) == uid(&pid)))
                    }
                };
                let has = |tid: i32| {
                    group
                        .pids
                        .iter()
                        .any(|pid| procs.root().join(format!("{pid}/task/{tid}")).exists())
                };
                group.helpers.iter().any(named) || owner.is_some_and(has)
            };
            let clients: Vec<GroupId> =
                groups.iter().filter(|(_, group)| serves(group)).map(|(id, _)| *id).collect();
            let common =
                kernel.contains(&pid) && name.starts_with("ksoftirqd/") && !times_softirqs(procs);
            if clients.is_empty() && !common {
                continue;
            }
            let new = || {
                let process = Process::open(pid).ok()?;
                Some(Worker { counted: process.cpu_time()?, process, clients: Vec::new() })
            };
            let worker =
                before.remove(&pid).filter(|known| !known.process.has_ended()).or_else(new);
            self.workers.extend(worker.map(|worker| (pid, Worker { clients, ..worker })));
        }
    }

    /// Adds to the dedicated work, and returns the shared work since the last call.
    pub fn take(&mut self, procs: &Procs) -> Vec<(Vec<GroupId>, Duration)> {
        let mut shared: BTreeMap<Vec<GroupId>, Duration> = BTreeMap::new();
        for worker in self.workers.values_mut() {
            let now = worker
                .process
                .cpu_time()
                .filter(|_| !worker.process.has_ended())
                .unwrap_or(worker.counted);
            let spent = now.saturating_sub(std::mem::replace(&mut worker.counted, now));
            match worker.clients[..] {
                [only] => *self.dedicated.entry(only).or_default() += spent,
                _ => *shared.entry(worker.clients.clone()).or_default() += spent,
            }
        }
        let ticks = times_softirqs(procs)
            .then(|| KernelStats::current().ok()?.total.softirq_ms())
            .flatten();
        let now = ticks.map(Duration::from_millis);
        if let Some((now, before)) = now.zip(std::mem::replace(&mut self.softirq, now)) {
            *shared.entry(Vec::new()).or_default() += now.saturating_sub(before);
        }
        shared.into_iter().filter(|(_, spent)| !spent.is_zero()).collect()
    }
}
