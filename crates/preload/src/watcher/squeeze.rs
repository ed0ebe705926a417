//! Tells when a calmed team does better on one CPU.
//!
//! Beside heavy outside load, a thread that wakes on another CPU waits there for its turn. A team that meets
//! very often then spends its time on that, and gets less than one CPU's worth in all.

use super::usage::{LOOK_MICROS, Look, first_threads_times};
use crate::peers::limits::{self, Limits};

/// A thread that runs for less than this at a time keeps going to sleep. Linux lets one run for longer.
const SHORT_RUN_MICROS: u64 = 500;
/// In thousandths of a CPU.
const UNDER_ONE_CPU: u32 = 900;
/// After this time the team is let go, to see whether it still needs that.
const HOLD_MICROS: u64 = 40 * LOOK_MICROS;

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
