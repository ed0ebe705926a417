//! The signs by which the watcher changes how, and where, the threads wait.

use super::room::Others;
use super::usage::{LOOK_MICROS, Look, first_threads_times};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::limits::{self, Limits};

/// Of each CPU that it has a thread for, a process that is served gets this many thousandths.
const SERVED: u32 = 800;
/// CPUs are short once this many thousandths of one are lacking. Less is an error of measurement.
const LACKING: u32 = 250;

/// Tells whether CPUs are short, for a process that has no lease.
#[derive(Default)]
pub struct Shortage(Others);

impl Shortage {
    /// `threads` is how many its pools keep busy, and `used` what it has used lately.
    pub fn look(&mut self, look: &Look, limits: &Limits, threads: u32, used: u32) -> bool {
        // The watcher is runnable too.
        let runnable = || limits::runnable().map_or(0, |all| all - 1);
        // A machine can have hundreds of ranks, so one that has its CPU reads no file.
        if used >= SERVED * threads && (threads == 1 || runnable() <= threads) {
            *self = Self::default();
            return false;
        }
        self.0.measure(look, limits);
        let Others { on_cpus, of_quota, machine_cpus } = &self.0;
        let lacks = |cpus: u32, taken: u32| 1000 * threads + taken > 1000 * cpus + LACKING;
        lacks(limits.cpus.count(), on_cpus.used())
            || lacks(limits.widest().threads, of_quota.used())
            || !on_cpus.is_ready() && machine_cpus.is_some_and(|cpus| runnable() > cpus)
    }
}

/// A thread that waits for one part in so many of the time has a rival.
const WAITING: u64 = 4;
/// A thread that has been let go no longer meets its rival. So after this time it is pinned again, to see.
const LOOSE_MICROS: u64 = 40 * LOOK_MICROS;

/// Tells when the first thread works alone, and waits for the CPU that it has pinned itself to.
///
/// Two programs that pin their teams alike have their first threads on the same CPU. While both read their
/// input, say, the other CPUs would be idle.
#[derive(Default)]
pub struct Pinning {
    /// When its wait was last read, and what that was.
    waited: Option<(u64, u64)>,
    loose_until: u64,
}

impl Pinning {
    /// Whether the first thread is to have all of its team's CPUs.
    pub fn is_in_the_way(&mut self, look: &Look, limits: &Limits) -> bool {
        let before = self.waited.take();
        if look.team_has_run {
            self.loose_until = 0;
        } else if look.now >= self.loose_until && Cpus::of(sys::pid()) != limits.cpus {
            self.waited = first_threads_times().map(|[_, waited, _]| (look.now, waited));
            if let Some(((then, old), (now, new))) = before.zip(self.waited)
                && new.saturating_sub(old) * WAITING > now - then
            {
                self.loose_until = now + LOOSE_MICROS;
            }
        }
        look.now < self.loose_until
    }
}

/// A thread that runs for less than this at a time keeps going to sleep. Linux lets one run for longer.
const SHORT_RUN_MICROS: u64 = 500;
/// In thousandths of a CPU.
const UNDER_ONE_CPU: u32 = 900;
/// After this time the team is let go, to see whether it still needs that.
const HOLD_MICROS: u64 = 40 * LOOK_MICROS;

/// Tells when a calmed team does better on one CPU.
///
/// Beside heavy outside load, a thread that wakes on another CPU waits there for its turn. A team that meets
/// very often then spends its time on that, and gets less than one CPU's worth in all.
#[derive(Default)]
pub struct Squeeze {
    before: Option<[u64; 3]>,
    until: u64,
}

impl Squeeze {
    /// Call at each look at a calmed team of this many threads, which has lately had what is `used`.
    pub fn is_due(&mut self, look: &Look, limits: &Limits, threads: u32, used: u32) -> bool {
        let is_crowded = limits::runnable().is_some_and(|all| all > threads + 1);
        if !is_crowded || limits.quota().is_some() {
            *self = Self::default();
        } else if look.now >= self.until {
            let now = first_threads_times();
            if let Some(([ran, _, runs], [has_run, _, has_runs])) = self.before.zip(now) {
                let has_short_runs = has_run - ran < SHORT_RUN_MICROS * (has_runs - runs);
                if has_short_runs && look.team_has_run && used < UNDER_ONE_CPU {
                    self.until = look.now + HOLD_MICROS;
                }
            }
            self.before = now.filter(|_| look.now >= self.until);
        }
        look.now < self.until
    }
}
