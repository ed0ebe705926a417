//! Stands in for a job towards the shell.
//!
//! The job shares our process group, so the terminal's input and signals reach it directly. The
//! shell waits for us, and we are never paused, so it never sees a slot switch.

pub mod membership;
pub mod terminal;
pub mod witness;

use std::ffi::OsString;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use api::base::signals::{RELAYED, Signals, is_ending, shell_code, succumb};
use api::base::{proc_root, warn};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::{Pid, getpgrp};
use rustix::process::{Resource, Rlimit, WaitOptions, setrlimit, waitpid};

use crate::keeper::handle::Keeper;
use crate::keeper::wire::{End, News};
use membership::Membership;
use terminal::{Terminal, own_group};
use witness::Witness;

/// Nothing tells us when a job changes its process group. Most do so as they start, so the looks
/// begin close together, and grow further apart.
const FIRST_LOOK: Duration = Duration::from_millis(2);
const LATER_LOOKS: Duration = Duration::from_millis(500);
/// How often a job that is ending is looked at, and when the user is told that we are waiting for it.
const ENDING_LOOKS: Duration = Duration::from_millis(20);
const TELL_AFTER: Duration = Duration::from_secs(2);
/// How long a keeper is given to end.
const KEEPER_PATIENCE: Duration = Duration::from_secs(1);

struct Attendant {
    keeper: Keeper,
    group: Membership,
    signals: Signals,
    witness: Option<Witness>,
    terminal: Option<Terminal>,
    /// The process group that the job was last seen to have made for itself.
    own_group: Option<Pid>,
    /// The last signal to end that we had, and whether our whole process group had it.
    ending: Option<(Signal, bool)>,
}

/// Starts the job, and passes signals on to it until it ends. Returns its status, or a shell's code if
/// it could not be started.
pub fn attend(
    mut keeper: Keeper,
    command: &[OsString],
    group: Membership,
) -> anyhow::Result<Result<ExitStatus, u8>> {
    let signals = Signals::catch(&RELAYED)?;
    let witness = Witness::spawn().ok();
    if let Some(failure) = keeper.launch(command) {
        return Ok(Err(failure));
    }
    let terminal = Terminal::open();
    group.watch_rivals();
    let mut attendant =
        Attendant { keeper, group, signals, witness, terminal, own_group: None, ending: None };
    let end = attendant.await_end()?;
    attendant.conclude(end).map(Ok)
}

impl Attendant {
    fn await_end(&mut self) -> anyhow::Result<End> {
        let mut pause = FIRST_LOOK;
        loop {
            while let Some(signal) = self.signals.take() {
                self.relay(signal);
            }
            while let Some(news) = self.keeper.news() {
                match news {
                    News::Ended(end) => return Ok(end),
                    // It has suspended itself, so the shell must get its terminal back.
                    News::Stopped(libc::SIGTSTP) if self.is_stopped() => self.suspend(true),
                    News::Remark(remark) => warn(format!("the job {remark}")),
                    _ => {}
                }
            }
            self.follow();
            let watched: Vec<_> =
                self.group.as_fd().into_iter().chain([self.keeper.as_fd()]).collect();
            let goes_on_looking = self.terminal.is_some() || pause < LATER_LOOKS;
            let ready = self.signals.wait(&watched, goes_on_looking.then_some(pause))?;
            pause = (pause * 2).min(LATER_LOOKS);
            // A daemon says nothing unasked, so it has gone.
            if ready[0] && ready.len() > 1 {
                self.group.lose_daemon();
            }
        }
    }

    fn is_stopped(&self) -> bool {
        let stat = |job: Pid| procfs::process::Process::new(job.as_raw()).ok()?.stat().ok();
        self.keeper.job().and_then(stat).is_some_and(|stat| stat.state == 'T')
    }

    /// Follows the job into a process group of its own, and into a stop that is none of the daemon's.
    fn follow(&mut self) {
        self.own_group = self.keeper.job().and_then(own_group).or(self.own_group);
        if self.group.may_be_stopped() {
            self.keeper.anchor();
        }
        let Some(terminal) = &self.terminal else { return };
        if let Some(group) =
            self.own_group.filter(|g| terminal.is_owed_to(*g, || self.keeper.tree()))
        {
            self.group.hold(true);
            terminal.pass(getpgrp(), group);
            let _ = killpg(group, Signal::SIGCONT);
            self.group.hold(false);
        }
        let has_terminal =
            [getpgrp()].into_iter().chain(self.own_group).any(|g| terminal.is_with(g));
        if has_terminal
            && self.is_stopped()
            && !host::is_orphaned(proc_root())
            && self.group.is_free()
        {
            // Whatever stop outlasts a hold is not the daemon's.
            self.group.hold(true);
            if self.is_stopped() { self.suspend(true) } else { self.group.hold(false) }
        }
    }

