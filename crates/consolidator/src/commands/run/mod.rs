//! `run`: starts shell commands as groups when there is room, passes the terminal's signals on to
//! them, and waits for them.

mod advice;
mod jobs;
mod room;
pub mod summary;

use std::collections::BTreeSet;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use engine::SearchMode;
use indicatif::ProgressBar;
use nix::sys::signal::Signal;
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};

use super::args::{MOST_AT_ONCE, RunArgs};
use crate::base::input::{BadInput, bad};
use crate::base::output::{say, warn};
use crate::base::signals::{RELAYED, Signals, shell_code, succumb};
use crate::client::connection::Client;
use crate::client::render;
use crate::client::watcher::Watcher;
use crate::experiment::report;
use crate::fitting::environment::Variables;
use crate::formats::config::Config;
use crate::formats::flags::DaemonOptions;
use crate::helpers::keeper::Keeper;
use crate::protocol::messages::{Registration, Report, Request};
use jobs::{Job, State};
use room::Room;
use summary::Summary;

/// The daemon is asked for its status this often while someone may be watching or the plan is
/// young, and otherwise seldom.
const OFTEN: Duration = Duration::from_millis(250);
const SELDOM: Duration = Duration::from_secs(2);
const YOUNG: Duration = Duration::from_secs(5);

struct Run {
    jobs: Vec<Job>,
    /// Added to each job's environment.
    variables: Variables,
    /// `None` if there is no daemon, or it has gone. The jobs run all the same.
    client: Option<Client>,
    /// Where the daemon was, if it has gone. A restarted one takes the groups up again.
    lost: Option<PathBuf>,
    summary: Summary,
    bar: ProgressBar,
    warned: Vec<String>,
    /// Keepers whose jobs have ended, until they can be reaped.
    lingering: Vec<Keeper>,
    changed_at: Instant,
    interrupted: Option<Signal>,
}

pub fn main(args: &RunArgs) -> anyhow::Result<u8> {
    let file = args.summary.as_deref().map(|path| summary::open(path, "summary")).transpose()?;
    let page = args.report.as_deref().map(|path| summary::open(path, "report")).transpose()?;
    let (summary, interrupted) = execute(args)?;
    say(summary.text());
    if let Some(file) = file {
        summary.write(file)?;
    }
    if let Some(file) = page {
        let seen = summary.watcher.as_ref().and_then(|watcher| watcher.seen.as_ref());
        summary::replace(file, &report::page_of_run(&summary.outcomes, summary.wall, seen)?)
            .context("cannot write the report")?;
    }
    if interrupted == Some(Signal::SIGINT) && summary.exit_code() != 0 {
        // A shell abandons its script only if the command died of the interrupt.
        succumb(Signal::SIGINT);
    }
    Ok(summary.exit_code())
}

/// Runs the jobs to their end. Also returns the signal that cut the batch short, if one did.
pub fn execute(args: &RunArgs) -> anyhow::Result<(Summary, Option<Signal>)> {
    let mut jobs = jobs::list(args)?;
    let variables = args.fitting.variables()?;
    let at_once = usize::from(args.jobs.unwrap_or(MOST_AT_ONCE)).min(jobs.len());
    let mut room = Room::new(at_once, args.min_free, args.file.is_some());
    let private = args.daemon != DaemonOptions::default();
    let mut client = match private {
        true => Some(Client::private(&private_config(args, &jobs, at_once)?)?),
        false => Client::shared()
            .inspect_err(|error| warn(format!("{error:#}; the jobs will run under plain Linux")))
            .ok(),
    };
    if let Some(client) = &mut client {
        name_waiting_jobs(client, &mut jobs)?;
    }
    let signals = Signals::catch(&RELAYED)?;
    let mut run = Run {
        jobs,
        variables,
        client,
        lost: None,
        summary: Summary::new(args.report.as_ref().map(|_| Watcher::default())),
        bar: ProgressBar::new_spinner(),
        warned: Vec::new(),
        lingering: Vec::new(),
        changed_at: Instant::now(),
        interrupted: None,
    };
    run.bar.set_style(indicatif::ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}")?);
    run.attend(&signals, &mut room)?;
    Ok(run.finish(private))
}

/// Gives the waiting jobs free names, and none that an earlier job of this run had.
fn name_waiting_jobs(client: &mut Client, jobs: &mut [Job]) -> anyhow::Result<()> {
    let mut names: Vec<String> = client.ask(Request::Reserve { count: jobs.len() })?;
    let (waiting, started): (Vec<_>, Vec<_>) =
        jobs.iter_mut().partition(|job| matches!(job.state, State::Waiting));
    let used: BTreeSet<&String> = started.iter().map(|job| &job.registration.name).collect();
    names.retain(|name| !used.contains(name));
    waiting.into_iter().zip(names).for_each(|(job, name)| job.registration.name = name);
    Ok(())
}

