//! Tells whether CPUs are short, for a process that has no lease.

use super::others::Others;
use super::usage::Look;
use crate::peers::limits::{self, Limits};

/// Of each CPU that it has a thread for, a process that is served gets this many thousandths.
const SERVED: u32 = 800;
/// CPUs are short once this many thousandths of one are lacking. Less is an error of measurement.
const LACKING: u32 = 250;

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
