//! Follows the load that no group causes: unregistered processes, and time that a hypervisor steals.

use std::time::Duration;

use types::{Cpus, Machine, Sample};

use super::Average;
use crate::input::tuning::{ALIKE_CPUS, MEMORY, NOISE, SURE};

/// The kernel reports each CPU's idle time in steps of this many seconds.
const IDLE_TICK: f64 = 0.01;

#[derive(Debug, Default)]
pub(crate) struct Outside {
    /// Over the last second or so. `None` until the machine's load has been read.
    pub load: Option<Cpus>,
    /// The part that no contender could push aside, even when it ran alone.
    pub background: Average,
    /// The mean square of its changes. Load that always swings is part of the machine.
    swing: f64,
}

impl Outside {
    pub fn observe(&mut self, sample: &Sample) {
        let Some(busy) = sample.busy else { return };
        let ours: Duration = sample.groups.values().map(|reading| reading.cpu).sum();
        let seconds = sample.length.as_secs_f64();
        let now = busy.saturating_sub(ours).as_secs_f64() / seconds;
        let usual = self.load.map_or(now, |usual| usual.0);
        self.load = Some(Cpus(usual + (now - usual) * seconds.min(1.0)));
    }

    /// Takes in a change of this many CPUs, seen over `seconds`, and says whether it is more than
    /// rounding and the usual swings explain.
    pub fn is_odd(&mut self, machine: &Machine, change: f64, seconds: f64) -> bool {
        let rounding = 2.0 * IDLE_TICK * (machine.cpus.len() as f64).sqrt() / seconds;
        let limit = ALIKE_CPUS.max(NOISE * machine.capacity.0).max(rounding);
        let odd = change.abs() > limit.max(SURE * self.swing.sqrt());
        self.swing += (change * change - self.swing) / f64::from(MEMORY);
        odd
    }
}
