//! Signals as events, for the processes that stand between a terminal and its jobs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::getpid;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// What a launcher passes on to its jobs.
pub const RELAYED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGTSTP,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// Whether a signal that is relayed asks a job to end.
pub fn is_ending(signal: Signal) -> bool {
    ![Signal::SIGTSTP, Signal::SIGUSR1, Signal::SIGUSR2].contains(&signal)
}

pub struct Signals(SignalFd);

impl Signals {
    /// Blocks these signals and reads them instead. Those that we were started ignoring, as by
    /// `nohup`, stay ignored. Children inherit the block, and must lift it.
    pub fn catch(signals: &[Signal]) -> anyhow::Result<Self> {
        let ignored = procfs::process::Process::myself()?.status()?.sigign;
        let heard = |signal: &Signal| ignored >> (*signal as i32 - 1) & 1 == 0;
        let set: SigSet = signals.iter().copied().filter(heard).collect();
        set.thread_block()?;
        Ok(Self(SignalFd::with_flags(&set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?))
    }

    pub fn take(&self) -> Option<Signal> {
        Signal::try_from(self.0.read_signal().ok()??.ssi_signo as i32).ok()
    }

    /// Waits for a signal or for input. Says which of `inputs` have some.
    pub fn wait(
        &self,
        inputs: &[BorrowedFd<'_>],
        timeout: Option<Duration>,
    ) -> io::Result<Vec<bool>> {
        let all = inputs.iter().copied().chain([self.0.as_fd()]);
        let mut fds: Vec<PollFd> =
            all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        Ok(fds[..inputs.len()].iter().map(|fd| !fd.revents().is_empty()).collect())
    }
}

/// Takes a signal's default action, so that our own parent sees us stop or die of it.
pub fn succumb(signal: Signal) {
    let set = SigSet::from(signal);
    // One that is pending already is taken along with this one, so that we stop only once.
    let _ = (set.thread_block(), kill(getpid(), signal), set.thread_unblock(), set.thread_block());
}

/// A status as a shell reports it.
pub fn shell_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
