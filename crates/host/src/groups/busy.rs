//! Keeps track of which of a group's threads are busy, and of which of those may wait for each other.

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use types::Team;

use crate::procfs::procs::Procs;

/// A thread becomes busy when it wants a CPU for one part in so many of the time, and then stays so for less.
const BUSY: u32 = 5;
const STILL_BUSY: u32 = 20;
/// A calmed thread that wakes this often in a second is at its team's barriers, however little it computes.
const BARRIERS: f64 = 1000.0;
/// A thread that has run within this time is taken to have a duty, such as a heartbeat.
const AWAKE: Duration = Duration::from_secs(60);
/// Over a shorter time, the kernel's figures are too coarse.
const SHORTEST: Duration = Duration::from_millis(20);

#[derive(Clone, Copy, Debug, Default)]
struct Thread {
    pid: i32,
    ran: Duration,
    waited: Duration,
    /// How often it has been given a CPU.
    runs: u64,
    is_busy: bool,
    wakes_often: bool,
    /// It is the preloaded library's. A new thread has its parent's name at first, so it is read twice.
    is_watcher: bool,
    looks: u8,
    /// When it was last seen to have run, though it is not busy.
    woke: Option<Instant>,
}

/// What one thread has done since the last look.
pub(crate) struct Done {
    pub ran: Duration,
    pub waited: Duration,
    pub tid: i32,
    pub pid: i32,
}

#[derive(Debug)]
pub(crate) struct Busy {
    threads: HashMap<i32, Thread>,
    looked_at: Instant,
    /// Since then: the time for which the group was paused, and its CPU time.
    paused: Duration,
    cpu: Duration,
    /// The looks in a row at which much of its CPU time had gone to threads that came and went.
    churn: u32,
    /// The processes that have busy threads, and that a lease reaches.
    pub calmable: Vec<i32>,
}

impl Default for Busy {
    fn default() -> Self {
        let (threads, paused, cpu, calmable) = Default::default();
        Self { threads, looked_at: Instant::now(), paused, cpu, churn: 0, calmable }
    }
}

impl Busy {
    /// How long the group has been free to run since the last look.
    pub fn unseen(&self) -> Duration {
        self.looked_at.elapsed().saturating_sub(self.paused)
    }

    pub fn note_cpu(&mut self, cpu: Duration) {
        self.cpu += cpu;
    }

    /// Call as a pause ends, with the CPU time that the group `got` in it, if it was only held. The kernel
    /// counts a held thread as having waited for a CPU for the rest of the time.
    pub fn note_pause(&mut self, length: Duration, got: Option<Duration>) {
        let (length, all) = (length.min(self.looked_at.elapsed()), self.is_churning());
        self.paused += length;
        let Some(got) = got else { return };
        let inside = Vec::from_iter(self.threads.values_mut().filter(|it| all || it.is_busy));
        let waited = length.saturating_sub(got / inside.len().max(1) as u32);
        inside.into_iter().for_each(|thread| thread.waited += waited);
    }

    /// Whether its work is done by threads that end too soon to be held one by one, as in a build.
    pub fn is_churning(&self) -> bool {
        self.churn > 1
    }

    /// The threads to hold back in a pause, with their processes. In a build those are all, since the ones
    /// that sleep start the ones that work.
    pub fn to_hold(&self) -> impl Iterator<Item = (i32, i32)> {
        let is_held = |thread: &Thread| thread.is_busy || self.is_churning() && !thread.is_watcher;
        self.threads.iter().filter(move |(_, it)| is_held(it)).map(|(tid, it)| (*tid, it.pid))
    }

    /// Whether it does nothing but compute. A build keeps starting programs, and a process whose other threads
    /// wake now and then may be answering someone.
    pub fn only_computes(&self) -> bool {
        let has_woken = |thread: &&Thread| thread.woke.is_some_and(|at| at.elapsed() < AWAKE);
        let awake = BTreeSet::from_iter(self.threads.values().filter(has_woken).map(|it| it.pid));
        !self.is_churning() && !self.to_hold().any(|(_, pid)| awake.contains(&pid))
    }

    /// Whether it has a thread of each of these processes, and of no other.
    pub fn knows(&self, pids: &[i32]) -> bool {
        let known: BTreeSet<&i32> = self.threads.values().map(|thread| &thread.pid).collect();
        known.into_iter().eq(pids)
    }