    /// Stops with the job, and resumes it when the shell resumes us.
    fn suspend(&mut self, has_stopped: bool) {
        self.group.hold(true);
        self.keeper.set_suspended(true);
        let lent = self.own_group.filter(|g| self.terminal.as_ref().is_some_and(|t| t.is_with(*g)));
        if !has_stopped {
            // Sent again even if the terminal sent it: a SIGCONT of ours may have discarded that.
            self.keeper.tree().suspend(self.own_group.unwrap_or(getpgrp()).as_raw());
        } else if lent.is_some() {
            // The keyboard no longer reaches the rest of our group, which the shell waits for too.
            let _ = killpg(getpgrp(), Signal::SIGTSTP);
        }
        succumb(Signal::SIGTSTP);
        if let Some((terminal, group)) = self.terminal.as_ref().zip(lent) {
            terminal.pass(getpgrp(), group);
        }
        let front = self.own_group.unwrap_or(getpgrp()).as_raw();
        self.keeper.tree().only(|process| !has_stopped || process.pgrp == front).resume();
        self.keeper.set_suspended(false);
        self.group.hold(false);
    }

    fn relay(&mut self, signal: Signal) {
        if signal == Signal::SIGTSTP {
            return self.suspend(false);
        }
        // A paused job would not act on it until its turn.
        self.group.hold(true);
        let to_group = self.witness.as_mut().is_some_and(|witness| witness.saw(signal));
        let job = self.keeper.job();
        self.own_group = job.and_then(own_group).or(self.own_group);
        let _ = match (job, self.own_group) {
            (_, Some(group)) if to_group => killpg(group, signal),
            (Some(job), _) if !to_group => kill(job, signal),
            _ => Ok(()),
        };
        self.ending = is_ending(signal).then_some((signal, to_group)).or(self.ending);
        self.group.hold(false);
    }

    /// A command that dies of a signal, as a shell does, has not passed it on. So it goes to the rest of
    /// the job, which is then waited for. Another Ctrl-C ends the wait.
    fn see_off(&mut self, signal: Signal, to_group: bool) -> anyhow::Result<()> {
        let had_it = [Some(getpgrp()), self.own_group].map(|group| group.filter(|_| to_group));
        let rest = self.keeper.tree().only(|p| !had_it.contains(&Some(Pid::from_raw(p.pgrp))));
        rest.end_with(signal);
        let mut tell_at = Some(Instant::now() + TELL_AFTER);
        loop {
            let left = self.keeper.tree().heeding(signal);
            // A process whose parent ends just as the tree is read can be missed once.
            if left.0.is_empty() && self.keeper.tree().heeding(signal).0.is_empty() {
                return Ok(());
            }
            if tell_at.take_if(|at| Instant::now() >= *at).is_some() {
                warn(format!("the job was told to end, and is waiting for {}", left.names()));
            }
            self.signals.wait(&[], Some(ENDING_LOOKS))?;
            match self.signals.take() {
                Some(Signal::SIGINT) => return Ok(()),
                Some(again) if is_ending(again) => left.end_with(again),
                _ => {}
            }
        }
    }

    fn conclude(mut self, end: End) -> anyhow::Result<ExitStatus> {
        let status = ExitStatus::from_raw(end.status);
        if let Some((terminal, group)) = self.terminal.as_ref().zip(self.own_group) {
            terminal.pass(group, getpgrp());
        }
        if end.left {
            // The job can die of the terminal's signal before we have read ours.
            while let Some(signal) = self.signals.take() {
                self.relay(signal);
            }
            // What is left must not be in a pause as we go, or the kernel would hang it up.
            self.group.hold(true);
            let died_of = |(signal, _): &(Signal, bool)| shell_code(status) == 128 + *signal as u8;
            if let Some((signal, to_group)) = self.ending.filter(died_of) {
                self.see_off(signal, to_group)?;
            }
        }
        // What the job used counts as ours only once we have reaped its keeper, which may be frozen.
        let (pid, keeper) = (self.keeper.pid(), host::Process::open(self.keeper.pid()));
        self.keeper.dismiss();
        if let Some(keeper) = keeper.ok().filter(|keeper| !keeper.ends_within(ENDING_LOOKS)) {
            self.group.hold(true);
            keeper.ends_within(KEEPER_PATIENCE);
        }
        let _ = waitpid(rustix::process::Pid::from_raw(pid), WaitOptions::NOHANG);
        // The hold lasts until this process has ended.
        std::mem::forget(self.group);
        Ok(status)
    }
}

/// Ends as the job did.
pub fn end_as(status: ExitStatus) -> anyhow::Result<u8> {
    if let Some(signal) = status.signal().and_then(|signal| Signal::try_from(signal).ok()) {
        // Die as it did, but leave no core file of our own.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        succumb(signal);
    }
    Ok(shell_code(status))
}
