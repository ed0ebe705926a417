//! Decides when there is room to start another job. A paused job keeps its memory, so taking
//! turns does nothing for a batch that does not fit.

use std::time::{Duration, Instant};

use bytesize::ByteSize;

use crate::base::paths::proc_root;

/// How often free memory is looked at while jobs wait.
pub const LOOK_EVERY: Duration = Duration::from_millis(25);
/// By default, a jobs file leaves this part of memory free.
const DEFAULT_RESERVE: u64 = 10;
/// A job is given this long to show its size before the next one starts: briefly by default,
/// and longer when the user has said that memory is short.
const GLANCE: Duration = Duration::from_millis(25);
const SETTLE: Duration = Duration::from_millis(300);
/// A job that is still growing holds up the next one for no longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// Growth in one look that is more than noise, as a part of all memory.
const GROWTH: u64 = 2000;

pub struct Room {
    at_once: usize,
    guard: Option<Guard>,
}

struct Guard {
    reserve: u64,
    settle: Duration,
    /// Free memory before the first job, and at its lowest since the last one started.
    at_first: u64,
    lowest: u64,
    started: Instant,
    grew: Instant,
    /// The most that the running jobs have used on average.
    job_size: u64,
}

impl Room {
    pub fn new(at_once: usize, min_free: Option<ByteSize>, from_file: bool) -> Self {
        let memory = host::memory(proc_root()).filter(|_| from_file || min_free.is_some());
        let guard = memory.map(|memory| Guard {
            reserve: min_free.map_or(memory.total / DEFAULT_RESERVE, |size| size.as_u64()),
            settle: if min_free.is_some() { SETTLE } else { GLANCE },
            at_first: memory.available,
            lowest: memory.available,
            started: Instant::now(),
            grew: Instant::now(),
            job_size: 0,
        });
        Self { at_once, guard }
    }

    /// `Ok` means that the caller starts a job now. An `Err` may hold a reason to tell the user.
    /// With nothing running there is always room, so the batch cannot stall.
    pub fn admits(&mut self, running: usize) -> Result<(), Option<String>> {
        let full = running >= self.at_once;
        let guarded = self.guard.as_mut().filter(|_| !full);
        let Some((guard, memory)) =
            guarded.and_then(|guard| Some((guard, host::memory(proc_root())?)))
        else {
            return if full { Err(None) } else { Ok(()) };
        };
        let (now, free) = (Instant::now(), memory.available);
        if running == 0 {
            guard.at_first = free;
        } else {
            guard.job_size =
                guard.job_size.max(guard.at_first.saturating_sub(free) / running as u64);
            if free + memory.total / GROWTH < guard.lowest {
                (guard.lowest, guard.grew) = (free, now);
            }
            if now < guard.grew + guard.settle && now < guard.started + LONGEST_WAIT {
                return Err(None);
            }
            if free < guard.reserve.saturating_add(guard.job_size) {
                let reserve = ByteSize(guard.reserve);
                return Err(Some(format!(
                    "jobs are waiting for memory, so that {reserve} stays free (--min-free)"
                )));
            }
        }
        (guard.lowest, guard.started, guard.grew) = (free, now, now);
        Ok(())
    }
}