fn private_config(args: &RunArgs, jobs: &[Job], at_once: usize) -> anyhow::Result<Config> {
    let mut config = Config::from_options(&args.daemon)?;
    // It serves this run's jobs alone, and must end with them.
    config.rules.clear();
    if config.scheduler.search == SearchMode::Exhaustive && at_once > EXHAUSTIVE_LIMIT {
        return Err(bad(EnumerateError::Size(at_once)));
    }
    let is_job = |name: &&String| jobs.iter().any(|job| job.registration.name == **name);
    match config.scheduler.schedule.iter().flatten().find(|name| !is_job(name)) {
        Some(name) => Err(bad(format!(
            "the schedule names {name:?}, but the jobs are job1 to job{}",
            jobs.len()
        ))),
        None => Ok(config),
    }
}

impl Run {
    fn keepers(&mut self) -> impl Iterator<Item = &mut Keeper> {
        self.jobs.iter_mut().filter_map(|job| match &mut job.state {
            State::Running(keeper, _) => Some(keeper),
            _ => None,
        })
    }

    fn attend(&mut self, signals: &Signals, room: &mut Room) -> anyhow::Result<()> {
        let mut poll_at = Instant::now();
        loop {
            while let Some(signal) = signals.take() {
                self.relay(signal);
            }
            let waiting = self.start_what_fits(room);
            if !waiting && self.keepers().count() == 0 {
                return Ok(());
            }
            if Instant::now() >= poll_at {
                self.poll();
                let watched = !self.bar.is_hidden() || self.changed_at.elapsed() < YOUNG;
                poll_at = Instant::now() + if watched { OFTEN } else { SELDOM };
            }
            let channels =
                self.jobs.iter().enumerate().filter_map(|(index, job)| match &job.state {
                    State::Running(keeper, _) => Some((index, keeper.as_fd())),
                    _ => None,
                });
            let (indices, channels): (Vec<usize>, Vec<_>) = channels.unzip();
            let timeout = poll_at.saturating_duration_since(Instant::now());
            let timeout = if waiting { timeout.min(room::LOOK_EVERY) } else { timeout };
            let ready = signals.wait(&channels, Some(timeout))?;
            for (index, _) in indices.into_iter().zip(ready).filter(|(_, ready)| *ready) {
                self.collect(index);
            }
        }
    }

    fn warn_once(&mut self, message: String) {
        if !self.warned.contains(&message) {
            self.bar.suspend(|| warn(&message));
            self.warned.push(message);
        }
    }

    /// Registers all the jobs that there is room for, and only then starts them: once they run,
    /// we compete with them for the CPUs. Returns whether any are left waiting.
    fn start_what_fits(&mut self, room: &mut Room) -> bool {
        let is_next = |&index: &usize| {
            matches!(self.jobs[index].state, State::Waiting) && self.interrupted.is_none()
        };
        let queue: Vec<usize> = (0..self.jobs.len()).filter(is_next).collect();
        let (running, mut ready, mut waiting) = (self.keepers().count(), Vec::new(), false);
        for index in queue {
            if let Err(reason) = room.admits(running + ready.len()) {
                reason.into_iter().for_each(|reason| self.warn_once(reason));
                waiting = true;
                break;
            }
            match self.prepare(index) {
                Ok(keeper) => ready.push((index, keeper)),
                Err(error) => self.fail(index, &error),
            }
        }
        if ready.is_empty() {
            return waiting;
        }
        // Lifting a hold begins the grace period anew.
        let names =
            ready.iter().map(|(index, _)| self.jobs[*index].registration.name.clone()).collect();
        self.tell(Request::Hold { names, held: false });
        self.changed_at = Instant::now();
        ready.iter_mut().for_each(|(_, keeper)| keeper.go());
        for (index, mut keeper) in ready {
            match keeper.started() {
                Ok(()) => self.jobs[index].state = State::Running(keeper, self.changed_at),
                Err(error) => self.fail(index, &error.into()),
            }
        }
        waiting
    }

    fn prepare(&mut self, index: usize) -> anyhow::Result<Keeper> {
        let job = &self.jobs[index];
        let keeper = Keeper::spawn(&["/bin/sh", "-c", "--", &job.command], &self.variables, false)?
            .in_scope();
        let request = Request::Register(Registration {
            pids: vec![keeper.pid()],
            ..job.registration.clone()
        });
        match self.client.as_mut().map(|client| client.ask::<Vec<String>>(request)) {
            Some(Ok(warnings)) => warnings.into_iter().for_each(|text| self.warn_once(text)),
            Some(Err(error)) => {
                self.warn_once(format!("{} runs unscheduled: {error:#}", job.registration.name))
            }
            None => {}
        }
        Ok(keeper)
    }

