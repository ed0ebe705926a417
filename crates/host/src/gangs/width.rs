//! Measures how many CPUs some processes want and get, from two looks at their threads.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use types::{CpuSet, Cpus};

use crate::process::affinity;
use crate::procfs::procs::Procs;

/// Over a shorter time, the kernel's figures are too coarse.
pub(crate) const SHORTEST: Duration = Duration::from_millis(20);
/// With more CPUs than this, several threads are busy.
const WIDE: f64 = 1.25;
/// Those who get less than this part of what they want are contended.
pub(crate) const SERVED: f64 = 0.85;
/// Threads that sleep after less CPU time than this do not spin while they wait, or not for long.
const BRIEF_RUN: Duration = Duration::from_micros(250);

#[derive(Clone, Copy, Debug, Default)]
struct Thread {
    ran: Duration,
    waited: Duration,
    sleeps: u64,
    is_runnable: bool,
}

/// The threads of some processes at one moment.
#[derive(Debug)]
pub(crate) struct ThreadTimes {
    pub at: Instant,
    threads: BTreeMap<i32, Thread>,
}

/// What they did between two looks.
#[derive(Clone, Debug)]
pub(crate) struct Width {
    pub wanted: Cpus,
    pub got: Cpus,
    /// Where the busy threads may run.
    pub allowed: CpuSet,
    /// How often its threads went to sleep, in each second of their CPU time.
    pub sleep_rate: f64,
}

impl ThreadTimes {
    pub fn take(procs: &Procs, pids: impl Iterator<Item = i32>) -> Self {
        let read = |(pid, tid)| {
            let ((ran, waited), status) =
                (procs.run_and_wait(pid, tid)?, procs.thread_status(pid, tid)?);
            Some((
                tid,
                Thread { ran, waited, sleeps: status.sleeps, is_runnable: status.state == 'R' },
            ))
        };
        let all = pids.flat_map(|pid| procs.threads(pid).into_iter().map(move |tid| (pid, tid)));
        Self { threads: all.filter_map(read).collect(), at: Instant::now() }
    }

    /// Whether several threads want a CPU at this moment.
    pub fn looks_wide(&self) -> bool {
        self.threads.values().filter(|thread| thread.is_runnable).count() > 1
    }

    pub fn since(&self, before: &Self) -> Width {
        let span = self.at - before.at;
        let (mut ran, mut wanted, mut sleeps) = (Duration::ZERO, Duration::ZERO, 0);
        let mut allowed = CpuSet::default();
        for (tid, now) in &self.threads {
            let then = before.threads.get(tid).copied().unwrap_or_default();
            let (its_run, its_sleeps) =
                (now.ran.saturating_sub(then.ran), now.sleeps.saturating_sub(then.sleeps));
            // The kernel counts a wait only when it ends, which in a crowd can take long.
            let its_want = match then.is_runnable && now.is_runnable && its_sleeps == 0 {
                true => span,
                false => span.min(its_run + now.waited.saturating_sub(then.waited)),
            };
            (ran, wanted, sleeps) = (ran + its_run, wanted + its_want, sleeps + its_sleeps);
            if its_want > span / 10 {
                allowed.extend(affinity::of(*tid).unwrap_or_default().iter());
            }
        }
        let [wanted, got] = [wanted, ran].map(|time| Cpus(time.div_duration_f64(span)));
        Width { wanted, got, allowed, sleep_rate: sleeps as f64 / ran.as_secs_f64().max(1e-9) }
    }
}

impl Width {
    /// Whether these are several busy threads that do not soon sleep when they wait.
    pub fn may_spin(&self) -> bool {
        self.wanted.0 > WIDE && self.sleep_rate * BRIEF_RUN.as_secs_f64() <= 1.0
    }

    pub fn is_contended(&self) -> bool {
        self.got.0 < SERVED * self.wanted.0
    }
}
