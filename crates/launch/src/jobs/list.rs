//! A batch's jobs, by their places in its list.
//!
//! Jobs that come through a pipe have no limit. So once there have been many, each new one takes the name of one
//! that has ended, of which only a count is kept.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use api::client::render::LISTED;

use super::job::Job;

/// How many jobs from a pipe are known at a time.
pub const WINDOW: usize = 1000;

/// Counts of jobs that have ended.
#[derive(Clone, Copy, Default)]
pub struct Ends {
    pub succeeded: usize,
    /// Those that an earlier run, or another one, has done.
    pub done_before: usize,
    pub failed: usize,
    /// The sum of the times of the first two kinds.
    pub wall: Duration,
}

impl Ends {
    pub fn with(mut self, job: &Job) -> Self {
        match job.outcome {
            Some(end) if end.has_failed() => self.failed += 1,
            Some(end) if end.code == 0 && end.cut.is_none() => {
                *if job.attempts == 0 { &mut self.done_before } else { &mut self.succeeded } += 1;
                self.wall += end.wall;
            }
            _ => {}
        }
        self
    }
}

#[derive(Default)]
pub struct Jobs {
    known: BTreeMap<usize, Job>,
    /// How many there have been.
    count: usize,
    /// For the jobs that may yet come.
    pub spare_names: VecDeque<String>,
    pub forgotten: Ends,
}

impl Jobs {
    /// Returns its place.
    pub fn push(&mut self, job: Job) -> usize {
        self.known.insert(self.count, job);
        self.count += 1;
        self.count - 1
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Those that have not been forgotten, in order.
    pub fn iter(&self) -> impl Iterator<Item = &Job> + Clone {
        self.known.values()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Job> {
        self.known.values_mut()
    }

    pub fn places(&self) -> impl Iterator<Item = (usize, &Job)> {
        self.known.iter().map(|(place, job)| (*place, job))
    }

    /// Forgets the jobs that have ended and are not `in_use`, but for the first failures, and frees their names.
    pub fn forget(&mut self, in_use: impl Fn(usize, &Job) -> bool) {
        let mut failures = 0;
        self.known.retain(|place, job| {
            failures += usize::from(job.has_failed());
            let stays = job.outcome.is_none()
                || job.has_failed() && failures <= LISTED
                || in_use(*place, job);
            if !stays {
                self.forgotten = self.forgotten.with(job);
                self.spare_names.push_back(job.name().into());
            }
            stays
        });
    }
}

impl Index<usize> for Jobs {
    type Output = Job;

    fn index(&self, place: usize) -> &Job {
        &self.known[&place]
    }
}

impl IndexMut<usize> for Jobs {
    #[allow(clippy::expect_used, reason = "as with a slice, a wrong place is a bug")]
    fn index_mut(&mut self, place: usize) -> &mut Job {
        self.known.get_mut(&place).expect("no job that is in use is forgotten")
    }
}
