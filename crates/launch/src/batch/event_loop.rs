//! The loop of `run`: it starts jobs, passes signals on to them, and takes in their ends.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use api::base::signals::{Signals, is_ending, succumb};
use api::base::warn;
use api::client::render;
use api::formats::results::{self, Cut, exit_code};
use api::protocol::{MOST_LISTED, Queue, Queued};
use nix::sys::signal::Signal;
use rustix::process::{WaitOptions, wait};

use super::daemon_client::DaemonClient;
use super::helpers::Helpers;
use super::intake::Intake;
use super::output::Trouble;
use super::progress::Progress;
use super::starter::{Starter, is_shortage};
use super::summary::{BROKEN_PIPE, Stop, Summary};
use super::tally::Tally;
use super::worker::{BRIEF, Worker};
use crate::jobs::args::{Halt, RunArgs};
use crate::jobs::feed::Feed;
use crate::jobs::list::Jobs;
use crate::jobs::{Job, Outcome};
use crate::keeper::wire::{End, News};

/// The daemon is asked for its status this often while someone may be watching or the plan is
/// young, and otherwise seldom. That never takes more than one part in `LOOK_COST` of our time.
const OFTEN: Duration = Duration::from_millis(250);
const SELDOM: Duration = Duration::from_secs(2);
const YOUNG: Duration = Duration::from_secs(5);
const LOOK_COST: u32 = 20;
/// In a batch of no more jobs than this, each has a worker of its own however brief it is.
const SMALL_BATCH: usize = 16;
/// A job that has been told to end is not paused for this long, so that it can save.
const HOLD: Duration = Duration::from_secs(10);
/// How long the last keepers are given to end.
const KEEPER_PATIENCE: Duration = Duration::from_millis(500);

fn wants_terminal(job: &str) -> String {
    format!("{job} has stopped to use the terminal; start it with `consolidator exec`")
}

pub struct Batch<'a> {
    args: &'a RunArgs,
    intake: Intake<'a>,
    jobs: Jobs,
    helpers: Helpers,
    starter: Starter<'a>,
    running: Vec<Worker>,
    /// The keepers that have been dismissed and not yet reaped, with their groups.
    leaving: BTreeMap<i32, Option<String>>,
    daemon: DaemonClient,
    summary: Summary,
    progress: Progress,
    changed_at: Instant,
    poll_at: Instant,
    unhold_at: Option<Instant>,
    has_terminal: bool,
}

impl<'a> Batch<'a> {
    pub fn new(
        intake: Intake<'a>,
        jobs: Jobs,
        starter: Starter<'a>,
        daemon: DaemonClient,
        helpers: Helpers,
    ) -> Self {
        let args = intake.args;
        let (summary, progress, now) = (Summary::new(args), Progress::new(), Instant::now());
        let (running, leaving, unhold_at) = Default::default();
        Self {
            args,
            intake,
            jobs,
            helpers,
            starter,
            running,
            leaving,
            daemon,
            summary,
            progress,
            changed_at: now,
            poll_at: now,
            unhold_at,
            has_terminal: std::fs::File::open("/dev/tty").is_ok(),
        }
    }

