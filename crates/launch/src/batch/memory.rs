//! Decides when there is memory to start another job. A paused job keeps its memory, so taking
//! turns does nothing for a batch that does not fit.

use std::time::{Duration, Instant};

use api::base::proc_root;
use bytesize::ByteSize;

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

pub struct Guard {
    reserve: u64,
    /// Free memory before the first job, and at its lowest since the last one started.
    at_first: u64,
    lowest: u64,
    started: Instant,
    grew: Instant,
    /// The most that the running jobs have used on average.
    job_size: u64,
    /// The user has said that memory is short.
    strict: bool,
    /// When memory was last found to be enough.
    enough_at: Option<Instant>,
}

impl Guard {
    /// `None` if memory cannot be read.
    pub fn new(min_free: Option<ByteSize>) -> Option<Self> {
        host::memory(proc_root()).map(|memory| Self {
            reserve: min_free.map_or(memory.total / DEFAULT_RESERVE, |size| size.as_u64()),
            at_first: memory.available,
            lowest: memory.available,
            started: Instant::now(),
            grew: Instant::now(),
            job_size: 0,
            strict: min_free.is_some(),
            enough_at: None,
        })
    }

    /// `Ok` means that the caller starts a job now. An `Err` may hold a reason to tell the user. With
    /// nothing running there is always room, so the batch cannot stall. A job that takes the place of
    /// a `brief` one need not wait for others to settle, or a stream of them would crawl.
    pub fn admits(&mut self, running: usize, brief: bool) -> Result<(), Option<String>> {
        let hurried = brief && !self.strict;
        if hurried && self.enough_at.is_some_and(|at| at.elapsed() < LOOK_EVERY) {
            return Ok(());
        }
        let Some(memory) = host::memory(proc_root()) else { return Ok(()) };
        let (now, free) = (Instant::now(), memory.available);
        if running == 0 {
            self.at_first = free;
        } else {
            self.job_size = self.job_size.max(self.at_first.saturating_sub(free) / running as u64);
            if free + memory.total / GROWTH < self.lowest {
                (self.lowest, self.grew) = (free, now);
            }
            let settle = if self.strict { SETTLE } else { GLANCE };
            if !hurried && now < self.grew + settle && now < self.started + LONGEST_WAIT {
                return Err(None);
            }
            if free < self.reserve.saturating_add(self.job_size) {
                let reserve = ByteSize(self.reserve);
                return Err(Some(format!(
                    "jobs are waiting for memory, so that {reserve} stays free (--min-free)"
                )));
            }
        }
        (self.lowest, self.started, self.grew, self.enough_at) = (free, now, now, Some(now));
        Ok(())
    }
}
