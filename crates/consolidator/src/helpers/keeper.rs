//! The keeper: a small parent for each job that we launch.
//!
//! - It waits while it is registered, so the job is in its group from its first instruction.
//! - It is a subreaper, so the job's orphans stay in the group.
//! - It is the job's parent, so no shell sees the job stop.
//! - It is in the job's session but not its process group, so that group is never orphaned, and
//!   the kernel never hangs it up for having a stopped member.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::Context;
use host::Process;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, killpg};
use nix::unistd::{Pid, getsid};
use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{WaitOptions, getpid, set_child_subreaper};

use crate::base::output::warn;
use crate::base::paths::{ourselves, proc_root};
use crate::base::signals::{RELAYED, Signals};

// The launcher sends these bytes. The keeper sends integers: the job's PID or a negated
// errno, and then wait statuses.
const GO: u8 = b'g';
const SUSPENDED: u8 = b'z';
const RESUMED: u8 = b'c';

#[derive(clap::Args)]
pub struct KeeperArgs {
    pub channel: i32,
    pub process_group: i32,
    #[arg(required = true, last = true)]
    pub command: Vec<OsString>,
}

/// Says why a program could not be started, and returns the status that a shell would.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> u8 {
    warn(format!("cannot run {}: {error}", program.display()));
    if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
}

/// The launcher's end.
pub struct Keeper {
    child: Child,
    channel: UnixStream,
    /// The job's PID, once it has started.
    job: Option<Pid>,
    in_foreground: bool,
}

impl Keeper {
    /// Starts a keeper that will run `command` when told to, with these `variables` added. A job `in_foreground` shares our
    /// process group and standard input; any other has a group of its own and no input.
    pub fn spawn(
        command: &[impl AsRef<OsStr>],
        variables: &BTreeMap<&str, OsString>,
        in_foreground: bool,
    ) -> anyhow::Result<Self> {
        let (channel, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let group = if in_foreground { nix::unistd::getpgrp().as_raw() } else { 0 };
        // Joining an orphaned group from outside would make it a controlled one: Ctrl-Z would stop
        // it with no shell to resume it, and the job's exit could get its other members hung up.
        let own_group = if in_foreground && host::is_orphaned(proc_root()) { group } else { 0 };
        let child = ourselves("keeper")
            .args([theirs.as_raw_fd().to_string(), group.to_string(), "--".into()])
            .args(command)
            .envs(variables)
            .stdin(if in_foreground { Stdio::inherit() } else { Stdio::null() })
            .process_group(own_group)
            .spawn()
            .context("cannot start a process for the job")?;
        Ok(Self { child, channel, job: None, in_foreground })
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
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

    /// Starts the job, which runs `program`. If that fails, says why and returns a shell's status.
    pub fn launch(&mut self, program: &OsStr) -> Option<u8> {
        self.go();
        Some(cannot_run(program, &self.started().err()?))
    }

    fn receive(&mut self) -> io::Result<i32> {
        let mut bytes = [0; 4];
        self.channel.read_exact(&mut bytes).map(|()| i32::from_ne_bytes(bytes))
    }

    /// Tells it to start the job.
    pub fn go(&mut self) {
        // If it has died, `started` says so.
        let _ = self.channel.write_all(&[GO]);
    }

    /// Waits for the job to start.
    pub fn started(&mut self) -> io::Result<()> {
        match self.receive()? {
            errno @ ..0 => return Err(io::Error::from_raw_os_error(-errno)),
            pid => self.job = Some(Pid::from_raw(pid)),
        }
        Ok(())
    }

    /// The job's state. `None` once it has been reaped, whoever has its PID now.
    fn state(&self) -> Option<char> {
        let stat = procfs::process::Process::new(self.job?.as_raw()).ok()?.stat().ok()?;
        (stat.ppid == self.pid()).then_some(stat.state)
    }

    pub fn is_stopped(&self) -> bool {
        self.state() == Some('T')
    }

    /// Signals the job: its process group, if it has its own.
    pub fn signal(&self, signal: Signal) {
        if let Some(job) = self.job.filter(|_| self.state().is_some()) {
            // It may have just ended.
            let _ = if self.in_foreground { kill(job, signal) } else { killpg(job, signal) };
        }
    }

    /// Tells the keeper that the user has suspended the job, or resumed it.
    pub fn set_suspended(&mut self, suspended: bool) {
        let _ = self.channel.write_all(&[if suspended { SUSPENDED } else { RESUMED }]);
    }

    /// Waits for the job to end, or to be stopped by the terminal or by itself. There is news
    /// once this keeper is readable.
    pub fn status(&mut self) -> anyhow::Result<ExitStatus> {
        let status = self.receive();
        Ok(ExitStatus::from_raw(
            status.context("the job's keeper was killed, so its status is lost")?,
        ))
    }

    /// Collects the keeper if it has ended. It stays for as long as the job has descendants.
    pub fn is_gone(&mut self) -> bool {
        !matches!(self.child.try_wait(), Ok(None))
    }
}

impl AsFd for Keeper {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

fn start(args: &KeeperArgs) -> io::Result<i32> {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]).process_group(args.process_group);
    // SAFETY: between fork and exec this only calls pthread_sigmask, which is async-signal-safe.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
    Ok(command.spawn()?.id() as i32)
}

/// The keeper's process.
pub fn main(args: &KeeperArgs) -> anyhow::Result<()> {
    // SAFETY: the launcher left this descriptor open for us, and nothing else here owns it.
    let mut channel = unsafe { UnixStream::from_raw_fd(args.channel) };
    fcntl_setfd(&channel, FdFlags::CLOEXEC)?;
    set_child_subreaper(Some(getpid()))?;
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us the job's status.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    RELAYED.into_iter().collect::<SigSet>().thread_block()?;
    let children = Signals::catch(&[Signal::SIGCHLD])?;
    let mut order = [0];
    if channel.read(&mut order)? == 0 {
        return Ok(());
    }
    let job = start(args).unwrap_or_else(|error| -error.raw_os_error().unwrap_or(libc::EINVAL));
    // From here on the launcher may die, and the job must not notice.
    let _ = channel.write_all(&job.to_ne_bytes());
    // Whoever reads the job's output waits for every copy of the pipe to close.
    let null = std::fs::File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)
        .and(rustix::stdio::dup2_stdout(&null))
        .and(rustix::stdio::dup2_stderr(&null))?;

