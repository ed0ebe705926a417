//! Works out how many CPUs this process has room for now.

use fit::outside::Gauge;
use fit::share::{self, Wish};
use fit::width_log::{Reason, Width};

use super::usage::Look;
use crate::os::sys;
use crate::peers::ledger::Peers;
use crate::peers::limits::{self, Limits};

/// After this many looks in a row with CPUs to spare, outside load is no longer measured.
const CALM_LOOKS: u32 = 4;

#[derive(Default)]
pub struct Room {
    outside: Others,
    /// How many threads of other processes were runnable at the last looks, newest first.
    others: [u32; 5],
    calm: u32,
    /// Whether two looks in a row, since the process last rested, have found CPUs to spare.
    has_had_room: bool,
}

impl Room {
    /// The CPUs that are free whatever the ledger and the gauges say. Those tell of the last tenth
    /// of a second, but the count of runnable threads shows at once that peers have finished.
    fn surely_free(&mut self, look: &Look, widest: u32) -> u32 {
        let ours = 1 + ((look.used + 500) / 1000).max(1);
        let others = limits::runnable().map_or(u32::MAX, |all| all.saturating_sub(ours));
        self.others.rotate_right(1);
        self.others[0] = others;
        widest.saturating_sub(others.max(self.others[1]))
    }

    /// For a runtime whose calls are short, so that a passing load cannot slow a long one. It also leaves
    /// room for the threads that were runnable at most of the last looks, before the gauge can show them and
    /// through their pauses. Call it with the answer of [`Self::look`].
    pub fn for_short_calls(&self, room: Width, limits: &Limits, peers: &Peers) -> Width {
        let Others { on_cpus, machine_cpus, .. } = &self.outside;
        // The count is of the whole machine, and includes work of low priority.
        let is_telling = *machine_cpus == Some(limits.cpus.count())
            && peers.wishes().is_empty()
            && (!on_cpus.is_ready() || on_cpus.used() >= share::WORTH_A_CPU / 2);
        let mut others = self.others;
        others.sort_unstable();
        match limits.cpus.count().saturating_sub(others[2]).max(1) {
            threads if is_telling && others[2] < u32::MAX && threads < room.threads => {
                Width { threads, reason: Reason::Outside }
            }
            _ => room,
        }
    }

    pub fn look(&mut self, look: &Look, limits: &Limits, peers: &Peers, serial: u32) -> Width {
        let widest = limits.widest();
        let free = self.surely_free(look, widest.threads);
        self.calm = if free == widest.threads { self.calm.saturating_add(1) } else { 0 };
        self.has_had_room |= self.calm > 1;
        match self.calm {
            0..CALM_LOOKS => self.outside.measure(look, limits),
            _ => self.outside = Others::default(),
        }
        let left = |all: u32, gauge: &Gauge| {
            let used = if self.has_had_room { gauge.used() } else { gauge.used_all_along() };
            let outside = used.saturating_sub(peers.used).max(peers.used_lightly);
            all.saturating_sub(share::cpus_for(outside))
        };
        let budget = left(limits.cpus.count(), &self.outside.on_cpus)
            .min(left(widest.threads, &self.outside.of_quota));
        let ours = Wish { pid: sys::pid(), cpus: widest.threads, serial };
        match share::share(budget, ours, peers.wishes()).max(free) {
            threads if threads == widest.threads => widest,
            threads if peers.used + peers.used_lightly > 0 => {
                Width { threads, reason: Reason::Peers }
            }
            threads => Width { threads, reason: Reason::Outside },
        }
    }
}

/// Measures what all other processes use of our CPUs, and of our quota.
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