    /// Runs the jobs to their end. `signals` are those to relay, with SIGCHLD and SIGWINCH.
    pub fn run(mut self, signals: &Signals) -> anyhow::Result<Summary> {
        loop {
            while let Some(signal) = signals.take() {
                match signal {
                    Signal::SIGCHLD => self.reap(),
                    Signal::SIGWINCH => self.poll_at = Instant::now(),
                    _ => self.relay(signal),
                }
            }
            match self.starter.output.trouble() {
                Some(Trouble::ReaderGone) if self.has_started_all() => {}
                trouble => trouble.into_iter().for_each(|trouble| self.stop(Stop::Output(trouble))),
            }
            let has_more = self.take_in();
            let start_at = self.starter.step(&mut self.jobs, &mut self.running, &mut self.daemon);
            let start_at = if has_more { Some(Instant::now()) } else { start_at };
            self.tell_others();
            if start_at.is_none_or(|at| at > Instant::now()) || self.starter.is_done() {
                std::mem::take(&mut self.starter.spare)
                    .into_iter()
                    .for_each(|worker| self.close(worker, false));
            }
            if self.has_started_all() && self.running.is_empty() {
                return self.finish(signals);
            }
            let due = self.housekeep().min(start_at.unwrap_or(self.poll_at));
            let input =
                self.intake.wants_input(&self.jobs, self.starter.queue.len()).then(Feed::input);
            let keepers: Vec<_> =
                self.running.iter().map(|worker| worker.keeper.as_fd()).chain(input).collect();
            let ready =
                signals.wait(&keepers, Some(due.saturating_duration_since(Instant::now())))?;
            // From the back, since workers are taken out on the way.
            (0..self.running.len()).rev().filter(|at| ready[*at]).for_each(|at| self.listen(at));
        }
    }

    fn has_started_all(&self) -> bool {
        self.starter.is_done() && self.intake.piped.is_none()
    }

    /// Queues the jobs that have come through the pipe. Returns whether it stopped only for want of names.
    fn take_in(&mut self) -> bool {
        if self.intake.piped.is_some() && self.jobs.spare_names.is_empty() {
            let workers = self.running.iter().chain(&self.starter.spare);
            let groups = BTreeSet::from_iter(workers.filter_map(|worker| worker.group.as_deref()));
            let open = self.open_jobs();
            self.jobs.forget(|place, job| open.contains(&place) || groups.contains(job.name()));
        }
        let before = self.jobs.len();
        if let Err(error) = self.intake.read(&mut self.jobs, &mut self.starter.queue) {
            // The jobs before it are still run.
            warn(format!("{error:#}; no more than {} jobs are read", self.jobs.len()));
            (self.intake.piped, self.summary.has_bad_input) = (None, true);
        }
        self.jobs.len() > before && self.jobs.spare_names.is_empty()
    }

    /// Those that run, or are to.
    fn open_jobs(&self) -> BTreeSet<usize> {
        self.running.iter().map(|worker| worker.job).chain(self.starter.waiting()).collect()
    }

    /// Brings the relay, the helpers and the user's other batches up to date.
    fn tell_others(&mut self) {
        let first = self.args.keep_order.then(|| {
            self.running.iter().map(|worker| worker.job).chain(self.starter.first_waiting()).min()
        });
        self.starter.output.advance(|| first.flatten().unwrap_or(self.jobs.len()));
        self.helpers
            .outlast(self.running.iter().filter_map(|worker| Some(worker.keeper.job()?.as_raw())));
        self.starter.tell_peers(&mut self.running, false);
    }

    fn groups(&self) -> Vec<String> {
        self.running.iter().filter_map(|worker| worker.group.clone()).collect()
    }

