//! Starts jobs, in the listed order, as there is room for them.

use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use api::base::proc_root;
use api::formats::results::Entry;

use super::daemon_client::DaemonClient;
use super::demand::JobActivity;
use super::memory::{Guard, LOOK_EVERY};
use super::output::Output;
use super::pace::{Pace, next_look};
use super::shares::{JobShares, wants_no_share};
use super::worker::{CurrentJob, Worker};
use crate::fitting::budget::Variables;
use crate::jobs::args::{LINGER, MOST_AT_ONCE, RunArgs};
use crate::jobs::shell::Shell;
use crate::jobs::{Job, Outcome};
use crate::keeper::handle::Keeper;
use crate::keeper::wire::{Batch, Place, Task};

/// Jobs that start together are all registered first, since once they run we compete with them for the
/// CPUs. If that takes longer than this, as many as there are CPUs go ahead.
const REGISTER_TOGETHER: Duration = Duration::from_millis(250);
/// After the machine has refused a process or a descriptor, we try again this much later.
const RETRY_AFTER: Duration = Duration::from_millis(250);
/// A keeper, a shell, and a program or two.
const PROCESSES_A_JOB: usize = 4;

pub struct Starter<'a> {
    args: &'a RunArgs,
    shell: Shell,
    /// Added to each job's environment.
    variables: Variables,
    pub output: Output,
    /// Where the jobs run.
    directory: Option<PathBuf>,
    /// The jobs that wait.
    pub queue: VecDeque<usize>,
    /// Workers whose jobs are registered and not yet started, and since when.
    ready: VecDeque<Worker>,
    registering_since: Instant,
    /// Workers that have no job. They are closed unless one is started in them at once.
    pub spare: Vec<Worker>,
    cpus: usize,
    /// The most jobs that a limit on processes seems to allow at once.
    most: usize,
    pub pace: Pace,
    /// Some job has had to wait for room.
    pub has_held_back: bool,
    pub fits: bool,
    memory: Option<Guard>,
    /// Only fitted jobs have them.
    pub shares: Option<JobShares>,
    look_at: Instant,
    retry_at: Instant,
}

/// Whether the machine is short of something that a job's end would give back.
pub fn is_shortage(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::EAGAIN | libc::ENOMEM))
}

impl<'a> Starter<'a> {
    pub fn new(
        args: &'a RunArgs,
        shell: Shell,
        variables: Variables,
        fits: bool,
        output: Output,
        jobs: &[Job],
    ) -> Self {
        let (capacity, now) =
            (host::cpus(proc_root()).map_or(1.0, |(_, cpus)| cpus.0), Instant::now());
        let guarded = args.min_free.is_some() || jobs.iter().any(|job| job.paced);
        let fits = fits && !variables.is_empty();
        let at_once = usize::from(args.jobs.unwrap_or(MOST_AT_ONCE)).min(jobs.len());
        Self {
            args,
            shell,
            fits,
            pace: Pace::new(capacity, fits, now),
            shares: fits.then(|| JobShares::new(at_once)).flatten(),
            variables,
            output,
            directory: std::env::current_dir().ok(),
            has_held_back: false,
            queue: (0..jobs.len()).filter(|index| jobs[*index].outcome.is_none()).collect(),
            ready: VecDeque::new(),
            registering_since: now,
            spare: Vec::new(),
            cpus: capacity.ceil() as usize,
            most: usize::MAX,
            memory: guarded.then(|| Guard::new(args.min_free)).flatten(),
            look_at: now,
            retry_at: now,
        }
    }

    pub fn is_done(&self) -> bool {
        self.queue.is_empty() && self.ready.is_empty()
    }

    /// Starts no more. Returns the workers that will now have no job.
    pub fn stop(&mut self) -> impl Iterator<Item = Worker> {
        self.queue.clear();
        self.ready.drain(..).chain(self.spare.drain(..))
    }

    /// Puts back a job that the machine had no room for.
    pub fn defer(&mut self, index: usize, error: &io::Error, daemon: &mut DaemonClient) {
        daemon.warn_once(format!(
            "jobs are waiting for others to end, at a limit of the system's: {error}"
        ));
        self.put_back(index);
        self.retry_at = Instant::now() + RETRY_AFTER;
    }

    fn put_back(&mut self, index: usize) {
        self.queue.insert(self.queue.partition_point(|other| *other < index), index);
    }

    /// Keepers alone have reached a limit on processes, and their jobs will need some too.
    fn scale_back(&mut self, running: usize) {
        self.most = ((running + self.ready.len()) / PROCESSES_A_JOB).max(running).max(1);
        let kept = (self.most - running).min(self.ready.len());
        for worker in self.ready.split_off(kept) {
            self.put_back(worker.job);
            self.spare.push(worker);
        }
    }

    pub fn note_end(&mut self, wall: Duration) {
        self.retry_at = Instant::now();
        self.pace.note_end(self.retry_at, wall);
        self.shares.iter_mut().for_each(|shares| shares.note_end(wall));
    }

    fn measure(&mut self, running: &mut [Worker]) {
        let began = Instant::now();
        if began < self.look_at {
            return;
        }
        let old_enough = running.iter_mut().filter(|worker| {
            worker.current.started && began - worker.current.began >= LOOK_EVERY / 2
        });
        let each = old_enough.map(|worker| {
            worker.current.demand.look(&worker.keeper.tree(), worker.freezer.as_deref())
        });
        self.pace.note_activity(began, each.fold(JobActivity::default(), JobActivity::plus));
        let youngest =
            running.iter().map(|worker| began - worker.current.began).min().unwrap_or_default();
        self.look_at = next_look(began, youngest);
    }

