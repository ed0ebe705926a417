//! The keeper's process. It runs one job at a time, and reports on it for as long as the launcher
//! listens. The launcher may die at any moment, and the job must not notice.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use api::base::signals::{RELAYED, Signals};
use api::base::warn;
use api::formats::results::Cut;
use host::Process;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, getppid, getsid};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{getpid, set_child_subreaper};

use super::job::RunningJob;
use super::orphans::{OrphanState, OrphanWait};
use super::wire::{End, News, Order, TIME_TO_SAVE, Wire};
use crate::relay::handle::{LAST_WAIT, Relay};
use crate::relay::wire::Faults;
use crate::tree::{Tree, ignores};

/// One line for each anchor that a job can have: in the group that it began in, and in one of its own.
const FAREWELL: &[u8] = b"\n\n";

struct KeeperProcess {
    pid: i32,
    launcher: Option<Wire>,
    /// The descriptor that anchors read from.
    lifeline: i32,
    job: Option<RunningJob>,
    relay: Option<Relay>,
    /// The user has sent a signal to end.
    interrupted: bool,
    has_children: bool,
    suspended: bool,
    may_leave: bool,
    /// For a helper, the first process of each of the batch's jobs.
    outlasts: Option<Vec<Process>>,
}

impl KeeperProcess {
    fn tell(&mut self, news: News) {
        match (&mut self.launcher, news) {
            (Some(launcher), news) => launcher.send(&news),
            (None, News::Remark(remark)) => warn(format!("a job {remark}")),
            (None, _) => {}
        }
    }

    fn obey(&mut self, order: Order) {
        self.interrupted |= matches!(order, Order::Signal(_, Some(Cut::Signal)));
        match (order, &mut self.job) {
            (Order::Start(task), None) => match RunningJob::start(*task, self.relay.as_ref()) {
                Ok(job) => {
                    self.tell(News::Started { pid: job.pid, lifeline: self.lifeline });
                    (self.job, self.has_children) = (Some(job), true);
                }
                Err(error) => self.tell(News::Failed(error.raw_os_error().unwrap_or(libc::EINVAL))),
            },
            (Order::Signal(number, cut), Some(job)) => {
                let Ok(signal) = Signal::try_from(number) else { return };
                let Some(cut) = cut else { return Tree::below(self.pid).signal(signal) };
                // The user has been told what is left, and presses Ctrl-C again.
                let insists = job.ending.is_some()
                    && job.orphan_wait.as_ref().is_some_and(|orphan_wait| orphan_wait.told);
                let signal =
                    if insists && signal == Signal::SIGINT { Signal::SIGTERM } else { signal };
                let tree = Tree::below(self.pid);
                job.heard = tree.0.iter().filter(|p| !ignores(p, signal)).map(|p| p.pid).collect();
                job.ending = Some((signal, job.ending.map_or(cut, |(_, first)| first)));
                tree.end_with(signal);
            }
            (Order::Suspend(suspended), job) => {
                self.suspended = suspended;
                match job.as_ref().filter(|job| job.batch.is_some()) {
                    Some(job) if suspended => Tree::below(self.pid).suspend(job.group),
                    Some(_) => Tree::below(self.pid).resume(),
                    None => {}
                }
            }
            (Order::Outlast(pids), _) => {
                self.outlasts =
                    Some(pids.into_iter().filter_map(|pid| Process::open(pid).ok()).collect())
            }
            (Order::Leave, _) => self.may_leave = true,
            (Order::Start(_) | Order::Signal(..), _) => {}
        }
    }

    fn reap(&mut self) {
        loop {
            // SAFETY: zeros make a valid rusage, and wait4 writes only to the two places that it is given.
            let (pid, status, used) = unsafe {
                let (mut status, mut used) = (0, std::mem::zeroed());
                (
                    libc::wait4(-1, &mut status, libc::WNOHANG | libc::WUNTRACED, &mut used),
                    status,
                    used,
                )
            };
            self.has_children = pid >= 0;
            let Some(job) = self.job.as_mut().filter(|_| pid > 0) else {
                if pid > 0 { continue } else { return }
            };
            let is_first = pid == job.pid && job.status.is_none();
            if libc::WIFSTOPPED(status) {
                // The daemon pauses by SIGSTOP, and only a terminal's user needs to hear of that.
                let signal = libc::WSTOPSIG(status);
                if is_first && (job.batch.is_none() || signal != libc::SIGSTOP) {
                    self.tell(News::Stopped(signal));
                }
                continue;
            }
            job.attempt.charge(&used);
            let code = if libc::WIFEXITED(status) { libc::WEXITSTATUS(status) } else { 0 };
            if is_first {
                job.status = Some(status);
            } else if code != 0
                && job.batch.is_some()
                && job.status.is_some()
                && job.ending.is_none()
            {
                self.tell(News::Remark(format!(
                    "left a process in the background that exited with {code}, which is not the job's status"
                )));
            }
        }
    }

