//! The guardian: a process in a session of its own that restores when the daemon dies, and kills
//! the daemon first if it hangs.
//!
//! The daemon sends heartbeats down a pipe. Each one is a time on the monotonic clock, and means
//! "if you have not heard from me again by then, I am hung". A later heartbeat replaces an earlier
//! one. The guardian looks at the pipe twice a second and at each deadline, so a heartbeat wakes
//! nobody, and costs the daemon one write.
//!
//! A daemon that waits for a CPU is not hung. Among hundreds of busy threads, Linux can keep it waiting
//! for half a second whatever its priority, and without it those threads would do far worse.

use std::io::{Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdin, Stdio};
use std::time::Duration;

use anyhow::Context;
use api::base::{ourselves, runtime, warn};
use host::Process;
use nix::sys::signal::SigSet;
use nix::time::{ClockId, clock_gettime};
use rustix::io::ioctl_fionbio;
use rustix::process::{Signal, getppid};

/// The daemon is killed once a paused group is this long past its pause limit. With the time that
/// restoring takes, the jobs run again within a second of that limit.
pub const TIGHT: Duration = Duration::from_millis(700);
/// While nothing is paused, the daemon may fall silent for this long.
pub const LOOSE: Duration = Duration::from_secs(30);
/// A new heartbeat may bring the deadline forward, but never to less than `TIGHT` from when it was
/// sent. Looking more often than that, the guardian learns of every deadline before it passes.
const LOOK_EVERY: Duration = Duration::from_millis(500);
/// No more than this much waiting for a CPU is added to one deadline.
const MOST_EXCUSED: Duration = Duration::from_secs(5);
/// The kernel adds to a running thread's CPU time more often than this.
const GLANCE: Duration = Duration::from_millis(25);

fn clock() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(Duration::ZERO, Duration::from)
}

/// The daemon's end.
pub struct Guardian {
    child: Child,
    pipe: ChildStdin,
}

impl Guardian {
    /// Returns once the guardian is on watch.
    pub fn spawn(dir: &Path) -> anyhow::Result<Self> {
        let mut command = ourselves("guardian");
        command.arg(std::process::id().to_string()).arg(dir);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let (pipe, mut ready) = child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let guardian = Self { child, pipe };
        if let Err(error) = ready.read_exact(&mut [0]) {
            guardian.dismiss();
            return Err(error).context("the guardian did not start");
        }
        ioctl_fionbio(&guardian.pipe, true)?;
        Ok(guardian)
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Promises another heartbeat within this time. False if the guardian is dead or not reading.
    pub fn beat(&mut self, within: Duration) -> bool {
        self.pipe.write_all(&((clock() + within).as_nanos() as u64).to_ne_bytes()).is_ok()
    }

    /// Ends the guardian. Being dropped does not: then it is needed most.
    pub fn dismiss(mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

/// The guardian's process.
pub fn main(daemon: i32, dir: &Path) -> anyhow::Result<()> {
    rustix::process::setsid()?;
    SigSet::all().thread_block()?;
    let is_parent = || getppid().is_some_and(|parent| parent.as_raw_pid() == daemon);
    let mut hung = false;
    if let Some(daemon) = Process::open(daemon).ok().filter(|_| is_parent()) {
        ioctl_fionbio(std::io::stdin(), true)?;
        let _ = std::io::stdout().write_all(b"\n");
        hung = watch(&daemon)?;
    }
    let cleaned = runtime::clean_if_dead(dir);
    // Only now, since a full pipe may be what the daemon hung on.
    if hung {
        warn(format!("the guardian killed daemon {daemon}, which had stopped responding"));
    }
    Ok(cleaned.map(drop)?)
}

/// The time for which the daemon's first thread has run, and has waited for a CPU. A wait counts only once it
/// has ended.
fn run_and_wait(daemon: &Process) -> Option<(u64, Duration)> {
    let times = procfs::process::Process::new(daemon.pid()).ok()?.schedstat().ok()?;
    Some((times.sum_exec_runtime, Duration::from_nanos(times.run_delay)))
}

/// Whether that thread is waiting for a CPU now.
fn is_queued(daemon: &Process) -> bool {
    let stat = procfs::process::Process::new(daemon.pid()).and_then(|process| process.stat());
    let Some((ran, _)) = run_and_wait(daemon) else { return false };
    stat.is_ok_and(|stat| stat.state == 'R')
        && !daemon.ends_within(GLANCE)
        && run_and_wait(daemon).is_some_and(|(now, _)| now == ran)
}

/// Returns when the daemon is no more, and says whether it had to be killed.
fn watch(daemon: &Process) -> anyhow::Result<bool> {
    let (mut pipe, mut beat) = (std::io::stdin().lock(), [0; 8]);
    let waited = || run_and_wait(daemon).map_or(Duration::ZERO, |(_, waited)| waited);
    // The deadline, how long the daemon had waited for CPUs when we learnt of it, and how long it has since.
    let (mut due, mut waited_before, mut excused) = (clock() + LOOSE, waited(), Duration::ZERO);
    let mut is_overdue = false;
    loop {
        let (before, nap) = (clock(), (due + excused).saturating_sub(clock()).min(LOOK_EVERY));
        if daemon.ends_within(nap) {
            return Ok(false);
        }
        let promised = due;
        while pipe.read_exact(&mut beat).is_ok() {
            due = Duration::from_nanos(u64::from_ne_bytes(beat));
        }
        if due != promised {
            waited_before = waited();
        }
        // If we woke much later than we asked to, the whole machine or container stood still. The
        // daemon could not send a heartbeat either, so it gets a little more time.
        if clock() > before + nap + TIGHT / 2 {
            due = due.max(clock() + TIGHT / 2);
        }
        excused = waited().saturating_sub(waited_before).min(MOST_EXCUSED);
        // It may have run during the check for that, so the pipe and its waits are read once more.
        let was_overdue = is_overdue;
        is_overdue =
            clock() >= due + MOST_EXCUSED || clock() >= due + excused && !is_queued(daemon);
        if is_overdue && was_overdue {
            daemon.signal(Signal::KILL)?;
            while !daemon.ends_within(LOOSE) {}
            return Ok(true);
        }
    }
}