    let group = Pid::from_raw(if args.process_group == 0 { job } else { args.process_group });
    let mut leader = Process::open(getsid(None)?.as_raw()).ok();
    let mut launcher = Some(channel);
    let mut suspended = false;
    loop {
        while children.take().is_some() {}
        loop {
            match (
                rustix::process::wait(WaitOptions::NOHANG | WaitOptions::UNTRACED),
                &mut launcher,
            ) {
                // That is how the daemon pauses it.
                (Ok(Some((_, status))), _) if status.stopping_signal() == Some(libc::SIGSTOP) => {}
                (Ok(Some((pid, status))), Some(channel)) if pid.as_raw_pid() == job => {
                    let _ = channel.write_all(&status.as_raw().to_ne_bytes());
                }
                (Ok(None), _) => break,
                (Err(Errno::CHILD), _) => return Ok(()),
                _ => {}
            }
        }
        let watched = [launcher.as_ref().map(AsFd::as_fd), leader.as_ref().map(AsFd::as_fd)];
        let ready = children.wait(&watched.into_iter().flatten().collect::<Vec<_>>(), None)?;
        // Since the job's group is never orphaned, the kernel will not wake a job that the user
        // suspended and can no longer resume. That falls to us.
        if let Some(channel) = launcher.as_mut().filter(|_| ready[0]) {
            if channel.read(&mut order).is_ok_and(|bytes| bytes == 1) {
                suspended = order == [SUSPENDED];
                continue;
            }
            launcher = None;
        } else if leader.as_ref().is_some_and(|_| ready.last() == Some(&true)) {
            leader = None;
            if suspended {
                let _ = killpg(group, Signal::SIGHUP);
            }
        } else {
            continue;
        }
        if std::mem::take(&mut suspended) {
            let _ = killpg(group, Signal::SIGCONT);
        }
    }
}