    /// Ends the job, if its time has come.
    fn consider_end(&mut self) {
        let Some((status, job)) = self.job.as_mut().and_then(|job| Some((job.status?, job))) else {
            return;
        };
        let mut news = Vec::new();
        let verdict = match job.batch.as_ref().filter(|_| self.has_children) {
            None => OrphanState::Ended(None),
            Some(batch) => {
                if job.orphan_wait.is_none() {
                    news.push(News::Outlived(status));
                    job.attempt.entry.iter().for_each(|entry| {
                        entry.note_running(&Vec::from_iter(
                            Tree::below(self.pid).0.iter().map(|left| left.pid),
                        ))
                    });
                }
                let orphan_wait =
                    job.orphan_wait.get_or_insert_with(|| OrphanWait::begin(batch.linger));
                match Instant::now() >= orphan_wait.due {
                    true => {
                        orphan_wait.look(self.pid, job.ending.map(|(signal, _)| signal), &job.heard)
                    }
                    false => OrphanState::Wait,
                }
            }
        };
        match verdict {
            OrphanState::Wait => {}
            OrphanState::Tell(remark) => news.push(News::Remark(remark)),
            OrphanState::Ended(remark) => {
                let Some(job) = self.job.take() else { return };
                let cut = job.ending.map(|(_, cut)| cut);
                let end = End { status, cut, left: self.has_children, ..End::default() };
                news.extend(remark.map(News::Remark));
                news.extend(job.attempt.conclude(end, || self.drain()));
                // A launcher that stopped with its job would never hear of this.
                if self.suspended && job.batch.is_none() && self.launcher.is_some() {
                    let _ = kill(getppid(), Signal::SIGCONT);
                }
            }
        }
        news.into_iter().for_each(|news| self.tell(news));
    }

    /// Waits for the relay to carry all that the job wrote. Only the user can cut that short.
    fn drain(&mut self) -> Option<Faults> {
        let Some(relay) = &self.relay else { return Some(Faults::default()) };
        let (mut drain, mut until) = (relay.drain(self.pid), None);
        loop {
            until = until.or(self.interrupted.then(|| Instant::now() + LAST_WAIT));
            if drain.wait(self.launcher.as_ref().map(AsFd::as_fd), until)
                || until.is_some_and(|at| at <= Instant::now())
            {
                return drain.faults();
            }
            self.listen();
        }
    }

    /// Since the job's group is not orphaned, the kernel will not wake a job that the user suspended
    /// and can no longer resume. That falls to us.
    fn wake(&mut self, hung_up: bool) {
        let Some(job) = self.job.as_ref().filter(|_| std::mem::take(&mut self.suspended)) else {
            return;
        };
        let (group, tree) = (Pid::from_raw(job.group), Tree::below(self.pid));
        if hung_up {
            let _ = killpg(group, Signal::SIGHUP);
            Tree::below(self.pid).only(|process| process.pgrp != job.group).signal(Signal::SIGHUP);
        }
        tree.resume();
        let _ = killpg(group, Signal::SIGCONT);
    }

    fn end_helper(&self, others: &[Process]) {
        others.iter().for_each(|job| while !job.ends_within(TIME_TO_SAVE) {});
        let began = Instant::now();
        Tree::below(self.pid).end_with(Signal::SIGTERM);
        while !Tree::below(self.pid).0.is_empty() && began.elapsed() < 2 * TIME_TO_SAVE {
            if began.elapsed() > TIME_TO_SAVE {
                Tree::below(self.pid).signal(Signal::SIGKILL);
            }
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    fn listen(&mut self) {
        while let Some(order) = self.launcher.as_mut().map(Wire::receive) {
            match order {
                Ok(Some(order)) => self.obey(order),
                Ok(None) => return,
                Err(_) => {
                    self.launcher = None;
                    self.wake(false);
                    self.outlasts.take().into_iter().for_each(|others| self.end_helper(&others));
                }
            }
        }
    }

    fn is_done(&self) -> bool {
        self.launcher.is_none() && self.job.is_none() && (self.may_leave || !self.has_children)
    }
}

pub fn main(channel: i32, relay: Option<i32>) -> anyhow::Result<()> {
    let take = |number| {
        // SAFETY: the launcher left this descriptor open for us, and nothing else here owns it.
        let descriptor = unsafe { OwnedFd::from_raw_fd(number) };
        fcntl_setfd(&descriptor, FdFlags::CLOEXEC).map(|()| descriptor)
    };
    let (channel, relay) =
        (UnixStream::from(take(channel)?), relay.map(take).transpose()?.map(Relay));
    set_child_subreaper(Some(getpid()))?;
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us the job's status.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    RELAYED.into_iter().chain([Signal::SIGTTOU]).collect::<SigSet>().thread_block()?;
    let children = Signals::catch(&[Signal::SIGCHLD])?;
    let (lifeline, mut farewell) = io::pipe()?;
    let mut leader = Process::open(getsid(None)?.as_raw()).ok();
    let mut keeper = KeeperProcess {
        pid: getpid().as_raw_pid(),
        launcher: Some(Wire::new(channel)),
        lifeline: lifeline.as_raw_fd(),
        job: None,
        relay,
        interrupted: false,
        has_children: false,
        suspended: false,
        may_leave: false,
        outlasts: None,
    };
    let mut holds_streams = true;
    while !keeper.is_done() {
        let watched = [leader.as_ref().map(AsFd::as_fd), keeper.launcher.as_ref().map(AsFd::as_fd)];
        let due = keeper.job.as_ref().and_then(|job| Some(job.orphan_wait.as_ref()?.due));
        let timeout = due.map(|due| due.saturating_duration_since(Instant::now()));
        let ready = children.wait(&watched.into_iter().flatten().collect::<Vec<_>>(), timeout)?;
        if leader.take_if(|_| ready[0]).is_some() {
            keeper.wake(true);
        }
        keeper.listen();
        while children.take().is_some() {}
        keeper.reap();
        keeper.consider_end();
        let is_in_foreground = keeper.job.as_ref().is_some_and(|job| job.batch.is_none());
        let is_over = keeper.job.is_none() && keeper.launcher.is_none();
        if holds_streams && (is_in_foreground || is_over) {
            // Whoever reads the job's output waits for every copy of the pipe to close.
            (holds_streams, keeper.relay) = (release_streams().is_err(), None);
        }
    }
    Ok(farewell.write_all(FAREWELL)?)
}

fn release_streams() -> io::Result<()> {
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    Ok(rustix::stdio::dup2_stderr(&null)?)
}
