//! The launcher's end of a keeper.
//!
//! A launcher is a subreaper too. If a keeper is killed, its job becomes the launcher's child, and so
//! keeps its place in the session and its exit status.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use api::base::{ourselves, proc_root, warn};
use api::formats::results::Cut;
use host::Process;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, getpgid, getpgrp};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Resource, WaitOptions, getpid, getrlimit, set_child_subreaper, waitpid};

use super::anchor;
use super::attempt::Attempt;
use super::wire::{End, News, Order, Place, Task, Wire};
use crate::inherited;
use crate::relay::handle::Relay;
use crate::relay::wire::Faults;
use crate::tree::Tree;

/// A launcher keeps this many descriptors free, for all else that it does.
const SPARE_DESCRIPTORS: u64 = 16;
/// What stands for a status that was lost with a keeper: an exit with 1.
const LOST: i32 = 1 << 8;

/// Says why a program could not be started, and returns the status that a shell would.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> u8 {
    warn(format!("cannot run {}: {error}", program.display()));
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}

enum Link {
    Keeper(Wire),
    /// The keeper has been killed, and this is the job's first process.
    Adopted(Process),
}

pub struct Keeper {
    pid: i32,
    link: Link,
    /// The job's first process, from its start until its end has been reported.
    job: Option<Pid>,
    /// That process's wait status, if it has ended and the job has not.
    status: Option<i32>,
    /// Why the job was first told to end.
    cut: Option<Cut>,
    lifeline: i32,
    /// The process groups that have an anchor.
    anchored: Vec<Pid>,
    /// What it takes to write a batch's result, should the keeper be killed.
    relay: Option<Arc<Relay>>,
    attempt: Option<Box<Attempt>>,
    untold: VecDeque<News>,
}

