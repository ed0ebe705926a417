//! Takes jobs into a batch: gives each its folder of results, and adds those that come through a pipe.

use std::collections::VecDeque;
use std::time::SystemTime;

use api::formats::results::{self, Results};

use super::resume::Placer;
use crate::jobs::args::RunArgs;
use crate::jobs::list::Jobs;
use crate::jobs::{Job, Piped};

/// So many jobs from a pipe wait at a time. The rest stay in the pipe, and hold its writer back.
const READ_AHEAD: usize = 256;

pub struct Intake<'a> {
    pub args: &'a RunArgs,
    pub piped: Option<Piped>,
    pub results: Option<(Results, Placer)>,
    /// As in [`results::Entry::counts_from`].
    pub counts_from: SystemTime,
}

impl Intake<'_> {
    /// Marks those of these jobs that have been done, and waits for any that a killed run has left at work.
    pub fn place<'j>(&mut self, jobs: impl Iterator<Item = &'j mut Job>) -> anyhow::Result<()> {
        let Some((results, placer)) = &mut self.results else { return Ok(()) };
        for job in jobs {
            placer.place(job)?;
            job.folder
                .iter()
                .filter(|_| job.outcome.is_none())
                .for_each(|folder| results.await_stray(folder));
        }
        placer.warn();
        Ok(())
    }

    /// Call once these jobs are sure to be run. It lists them in the directory, and sets their old results aside.
    pub fn enter<'j>(&mut self, jobs: impl Iterator<Item = &'j Job>) -> anyhow::Result<()> {
        let Some((results, _)) = &mut self.results else { return Ok(()) };
        for job in jobs {
            let Some(folder) = &job.folder else { continue };
            if !self.args.resume
                && results::success(folder)?.is_none_or(|it| it.started < self.counts_from)
            {
                results.supersede(folder)?;
            }
            results.list(folder, job.text(), &job.values)?;
        }
        Ok(())
    }

    /// Whether it would take more from the pipe now, with so many jobs waiting.
    pub fn wants_input(&self, jobs: &Jobs, waiting: usize) -> bool {
        self.piped.is_some() && waiting < READ_AHEAD && !jobs.spare_names.is_empty()
    }

    /// Adds the jobs that have come through the pipe, as far as there is room, and queues those that are to run.
    pub fn read(&mut self, jobs: &mut Jobs, queue: &mut VecDeque<usize>) -> anyhow::Result<()> {
        while self.wants_input(jobs, queue.len())
            && let Some(piped) = &mut self.piped
        {
            let Some(mut job) = piped.next(self.args, jobs.len(), false)? else {
                self.piped.take_if(|piped| piped.is_done());
                break;
            };
            job.registration.name = jobs.spare_names.pop_front().unwrap_or(job.registration.name);
            self.results.iter_mut().try_for_each(|(_, placer)| placer.place(&mut job))?;
            self.enter([&job].into_iter())?;
            let is_to_run = job.outcome.is_none();
            queue.extend(Some(jobs.push(job)).filter(|_| is_to_run));
        }
        Ok(())
    }
}