    fn fail(&mut self, index: usize, error: &anyhow::Error) {
        self.warn_once(format!("cannot start {}: {error:#}", self.jobs[index].registration.name));
        self.jobs[index].state = State::Ended(126, Duration::ZERO);
    }

    fn collect(&mut self, index: usize) {
        let State::Running(mut keeper, began) =
            std::mem::replace(&mut self.jobs[index].state, State::Waiting)
        else {
            return;
        };
        let name = self.jobs[index].registration.name.clone();
        let code = match keeper.status() {
            Ok(status) if status.stopped_signal().is_some() => {
                if status.stopped_signal() != Some(libc::SIGTSTP) {
                    self.warn_once(format!(
                        "{name} has stopped to use the terminal; start it with `consolidator exec`"
                    ));
                }
                self.jobs[index].state = State::Running(keeper, began);
                return;
            }
            Ok(status) => shell_code(status),
            Err(error) => {
                self.warn_once(format!("{name}: {error}"));
                1
            }
        };
        self.jobs[index].state = State::Ended(code, began.elapsed());
        self.changed_at = Instant::now();
        // What the job left in the background is let go. Usually the group has gone already.
        self.tell(Request::Unregister { name });
        self.lingering.push(keeper);
        self.lingering.retain_mut(|keeper| !keeper.is_gone());
    }

    /// A request that may fail without harm. A dead daemon is noticed by the next poll.
    fn tell(&mut self, request: Request) {
        if let Some(client) = &mut self.client {
            let _ = client.ask::<()>(request);
        }
    }

    fn poll(&mut self) {
        if let Some(mut client) = self.lost.as_ref().and_then(|dir| Client::connect(dir).ok())
            && name_waiting_jobs(&mut client, &mut self.jobs).is_ok()
        {
            (self.client, self.lost) = (Some(client), None);
        }
        let ended = self.jobs.iter().filter(|job| matches!(job.state, State::Ended(..))).count();
        let mut line = format!("{ended} of {} done", self.jobs.len());
        match self.client.as_mut().map(|client| client.ask::<Report>(Request::Status)) {
            Some(Ok(report)) => {
                line = format!("{line}; {}", render::headline(&report));
                if let Some((watcher, client)) =
                    self.summary.watcher.as_mut().zip(self.client.as_mut())
                {
                    let is_ours =
                        |name: &str| self.jobs.iter().any(|j| j.registration.name == name);
                    watcher.observe(client, &report, is_ours);
                }
                self.summary.observe(report, &self.jobs);
            }
            // It is there, but has had too many requests from this user.
            Some(Err(error)) if error.is::<BadInput>() => {}
            Some(Err(error)) => {
                self.warn_once(format!(
                    "{error:#}; the jobs go on under plain Linux until it is back"
                ));
                self.lost = self.client.as_ref().map(|client| client.dir.clone());
                self.client.take().into_iter().for_each(Client::clear_up);
            }
            None => {}
        }
        self.bar.set_message(line);
        self.bar.tick();
    }

    /// A paused job would not act on a signal until its turn, so the daemon lets go first.
    fn relay(&mut self, signal: Signal) {
        let running = self.jobs.iter().filter(|job| matches!(job.state, State::Running(..)));
        let names: Vec<String> = running.map(|job| job.registration.name.clone()).collect();
        self.tell(Request::Hold { names: names.clone(), held: true });
        let suspending = signal == Signal::SIGTSTP;
        for keeper in self.keepers() {
            keeper.set_suspended(suspending);
            keeper.signal(signal);
        }
        if suspending {
            self.bar.suspend(|| succumb(signal));
            for keeper in self.keepers() {
                keeper.signal(Signal::SIGCONT);
                keeper.set_suspended(false);
            }
        } else if ![Signal::SIGUSR1, Signal::SIGUSR2].contains(&signal) {
            self.interrupted = Some(signal);
            // As a shell does, so that a job which the user has stopped can still end.
            self.keepers().for_each(|keeper| keeper.signal(Signal::SIGCONT));
        }
        self.tell(Request::Hold { names, held: false });
    }

    fn finish(mut self, private: bool) -> (Summary, Option<Signal>) {
        self.bar.finish_and_clear();
        self.summary.conclude(&self.jobs, self.interrupted);
        // Once we hang up, a private daemon completes its trace and clears its directory away.
        let daemon = self.client.take().and_then(|client| client.daemon).filter(|_| private);
        if let Some(daemon) = daemon.and_then(|child| host::Process::open(child.id() as i32).ok()) {
            daemon.ends_within(SELDOM);
        }
        (self.summary, self.interrupted)
    }
}