    pub fn look(&mut self, procs: &Procs, pids: &[i32]) -> Vec<Done> {
        let (before, span) = (std::mem::take(&mut self.threads), self.unseen());
        let mut all = Vec::new();
        for &pid in pids {
            let tids = procs.threads(pid);
            for &tid in &tids {
                let Some((ran, waited, runs)) = procs.schedstat(pid, tid) else { continue };
                let then = before.get(&tid).copied().unwrap_or_default();
                let done = Done {
                    ran: ran.saturating_sub(then.ran),
                    waited: waited.saturating_sub(then.waited),
                    tid,
                    pid,
                };
                let wanted =
                    (done.ran + done.waited) * if then.is_busy { STILL_BUSY } else { BUSY };
                let is_busy = match then.looks {
                    _ if span >= SHORTEST && wanted >= span => true,
                    1.. if span < SHORTEST => then.is_busy,
                    // The kernel reports a wait only when it ends, which in a crowd can take long.
                    1.. if !then.is_busy || !done.ran.is_zero() => false,
                    _ => procs.is_runnable(pid, tid),
                };
                let is_watcher = match then.looks {
                    0 | 1 if tid != pid && tids.len() > 1 => is_watcher(procs, pid, tid),
                    _ => then.is_watcher,
                };
                let (is_busy, looks) = (is_busy && !is_watcher, then.looks.saturating_add(1));
                let has_woken = then.looks > 0 && !then.is_busy && !done.ran.is_zero();
                let woke =
                    has_woken.then(Instant::now).or(then.woke).filter(|_| !is_busy && !is_watcher);
                let wakes_often = match span >= SHORTEST && then.looks > 0 {
                    true => runs.saturating_sub(then.runs) as f64 >= BARRIERS * span.as_secs_f64(),
                    false => then.wakes_often,
                };
                let thread = Thread {
                    pid,
                    ran,
                    waited,
                    runs,
                    is_busy,
                    wakes_often,
                    is_watcher,
                    looks,
                    woke,
                };
                self.threads.insert(tid, thread);
                all.push(done);
            }
        }
        let unexplained = self.cpu.saturating_sub(all.iter().map(|done| done.ran).sum());
        if span >= SHORTEST {
            self.churn = if unexplained * BUSY >= span { self.churn.saturating_add(1) } else { 0 };
        }
        (self.looked_at, self.paused, self.cpu) = (Instant::now(), Duration::ZERO, Duration::ZERO);
        let having = |test: fn(&Thread) -> bool| -> BTreeSet<i32> {
            self.threads.values().filter(|thread| test(thread)).map(|thread| thread.pid).collect()
        };
        self.calmable = Vec::from_iter(&having(|it| it.is_busy) & &having(|it| it.is_watcher));
        all
    }

    /// For a group that is paused: takes in the threads that have begun to want a CPU since the last look.
    pub fn catch_up(&mut self, procs: &Procs, pids: &[i32]) {
        let span = self.looked_at.elapsed();
        for (pid, tid) in
            pids.iter().flat_map(|&pid| procs.threads(pid).into_iter().map(move |tid| (pid, tid)))
        {
            let is_new = !self.threads.contains_key(&tid);
            let thread = self.threads.entry(tid).or_insert(Thread { pid, ..Thread::default() });
            let has_wanted = || {
                let (ran, waited) = procs.run_and_wait(pid, tid).unwrap_or_default();
                (ran + waited).saturating_sub(thread.ran + thread.waited) * BUSY >= span
            };
            thread.is_busy =
                thread.is_busy || (is_new || has_wanted()) && procs.is_runnable(pid, tid);
        }
    }

    /// Whether a thread is of a team, and would be busy if its process had not calmed it.
    pub fn sleeps_at_barriers(&self, tid: i32) -> bool {
        self.threads.get(&tid).is_some_and(|it| it.wakes_often && self.calmable.contains(&it.pid))
    }

    /// `are_ranks` says that its processes were started by a launcher of parallel jobs.
    pub fn team(&self, are_ranks: bool) -> Team {
        let mut counts: HashMap<i32, u32> = HashMap::new();
        let busy =
            self.threads.iter().filter(|(tid, it)| it.is_busy || self.sleeps_at_barriers(**tid));
        busy.for_each(|(_, thread)| *counts.entry(thread.pid).or_default() += 1);
        // The search that finds ranks takes a while, and those that can be calmed show at once.
        let is_rank = |pid| are_ranks || self.calmable.len() > 1 && self.calmable.contains(&pid);
        counts.retain(|pid, count| *count > 1 || is_rank(*pid));
        let is_calmable =
            !counts.is_empty() && counts.keys().all(|pid| self.calmable.contains(pid));
        Team { threads: counts.values().sum(), is_calmable }
    }
}

fn is_watcher(procs: &Procs, pid: i32, tid: i32) -> bool {
    let name = procs.file(pid, &format!("task/{tid}/comm"));
    name.is_some_and(|name| name.trim_end().as_bytes() == fit::settings::THREAD.to_bytes())
}
