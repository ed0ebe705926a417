//! Measures what all other processes use of our CPUs, and of our quota.

use fit::outside::Gauge;

use super::usage::Look;
use crate::os::sys;
use crate::peers::limits::Limits;

#[derive(Default)]
pub struct Others {
    pub on_cpus: Gauge,
    pub of_quota: Gauge,
    /// How many CPUs the whole machine has, once that has been read.
    pub machine_cpus: Option<u32>,
}

impl Others {
    pub fn measure(&mut self, look: &Look, limits: &Limits) {
        if self.on_cpus.is_due(look.now)
            && let Some(times) = limits.times()
        {
            // Work of low priority makes way for us, unless we are such work too.
            let free = times.unused + if sys::is_nice() { 0 } else { times.nice };
            let all = look.now * u64::from(limits.cpus.count());
            self.on_cpus.take(look.now, all as i64 - free as i64 - look.cpu_time as i64);
            self.machine_cpus = Some(times.machine_cpus);
        }
        if self.of_quota.is_due(look.now)
            && let Some(used) = limits.quota_used()
        {
            self.of_quota.take(look.now, used as i64 - look.cpu_time as i64);
        }
    }
}
