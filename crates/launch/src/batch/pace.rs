//! Decides when there is CPU to start another job.
//!
//! Only the jobs of the user's batches count. Other load slows them, but to wait for it would give away our share.
//!
//! Jobs that spin while they wait for a later one would hold their CPUs for ever. So when none has
//! started or ended for long, one more starts anyway. How long depends on how much they look like work.

use std::time::{Duration, Instant};

use super::demand::JobActivity;
use super::memory::LOOK_EVERY;

/// A job starts when this much of a CPU is free.
const ROOM: f64 = 0.6;
/// Jobs that spend this part of their CPU time in the kernel, and write nothing, are polling.
const POLLING: f64 = 0.2;
/// The wait for jobs that poll, for those that compute in silence, and for those that write as they go.
const POLLING_PATIENCE: Duration = Duration::from_secs(2);
const SILENT_PATIENCE: Duration = Duration::from_secs(15);
const WRITING_PATIENCE: Duration = Duration::from_secs(600);

/// Looking at the running jobs takes at most one part in so many of our time.
const LOOK_COST: u32 = 20;

/// When to look again at jobs of which the youngest has this age, after a look that `began` then.
pub fn next_look(began: Instant, youngest: Duration) -> Instant {
    let pause = (youngest / 8).clamp(LOOK_EVERY, LOOK_EVERY * 10);
    Instant::now() + pause.max(began.elapsed() * LOOK_COST)
}

pub struct Pace {
    capacity: f64,
    /// The jobs are fitted, so each can narrow itself to one CPU.
    fitted: bool,
    /// When a job last started or ended, and when one last wrote anything.
    changed: Instant,
    wrote: Instant,
    /// What the jobs have done since the later of those.
    quietly: JobActivity,
    /// How many have started for want of progress, since one last ended.
    forced: u32,
    longest: Duration,
}

impl Pace {
    pub fn new(capacity: f64, fitted: bool, now: Instant) -> Self {
        let (quietly, forced, longest) = Default::default();
        Self {
            capacity: capacity.max(1.0),
            fitted,
            changed: now,
            wrote: now,
            quietly,
            forced,
            longest,
        }
    }

    pub fn has_room(&self, demands: impl Iterator<Item = f64>) -> bool {
        let most = if self.fitted { 1.0 } else { f64::INFINITY };
        demands.map(|cpus| cpus.min(most)).sum::<f64>() + ROOM <= self.capacity
    }

    pub fn is_stalled(&self, now: Instant) -> bool {
        let JobActivity { user, system, .. } = self.quietly;
        let quiet = now - self.changed.max(self.wrote);
        // A job may well take as long as an earlier one did, and each vain start doubles the wait.
        let patience = |least: Duration| {
            least.max(self.longest * 2).saturating_mul(2_u32.saturating_pow(self.forced))
        };
        system > POLLING * (user + system) && quiet > POLLING_PATIENCE * (self.forced + 1)
            || quiet > patience(SILENT_PATIENCE)
            || now - self.changed > patience(WRITING_PATIENCE)
    }

    /// For a batch that has no job running, whether it has waited long enough for other batches.
    pub fn is_starved(&self, now: Instant) -> bool {
        now - self.changed > SILENT_PATIENCE
    }

    pub fn note_activity(&mut self, now: Instant, done: JobActivity) {
        match done.written {
            0 => self.quietly = self.quietly.plus(done),
            _ => (self.wrote, self.quietly) = (now, JobActivity::default()),
        }
    }

    pub fn note_start(&mut self, now: Instant, forced: bool) {
        (self.changed, self.quietly) = (now, JobActivity::default());
        self.forced += u32::from(forced);
    }

    pub fn note_end(&mut self, now: Instant, wall: Duration) {
        // A job that was kept waiting says nothing of how long work takes.
        if std::mem::take(&mut self.forced) == 0 {
            self.longest = self.longest.max(wall);
        }
        (self.changed, self.quietly) = (now, JobActivity::default());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which extra jobs start in an hour, beside jobs that do this in each second.
    fn forced_starts(each_second: JobActivity, longest: u64) -> Vec<u64> {
        let began = Instant::now();
        let mut pace = Pace::new(2.0, false, began);
        pace.note_end(began, Duration::from_secs(longest));
        let mut starts = Vec::new();
        for second in 1..3600 {
            let now = began + Duration::from_secs(second);
            pace.note_activity(now, each_second);
            if pace.is_stalled(now) {
                pace.note_start(now, true);
                starts.push(second);
            }
        }
        starts
    }

    #[test]
    fn the_more_jobs_look_like_work_the_longer_they_are_left_alone() {
        let doing = |system, written| JobActivity { user: 2.0 - system, system, written };
        assert_eq!(forced_starts(doing(1.0, 0), 0)[..3], [3, 8, 15]);
        assert_eq!(forced_starts(doing(0.0, 0), 0)[..3], [16, 47, 108]);
        assert_eq!(forced_starts(doing(1.0, 80), 0), [601, 1802]);
        assert_eq!(forced_starts(doing(0.0, 0), 1000), [2001]);
    }

    #[test]
    fn a_wide_job_fills_the_machine_unless_it_is_fitted() {
        let fits = |fitted, demands: &[f64]| {
            Pace::new(2.0, fitted, Instant::now()).has_room(demands.iter().copied())
        };
        assert!(fits(false, &[1.0, 0.1, 0.2]) && fits(true, &[2.0]));
        assert!(!fits(false, &[2.0]) && !fits(true, &[2.0, 0.9]));
    }
}
