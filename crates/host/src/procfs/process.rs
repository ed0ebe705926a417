//! A handle on one process that can never come to mean another.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use super::procs::Procs;

/// Names a process for as long as the machine stays up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub pid: i32,
    /// Its start time, in clock ticks since boot.
    pub start: u64,
}

/// A process, held by a pidfd.
#[derive(Debug)]
pub struct Process {
    pid: i32,
    pidfd: OwnedFd,
}

impl Process {
    /// Takes hold of whichever process has this PID now.
    pub fn open(pid: i32) -> io::Result<Self> {
        let target = Pid::from_raw(pid.max(0)).ok_or(Errno::SRCH)?;
        Ok(Self { pid, pidfd: pidfd_open(target, PidfdFlags::empty())? })
    }

    /// Takes hold of this process. `None` if it has ended, whoever has its PID now.
    pub(crate) fn find(procs: &Procs, identity: Identity) -> io::Result<Option<Self>> {
        let opened = Self::open(identity.pid);
        // Checked after opening: had the PID been reused by then, the start time would show it.
        match procs.stat(identity.pid) {
            Some(stat) if stat.starttime == identity.start => match opened {
                Err(error) if is_gone(&error) => Ok(None),
                opened => opened.map(Some),
            },
            // We may be out of descriptors, and then it must not be taken for gone.
            None => match opened {
                Ok(process) if !process.has_ended() => {
                    Err(io::Error::other("its state cannot be read"))
                }
                Err(error) if !is_gone(&error) => Err(error),
                _ => Ok(None),
            },
            Some(_) => Ok(None),
        }
    }

    /// Its PID.
    pub fn pid(&self) -> i32 {
        self.pid
    }

    /// Sends a signal. That the process has ended is no error.
    pub fn signal(&self, signal: Signal) -> io::Result<()> {
        match pidfd_send_signal(&self.pidfd, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => Ok(sent?),
        }
    }

    /// Waits up to `timeout` for all its threads to end, and says whether they have.
    pub fn ends_within(&self, timeout: Duration) -> bool {
        let began = Instant::now();
        rustix::io::retry_on_intr(|| {
            let left = Timespec::try_from(timeout.saturating_sub(began.elapsed())).ok();
            poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], left.as_ref())
        }) == Ok(1)
    }

    pub(crate) fn has_ended(&self) -> bool {
        self.ends_within(Duration::ZERO)
    }

    /// CPU time of all its threads, past and present. Guest time is in it, once.
    pub(crate) fn cpu_time(&self) -> Option<Duration> {
        cpu_time(self.pid)
    }
}

/// The CPU time of whichever process has this PID. `None` if none has, or it is only a thread's.
pub(crate) fn cpu_time(pid: i32) -> Option<Duration> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid));
    Some(clock.ok()?.now().ok()?.into())
}

/// The CPU time of the calling thread.
pub(crate) fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// ESRCH, or what `pidfd_open` says of a PID that is only a thread's.
pub(crate) fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::SRCH | Errno::INVAL | Errno::NOENT))
}

impl AsFd for Process {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.pidfd.as_fd()
    }
}
