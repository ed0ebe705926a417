//! How far a batch has come, and how long the rest will take.

use std::collections::BTreeSet;
use std::time::Duration;

use api::client::render;
use api::protocol::BatchCounts;

use crate::jobs::list::{Ends, Jobs};

#[derive(Default)]
pub struct Tally {
    pub all: usize,
    /// Those that have ended, well or not.
    pub done: usize,
    pub failed: usize,
    /// The mean time of the jobs that have succeeded.
    pub typical: Option<Duration>,
    /// How long each running job has run.
    pub ages: Vec<Duration>,
    /// More jobs may come through a pipe.
    pub is_open: bool,
}

impl Tally {
    /// The `open` jobs run, or are to. After a stop, the others that have not started never will, and do not count.
    pub(super) fn of(jobs: &Jobs, open: &BTreeSet<usize>, ages: Vec<Duration>) -> Self {
        let ended = jobs.places().filter(|(place, _)| !open.contains(place)).map(|(_, job)| job);
        let Ends { succeeded, done_before, failed, wall } = ended.fold(jobs.forgotten, Ends::with);
        let (well, done) = (succeeded + done_before, succeeded + done_before + failed);
        let typical = wall.checked_div(well as u32);
        Self { all: done + open.len(), done, failed, typical, ages, is_open: false }
    }

    /// Supposes that the rest are typical, and run as many at a time as now.
    fn time_left(&self) -> Option<Duration> {
        let (typical, workers) = (self.typical.filter(|_| !self.is_open)?, self.ages.len() as u32);
        let waiting = (self.all - self.done) as u32 - workers;
        let rests = self.ages.iter().map(|age| typical.saturating_sub(*age));
        let shared = (typical * waiting + rests.clone().sum::<Duration>()).checked_div(workers)?;
        Some(shared.max(rests.max()?)).filter(|left| !left.is_zero())
    }

    pub fn counts(&self) -> BatchCounts {
        BatchCounts {
            done: self.done - self.failed,
            failed: self.failed,
            running: self.ages.len(),
            waiting: self.all - self.done - self.ages.len(),
            left_s: self.time_left().map(|left| left.as_secs() + 1),
        }
    }

    pub fn text(&self) -> String {
        let mut parts = vec![format!(
            "{} of {}{} done",
            self.done,
            self.all,
            if self.is_open { "+" } else { "" }
        )];
        parts.extend((self.failed > 0).then(|| format!("{} failed", self.failed)));
        parts.extend(self.counts().left_s.map(render::time_left));
        parts.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_is_given_only_once_a_job_has_shown_it() {
        let ages = [10, 30].map(Duration::from_secs).into();
        let mut tally = Tally { all: 12, done: 4, failed: 1, typical: None, ages, is_open: false };
        assert_eq!(tally.text(), "4 of 12 done, 1 failed");
        tally.typical = Some(Duration::from_secs(40));
        assert_eq!(tally.text(), "4 of 12 done, 1 failed, about 2m 21s left");
    }
}
