//! Signals as events, for the processes that stand between a terminal and its jobs.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SIGNALFD_NEW, SfdFlags, signalfd};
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

pub struct Signals(OwnedFd);

impl Signals {
    /// Blocks these signals and reads them instead. Those that we were started ignoring, as by
    /// `nohup`, stay ignored. Children inherit the block, and must lift it.
    pub fn catch(signals: &[Signal]) -> anyhow::Result<Self> {
        let ignored = procfs::process::Process::myself()?.status()?.sigign;
        let heard = |signal: &Signal| ignored >> (*signal as i32 - 1) & 1 == 0;
        let set: SigSet = signals.iter().copied().filter(heard).collect();
        set.thread_block()?;
        let new = signalfd(SIGNALFD_NEW, &set, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;
        // SAFETY: the descriptor has just been made, and nothing else has it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(new) }))
    }

    pub fn take(&self) -> Option<Signal> {
        // A record begins with the signal's number.
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        rustix::io::read(&self.0, &mut record).ok()?;
        Signal::try_from(i32::from_ne_bytes(*record.first_chunk()?)).ok()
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
    let set = SigSet::from_iter([signal]);
    // One that is pending already is taken along with this one, so that we stop only once.
    let _ = (set.thread_block(), kill(getpid(), signal), set.thread_unblock(), set.thread_block());
}

/// A status as a shell reports it.
pub fn shell_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
