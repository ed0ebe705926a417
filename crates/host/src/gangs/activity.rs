//! Says which processes are busy, at a cost that hardly grows with the number of idle ones.
//!
//! Each look reads the CPU clocks of the processes that were busy lately, and of the PIDs that have been
//! given out since the last. All the others are read in a sweep, which comes the more seldom the longer it
//! takes. This needs no privilege, and works in any namespace.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::procfs::process::{cpu_time, thread_time};
use crate::procfs::procs::Procs;

/// Sweeps are this far apart at least, and take at most this part of the time.
const SWEEP_EVERY: Duration = Duration::from_millis(250);
const SWEEP_SHARE: f64 = 0.0025;
/// With more new PIDs than this, a sweep costs less than trying each.
const MOST_NEW: i32 = 4096;
/// A process that has been idle for this long is left to the sweeps. A paused one may be so for a while.
const COOLING: Duration = Duration::from_secs(3);
/// A process is busy with this part of a CPU. In a large crowd each one gets little.
const BUSY: f64 = 0.01;

#[derive(Debug)]
struct Clock {
    cpu: Duration,
    read: Instant,
    /// When its present spell of work began, and when it was last seen to work.
    spell: Option<(Instant, Instant)>,
}

#[derive(Debug, Default)]
pub(crate) struct BusyProcesses {
    clocks: BTreeMap<i32, Clock>,
    last_pid: i32,
    next_sweep: Option<Instant>,
}

impl BusyProcesses {
    /// The processes that have used a CPU since the last call, and when each one's spell began.
    pub fn busy(&mut self, procs: &Procs) -> BTreeMap<i32, Instant> {
        let (now, (_, last_pid)) = (Instant::now(), procs.load());
        let spent = thread_time();
        let before = std::mem::replace(&mut self.last_pid, last_pid);
        let is_first = self.next_sweep.is_none();
        let sweeps = self.next_sweep.is_none_or(|due| now >= due)
            || !(0..=MOST_NEW).contains(&(last_pid - before));
        let mut pids: Vec<i32> =
            if sweeps { procs.all() } else { (before + 1..=last_pid).collect() };
        let known = self.clocks.iter().filter(|(_, clock)| sweeps || clock.spell.is_some());
        pids.extend(known.map(|(pid, _)| pid));
        pids.sort();
        pids.dedup();
        let busy = pids.into_iter().filter_map(|pid| Some((pid, self.read(pid, now, is_first)?)));
        let busy = busy.collect();
        if sweeps {
            self.next_sweep =
                Some(now + SWEEP_EVERY.max((thread_time() - spent).div_f64(SWEEP_SHARE)));
        }
        busy
    }

    /// Whether a process has been busy lately.
    pub fn is_warm(&self, pid: i32) -> bool {
        self.clocks.get(&pid).is_some_and(|clock| clock.spell.is_some())
    }

    /// Returns when its spell began, if it has been busy since it was last read. All the time of a process
    /// that is new to us is recent, unless this `is_first` look.
    fn read(&mut self, pid: i32, now: Instant, is_first: bool) -> Option<Instant> {
        let Some(cpu) = cpu_time(pid) else {
            self.clocks.remove(&pid);
            return None;
        };
        let start = if is_first { cpu } else { Duration::ZERO };
        let new = Clock { cpu: start, read: now, spell: (!is_first).then_some((now, now)) };
        let clock = self.clocks.entry(pid).or_insert(new);
        // A clock that has gone back is another process's.
        let used = cpu.checked_sub(clock.cpu).unwrap_or(cpu);
        let is_busy = used > (now - clock.read).mul_f64(BUSY);
        (clock.cpu, clock.read) = (cpu, now);
        clock.spell = match clock.spell {
            spell if is_busy => Some((spell.map_or(now, |(began, _)| began), now)),
            spell => spell.filter(|(_, last)| now - *last < COOLING),
        };
        clock.spell.filter(|_| is_busy).map(|(began, _)| began)
    }
}