    /// Whether this job may start now. If not, an error may say when to ask again.
    fn admit(
        &mut self,
        job: &Job,
        running: &mut [Worker],
        daemon: &mut DaemonClient,
    ) -> Result<(), Option<Instant>> {
        let (count, now) = (running.len() + self.ready.len(), Instant::now());
        if count >= usize::from(self.args.jobs.unwrap_or(MOST_AT_ONCE)) {
            return Err(None);
        }
        if count >= self.most {
            if !self.pace.is_stalled(now) {
                return Err(Some(now + RETRY_AFTER));
            }
            self.most = count + 1;
        }
        if count > 0 && now < self.retry_at {
            return Err(Some(self.retry_at));
        }
        let mut forced = false;
        if job.paced && count > 0 {
            self.measure(running);
            let demands =
                running.iter().chain(&self.ready).map(|worker| worker.current.demand.cpus);
            forced = !self.pace.has_room(demands);
            if forced && !self.pace.is_stalled(Instant::now()) {
                return Err(Some(self.look_at));
            }
        }
        if let Some(Err(reason)) =
            self.memory.as_mut().map(|guard| guard.admits(count, !self.spare.is_empty()))
        {
            if let Some(reason) = reason {
                daemon.warn_once(reason);
                self.shares.iter_mut().for_each(|shares| shares.room_for = Some(count));
            }
            return Err(Some(now + LOOK_EVERY));
        }
        self.pace.note_start(Instant::now(), forced);
        self.look_at = self.look_at.min(now + LOOK_EVERY);
        Ok(())
    }

    fn go(&mut self, mut worker: Worker, jobs: &mut [Job], running: &mut Vec<Worker>) {
        let job = &mut jobs[worker.job];
        let others = running.iter().map(|worker| &worker.current);
        let others =
            Vec::from_iter(others.filter_map(|it| Some((it.share.as_ref()?, it.demand.cpus))));
        let left = 1 + self.ready.len() + self.queue.len();
        let share = self
            .shares
            .as_ref()
            .filter(|_| !wants_no_share(&job.text()))
            .map(|shares| shares.give(&job.text(), &others, left));
        let settings = self.shares.as_ref().zip(share.as_ref());
        let (cpus, variables) =
            settings.map(|(all, one)| all.settings(one, others.is_empty())).unwrap_or_default();
        self.shares.iter_mut().for_each(JobShares::note_start);
        job.attempts += 1;
        let entry = |dir| Entry {
            dir,
            name: job.name().into(),
            command: job.text(),
            directory: self.directory.clone(),
            attempt: job.attempts,
        };
        let batch = Batch {
            linger: self.args.linger.unwrap_or(LINGER),
            routes: self
                .output
                .routes(self.args.tag.then(|| job.label.as_deref().unwrap_or(job.name()))),
            entry: job.folder.clone().map(entry),
            cpus,
            variables: variables.into_iter().map(|(name, value)| (name.into(), value)).collect(),
        };
        worker.keeper.start(Task {
            command: self.shell.command(&job.command),
            place: Place::Batch(batch.into()),
        });
        worker.current = CurrentJob { share, ..CurrentJob::default() };
        running.push(worker);
    }

    fn prepare(
        &mut self,
        index: usize,
        jobs: &mut [Job],
        running: &mut Vec<Worker>,
        daemon: &mut DaemonClient,
    ) {
        if let Some(worker) = self.spare.pop() {
            return self.go(Worker { job: index, ..worker }, jobs, running);
        }
        let is_alone = running.is_empty() && self.ready.is_empty();
        match Keeper::spawn(&self.variables, self.output.relay().cloned(), false, is_alone) {
            Ok(keeper) => {
                if self.ready.is_empty() {
                    self.registering_since = Instant::now();
                }
                self.ready.push_back(Worker::open(keeper.in_scope(), index, &jobs[index], daemon));
            }
            Err(error) if is_shortage(&error) && !is_alone => {
                self.defer(index, &error, daemon);
                if error.kind() == io::ErrorKind::WouldBlock {
                    self.scale_back(running.len());
                }
            }
            Err(error) => {
                daemon.warn_once(format!("cannot start {}: {error}", jobs[index].name()));
                jobs[index].attempts += 1;
                jobs[index].outcome = Some(Outcome { code: 126, wall: Duration::ZERO, cut: None });
            }
        }
    }

    /// Takes one step, so that a signal never waits for many. Returns when to call it again, unless that
    /// is only once a job has ended.
    pub fn step(
        &mut self,
        jobs: &mut [Job],
        running: &mut Vec<Worker>,
        daemon: &mut DaemonClient,
    ) -> Option<Instant> {
        let next = self.queue.front().copied().ok_or(None);
        let admitted =
            next.and_then(|index| self.admit(&jobs[index], running, daemon).map(|()| index));
        self.has_held_back |= next.is_ok() && admitted.is_err();
        if let Ok(index) = admitted {
            self.queue.pop_front();
            self.prepare(index, jobs, running, daemon);
            if self.retry_at > Instant::now() && !self.spare.is_empty() {
                return Some(self.retry_at);
            }
        }
        let more_come =
            admitted.is_ok() && self.queue.front().is_some_and(|next| !jobs[*next].paced);
        let count = match more_come {
            true if self.registering_since.elapsed() < REGISTER_TOGETHER => 0,
            true => self.cpus.saturating_sub(running.len()).min(self.ready.len()),
            false => self.ready.len(),
        };
        let wave = self.ready.iter().take(count).filter_map(|worker| worker.group.clone());
        daemon.hold(wave.collect(), false);
        for _ in 0..count {
            let Some(worker) = self.ready.pop_front() else { break };
            self.go(worker, jobs, running);
        }
        admitted.map_or_else(|again| again, |_| Some(Instant::now()))
    }
}