    /// As a subreaper, or as a container's first process, we are left other children than our own too.
    fn reap(&mut self) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            let pid = pid.as_raw_pid();
            if self.leaving.remove(&pid).is_none() {
                self.running
                    .iter_mut()
                    .for_each(|worker| worker.keeper.note_reaped(pid, status.as_raw()));
            }
        }
    }

    /// A paused job would not act on a signal until its turn, so the daemon lets go of it.
    fn relay(&mut self, signal: Signal) {
        if is_ending(signal) {
            self.running.iter_mut().for_each(|worker| worker.cut(signal, Cut::Signal));
            self.stop(Stop::Signal(signal));
            return self.hold_to_save(self.groups());
        }
        self.daemon.hold(self.groups(), true);
        if signal == Signal::SIGTSTP {
            self.running.iter_mut().for_each(|worker| worker.keeper.set_suspended(true));
            self.progress.hide();
            let since = Instant::now();
            succumb(signal);
            for worker in &mut self.running {
                worker.keeper.set_suspended(false);
                worker.current.suspended += since.elapsed();
            }
            self.starter.pace.note_start(Instant::now(), false);
        } else {
            self.running.iter_mut().for_each(|worker| worker.keeper.signal(signal, None));
        }
        self.daemon.hold(self.groups(), false);
    }

    fn hold_to_save(&mut self, groups: Vec<String>) {
        self.daemon.hold(groups, true);
        self.unhold_at = Some(Instant::now() + HOLD);
    }

    /// Starts no more jobs.
    fn stop(&mut self, why: Stop) {
        if self.summary.stop.is_none() || matches!(why, Stop::Signal(_)) {
            self.summary.stop = Some(why);
        }
        self.summary.has_unread_input |= self.intake.piped.take().is_some();
        self.starter
            .stop()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|worker| self.close(worker, false));
    }

    /// Lets a worker's keeper end, and its group with it. What its job has `left` is let go first.
    fn close(&mut self, worker: Worker, left: bool) {
        let Worker { keeper, mut group, .. } = worker;
        group.take_if(|_| left).into_iter().for_each(|name| self.daemon.unregister(name));
        let pid = keeper.pid();
        keeper.dismiss();
        // The next job may need its name, or its place among the daemon's groups.
        group
            .take_if(|_| !self.has_started_all())
            .into_iter()
            .for_each(|name| self.daemon.unregister(name));
        self.leaving.insert(pid, group);
    }

    /// Takes in the news from the worker at this place.
    fn listen(&mut self, at: usize) {
        while let Some(news) = self.running[at].keeper.news() {
            let name = self.jobs[self.running[at].job].name();
            match news {
                News::Started { .. } => self.running[at].current.started = true,
                News::Stopped(libc::SIGTTIN | libc::SIGTTOU) => {
                    self.daemon.warn_once(wants_terminal(name))
                }
                News::Remark(remark) => self.daemon.warn_once(format!("{name} {remark}")),
                News::Stopped(_) | News::Outlived(_) => {}
                News::Failed(errno) => return self.fail(at, &io::Error::from_raw_os_error(errno)),
                News::Ended(end) => return self.collect(at, end),
            }
        }
    }

    fn fail(&mut self, at: usize, error: &io::Error) {
        let worker = self.running.remove(at);
        let others_hold_room = !self.running.is_empty() || !self.leaving.is_empty();
        let (index, job) = (worker.job, &mut self.jobs[worker.job]);
        if error.raw_os_error() == Some(results::DONE) {
            let wall = job
                .folder
                .as_deref()
                .and_then(|folder| results::success(folder).ok()?)
                .map(|it| it.wall);
            (job.attempts, job.outcome) =
                (0, Some(Outcome { code: 0, wall: wall.unwrap_or_default(), cut: None }));
        } else if error.raw_os_error() == Some(results::IN_HAND) {
            job.attempts -= 1;
            self.starter.elsewhere.extend(self.summary.stop.is_none().then_some(index));
        } else if is_shortage(error) && others_hold_room {
            job.attempts -= 1;
            if self.summary.stop.is_none() {
                self.starter.defer(index, error, &mut self.daemon);
            }
        } else {
            warn(format!("cannot start {}: {error}", job.name()));
            // A keeper that was killed just then may have started it.
            let may_retry = error.raw_os_error() != Some(libc::ECHILD);
            self.judge(index, Outcome { code: 126, wall: Duration::ZERO, cut: None }, may_retry);
        }
        self.close(worker, false);
    }

    fn collect(&mut self, at: usize, end: End) {
        let worker = self.running.remove(at);
        let (wall, cut) = (worker.current.began.elapsed(), end.cut);
        if end.has_lost_reader {
            self.stop(Stop::Output(Trouble::ReaderGone));
        }
        let code = match exit_code(ExitStatus::from_raw(end.status), cut) {
            0 if end.unsaved => 1,
            0 if end.has_lost_reader && self.args.results.is_none() => BROKEN_PIPE,
            code => code,
        };
        self.starter.note_end(wall);
        let retried = self.judge(worker.job, Outcome { code, wall, cut }, !end.is_stray);
        if self.starter.is_done() {
            self.starter.shares.iter_mut().for_each(|shares| shares.let_all_go(&mut self.running));
        }
        let is_plain = |job: &Job| {
            job.registration.weight.is_none() && job.registration.progress_file.is_none()
        };
        let next_is_plain = self
            .starter
            .queue
            .iter()
            .take(self.starter.spare.len() + 1)
            .all(|next| is_plain(&self.jobs[*next]));
        // A job that is tried again takes its name with it, which this worker might go on using.
        if self.jobs.len() > SMALL_BATCH
            && wall < BRIEF
            && !(worker.current.settled || end.left || retried)
            && next_is_plain
            && is_plain(&self.jobs[worker.job])
        {
            return self.starter.spare.push(worker);
        }
        self.changed_at = Instant::now();
        self.close(worker, end.left);
    }

    /// Takes in how an attempt has ended. Returns whether there is to be another.
    fn judge(&mut self, index: usize, outcome: Outcome, may_retry: bool) -> bool {
        let job = &mut self.jobs[index];
        job.outcome = Some(outcome);
        if outcome.code == 0 || self.summary.stop.is_some() {
            return false;
        }
        let (name, code) = (job.name(), outcome.code);
        if may_retry && job.attempts <= u32::from(self.args.retries) {
            warn(format!(
                "{name} failed with {code}; trying again ({} of {})",
                job.attempts, self.args.retries
            ));
            self.starter.queue.push_front(index);
            return true;
        }
        if let Some(when) = self.args.halt {
            warn(format!("{name} failed with {code}, so no more jobs start (--halt)"));
            self.stop(Stop::Failure(index));
            if when == Halt::Now {
                self.running.iter_mut().for_each(|worker| worker.end(Cut::Halt));
                self.hold_to_save(self.groups());
            }
        }
        false
    }

    /// Does what is due, and returns when more will be.
    fn housekeep(&mut self) -> Instant {
        let (now, timeout) = (Instant::now(), self.args.timeout);
        let deadline = move |worker: &Worker| worker.deadline(timeout?);
        let is_late = |worker: &Worker| deadline(worker).is_some_and(|at| at <= now);
        // Only the daemon knows how long a job has been paused.
        if now >= self.poll_at || self.running.iter().any(is_late) {
            self.poll();
        }
        if self.unhold_at.take_if(|at| *at <= now).is_some() {
            self.daemon.hold(self.groups(), false);
        }
        let is_small = self.jobs.len() <= SMALL_BATCH;
        let settle_at = |worker: &Worker| {
            let wait = if is_small { Duration::ZERO } else { BRIEF };
            (worker.current.started && !worker.current.settled && worker.current.cut.is_none())
                .then(|| worker.current.began + wait)
        };
        if let Some(worker) =
            self.running.iter_mut().find(|worker| settle_at(worker).is_some_and(|at| at <= now))
        {
            worker.settle(&self.jobs[worker.job], &mut self.daemon);
        }
        let mut late = Vec::new();
        for worker in &mut self.running {
            if is_late(worker) {
                warn(format!(
                    "{} has reached its --timeout, and is told to end",
                    self.jobs[worker.job].name()
                ));
                worker.end(Cut::Timeout);
                late.extend(worker.group.clone());
            } else if let Some(cut) =
                worker.current.cut.filter(|_| worker.current.kill_at.is_some_and(|at| at <= now))
            {
                worker.cut(Signal::SIGKILL, cut);
                // Something may have been born just then.
                worker.current.kill_at = Some(now + OFTEN);
            }
        }
        if !late.is_empty() {
            self.hold_to_save(late);
        }
        let look_at =
            self.starter.shares.as_mut().and_then(|it| it.watch(&self.jobs, &mut self.running));
        let times = self
            .running
            .iter()
            .flat_map(|worker| [deadline(worker), settle_at(worker), worker.current.kill_at]);
        times.chain([self.unhold_at, look_at]).flatten().fold(self.poll_at, Instant::min)
    }

    fn tally(&self) -> Tally {
        let ages = self.running.iter().map(|worker| worker.current.began.elapsed()).collect();
        let tally = Tally::of(&self.jobs, &self.open_jobs(), ages);
        let typical = tally.typical.filter(|_| self.summary.stop.is_none());
        Tally { typical, is_open: self.intake.piped.is_some(), ..tally }
    }

    fn poll(&mut self) {
        let began = Instant::now();
        let queued = |index: &usize| {
            let job = &self.jobs[*index];
            Queued {
                name: job.name().into(),
                command: job.registration.command.clone().unwrap_or_default(),
            }
        };
        let next = self.starter.queue.iter().take(MOST_LISTED).map(queued).collect();
        let tally = self.tally();
        self.daemon.show_queue(Queue {
            count: self.starter.queue.len(),
            next,
            batches: vec![tally.counts()],
        });
        self.starter.tell_peers(&mut self.running, true);
        self.helpers.check();
        // A keeper hears only of its own child's stops, and a wrapper such as `timeout` does not stop with its child.
        for worker in
            self.running.iter().filter(|worker| self.has_terminal && worker.current.settled)
        {
            if worker.keeper.tree().waits_for_terminal() {
                self.daemon.warn_once(wants_terminal(self.jobs[worker.job].name()));
            }
        }
        let report = self.daemon.poll(&mut self.jobs);
        if self.progress.is_wanted() {
            let parts = [Some(tally.text()), report.as_ref().map(render::headline)];
            self.progress.show(&parts.into_iter().flatten().collect::<Vec<_>>().join("; "));
        }
        if let Some(report) = report {
            let groups: BTreeMap<_, _> =
                report.status.groups.iter().map(|g| (&g.status.name, &g.status)).collect();
            let has_own_group = |worker: &&mut Worker| {
                worker.group.as_deref() == Some(self.jobs[worker.job].name())
            };
            for worker in self.running.iter_mut().filter(has_own_group) {
                let Some(group) = worker.group.as_ref().and_then(|name| groups.get(name)) else {
                    continue;
                };
                let ended = Duration::try_from_secs_f64(group.paused_s).unwrap_or_default();
                worker.current.paused = ended;
                // A pause is counted only once it has ended, and no job times out in one.
                let age = worker.current.began.elapsed().saturating_sub(worker.current.suspended);
                if let Some(limit) = self.args.timeout.filter(|_| group.paused) {
                    worker.current.paused = ended.max((age + BRIEF).saturating_sub(limit));
                }
            }
            self.summary.observe(report, &self.jobs, self.daemon.client.as_mut());
        }
        let youngest = self
            .running
            .iter()
            .map(|worker| worker.current.began)
            .fold(self.changed_at, Instant::max);
        let watched = self.progress.is_wanted() || youngest.elapsed() < YOUNG;
        self.poll_at = Instant::now()
            + (if watched { OFTEN } else { SELDOM }).max(began.elapsed() * LOOK_COST);
    }

    fn finish(mut self, signals: &Signals) -> anyhow::Result<Summary> {
        self.progress.hide();
        self.helpers.end();
        self.intake.results.iter_mut().for_each(|(_, placer)| placer.warn());
        // What the jobs used counts as ours only once we have reaped their keepers, which may be frozen.
        let began = Instant::now();
        self.reap();
        self.daemon.hold(self.leaving.values().flatten().cloned().collect(), true);
        while !self.leaving.is_empty() && began.elapsed() < KEEPER_PATIENCE {
            signals.wait(&[], Some(KEEPER_PATIENCE.saturating_sub(began.elapsed())))?;
            while signals.take().is_some() {}
            self.reap();
        }
        self.summary.conclude(
            self.jobs,
            self.daemon.gains(),
            self.starter.has_held_back,
            self.starter.fits,
        );
        self.daemon.close();
        let trouble = self.starter.output.close(matches!(self.summary.stop, Some(Stop::Signal(_))));
        self.summary.stop = self.summary.stop.or(trouble.map(Stop::Output));
        Ok(self.summary)
    }
}