impl Keeper {
    /// Starts a keeper, whose jobs get these `variables` too. One `in_foreground` shares our standard
    /// input, and any other has none. Unless it is `needed`, it leaves us some descriptors to spare.
    pub fn spawn(
        variables: &BTreeMap<&str, OsString>,
        relay: Option<Arc<Relay>>,
        in_foreground: bool,
        needed: bool,
    ) -> io::Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        let (channel, theirs) = UnixStream::pair()?;
        // Descriptors are handed out lowest first, so its number says how many are in use.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if !needed && theirs.as_raw_fd() as u64 + SPARE_DESCRIPTORS >= limit {
            return Err(Errno::MFILE.into());
        }
        let their_relay = relay.as_ref().map(|relay| relay.0.try_clone()).transpose()?;
        let mut command = ourselves("keeper");
        for passed in [theirs.as_fd()].into_iter().chain(their_relay.as_ref().map(AsFd::as_fd)) {
            fcntl_setfd(passed, FdFlags::empty())?;
            command.arg(passed.as_raw_fd().to_string());
        }
        command.envs(variables);
        match in_foreground {
            true => inherited::pass_on(&mut command),
            false => _ = command.stdin(Stdio::null()),
        }
        // Joining an orphaned group from outside would make it a controlled one: Ctrl-Z would stop
        // it with no shell to resume it, and the job's exit could get its other members hung up.
        let stays = in_foreground && host::is_orphaned(proc_root());
        let pid =
            command.process_group(if stays { getpgrp().as_raw() } else { 0 }).spawn()?.id() as i32;
        // No anchor may join it either.
        let anchored = Vec::from_iter(stays.then(getpgrp));
        let link = Link::Keeper(Wire::new(channel));
        let (job, status, cut, attempt, untold) = Default::default();
        Ok(Self { pid, link, job, status, cut, lifeline: 0, anchored, relay, attempt, untold })
    }

    /// For a command that has our terminal.
    pub fn for_foreground(variables: &BTreeMap<&str, OsString>) -> anyhow::Result<Self> {
        Self::spawn(variables, None, true, true)
            .map_err(|error| anyhow::anyhow!("cannot start a process for the job: {error}"))
    }

    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// The job's first process, until that ends.
    pub fn job(&self) -> Option<Pid> {
        self.job.filter(|_| self.status.is_none())
    }

    /// Gives it a systemd scope of its own, where there is systemd.
    pub fn in_scope(self) -> Self {
        // Without a scope the job is paused by signals. A manager that fails is not asked again.
        static SCOPES: AtomicBool = AtomicBool::new(true);
        if SCOPES.load(Relaxed) {
            SCOPES.store(host::enter_scope(proc_root(), self.pid()).is_ok(), Relaxed);
        }
        self
    }

    fn order(&mut self, order: &Order) {
        if let Link::Keeper(wire) = &mut self.link {
            wire.send(order);
        }
    }

    /// The news says how that went.
    pub fn start(&mut self, task: Task) {
        if let Place::Batch(batch) = &task.place {
            self.attempt = Some(Attempt::begin(batch.entry.clone()).into());
        }
        self.order(&Order::Start(task.into()));
    }

    /// Starts a command in our process group. If that fails, says why and returns a shell's status.
    pub fn launch(&mut self, command: &[OsString]) -> Option<u8> {
        self.start(Task { command: command.into(), place: Place::Foreground(getpgrp().as_raw()) });
        // Anything that follows the first message is left for `news` to give.
        loop {
            match self.news() {
                Some(News::Failed(errno)) => {
                    return Some(cannot_run(&command[0], &io::Error::from_raw_os_error(errno)));
                }
                Some(_) => return None,
                None => _ = poll(&mut [PollFd::new(self, PollFlags::IN)], None),
            }
        }
    }

    /// The next thing that has happened to the job. Call it until it gives nothing, before waiting for
    /// this keeper to be readable.
    pub fn news(&mut self) -> Option<News> {
        let news = match &mut self.link {
            _ if !self.untold.is_empty() => self.untold.pop_front()?,
            Link::Keeper(wire) => wire.receive().unwrap_or_else(|_| Some(self.adopt()))?,
            Link::Adopted(job) if job.ends_within(Duration::ZERO) => {
                self.job?;
                let reaped =
                    waitpid(rustix::process::Pid::from_raw(job.pid()), WaitOptions::empty());
                let status =
                    self.status.or(reaped.ok().flatten().map(|(_, status)| status.as_raw()));
                self.lost_end(status)
            }
            Link::Adopted(_) => return None,
        };
        match news {
            News::Started { pid, lifeline } => {
                (self.job, self.lifeline) = (Some(Pid::from_raw(pid)), lifeline)
            }
            News::Outlived(status) => self.status = Some(status),
            News::Ended(_) => (self.job, self.status, self.cut) = (None, None, None),
            News::Failed(_) | News::Stopped(_) | News::Remark(_) => {}
        }
        Some(news)
    }

    /// The end of a job whose keeper was killed. It has a result only if nothing of it can be at work.
    fn lost_end(&mut self, status: Option<i32>) -> News {
        let is_stray =
            status.is_none() || self.job.is_some_and(|group| killpg(group, None).is_ok());
        let end = End {
            status: status.unwrap_or(LOST),
            cut: self.cut,
            left: true,
            is_stray,
            ..End::default()
        };
        let drain = || {
            let Some(relay) = &self.relay else { return Some(Faults::default()) };
            let mut drain = relay.drain(self.pid);
            drain.wait(None, None);
            drain.faults()
        };
        self.untold = match self.attempt.take() {
            Some(attempt) if is_stray => {
                let remark = "has lost its keeper, and has left processes that nothing waits for";
                [
                    News::Remark(remark.into()),
                    News::Ended(End { unsaved: attempt.entry.is_some(), ..end }),
                ]
                .into()
            }
            Some(attempt) => attempt.conclude(end, drain).into(),
            None => VecDeque::new(),
        };
        self.untold.pop_front().unwrap_or(News::Ended(end))
    }

    /// Takes the job over from a keeper that has been killed.
    fn adopt(&mut self) -> News {
        // Its children are ours only once it has ended in full.
        let _ = waitpid(rustix::process::Pid::from_raw(self.pid), WaitOptions::empty());
        match self.job().map(|job| Process::open(job.as_raw())) {
            Some(Ok(job)) => {
                self.link = Link::Adopted(job);
                News::Remark("has lost its keeper, and goes on without".into())
            }
            _ if self.job.is_none() => News::Failed(libc::ECHILD),
            _ => self.lost_end(self.status),
        }
    }

    /// Call for each child that the launcher reaps, since an adopted job may be among them.
    pub fn note_reaped(&mut self, pid: i32, status: i32) {
        if self.job() == Some(Pid::from_raw(pid)) {
            self.status = Some(status);
        }
    }

    pub fn tree(&self) -> Tree {
        match &self.link {
            Link::Keeper(_) => Tree::below(self.pid),
            Link::Adopted(job) => Tree::of(job.pid()),
        }
    }

    /// Signals all of a batch's job. With a `cut`, the signal is meant to end it.
    pub fn signal(&mut self, signal: Signal, cut: Option<Cut>) {
        self.cut = self.cut.or(cut);
        match self.link {
            Link::Keeper(_) => self.order(&Order::Signal(signal as i32, cut)),
            Link::Adopted(_) if cut.is_some() => self.tree().end_with(signal),
            Link::Adopted(_) => self.tree().signal(signal),
        }
    }

    /// Suspends or resumes a batch's job. Of one in the foreground, the keeper only takes note.
    pub fn set_suspended(&mut self, suspended: bool) {
        match &self.link {
            Link::Keeper(_) => self.order(&Order::Suspend(suspended)),
            Link::Adopted(job) if suspended => self.tree().suspend(job.pid()),
            Link::Adopted(_) => self.tree().resume(),
        }
    }

    /// Call for a job that a daemon holds. If it is paused by signals, the process group that it is in
    /// now gets an anchor.
    pub fn anchor(&mut self) {
        let group = self.job().and_then(|job| getpgid(Some(job)).ok());
        let is_new = |group: &Pid| !self.anchored.contains(group) && self.anchored.len() < 2;
        if let Some(group) = group.filter(is_new) {
            self.anchored.push(group);
            if host::freezer_of(proc_root(), self.pid).is_none() {
                // Without one, the job is still safe if only one of us is killed.
                let lifeline = proc_root().join(format!("{}/fd/{}", self.pid, self.lifeline));
                let _ = anchor::drop_in(group, &lifeline);
            }
        }
    }

    /// Whether it has been killed, and its job goes on.
    pub fn is_lost(&self) -> bool {
        matches!(self.link, Link::Adopted(_)) && self.job.is_some()
    }

    pub fn outlast(&mut self, others: &[i32]) {
        self.order(&Order::Outlast(others.into()));
    }

    /// Lets it end. Call when nothing will pause what its job has left behind.
    pub fn dismiss(mut self) {
        self.order(&Order::Leave);
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.link {
            Link::Keeper(wire) => wire.as_fd(),
            Link::Adopted(job) => job.as_fd(),
        }
    }
}
