//! The warden: the parent of each workload. Unlike a job, a workload must not outlive its
//! launcher, so this ends all its descendants when told to, when its own child ends, or when the
//! launcher dies.

use std::ffi::{OsStr, OsString};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Context;
use api::base::signals::{RELAYED, Signals, shell_code};
use api::base::{ourselves, proc_root};
use host::Process;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use rustix::io::Errno;
use rustix::process::{
    Pid, WaitId, WaitIdOptions, WaitOptions, getpid, set_child_subreaper,
    set_parent_process_death_signal, wait, waitid,
};

/// The launcher sends this, and has the kernel send it should the launcher die.
const END: Signal = Signal::SIGUSR2;
/// How long a gentle warden gives its descendants to tidy up.
const GRACE: Duration = Duration::from_secs(3);

/// The command that starts a warden for this program. If it `is_gentle`, it asks them to end before it kills them.
pub(crate) fn command(argv: &[impl AsRef<OsStr>], is_gentle: bool) -> Command {
    let (mut command, us) = (ourselves("warden"), getpid());
    command.args(is_gentle.then_some("--gentle")).arg("--").args(argv).process_group(0);
    let follow_us = move || {
        set_parent_process_death_signal(rustix::process::Signal::from_named_raw(END as i32))?;
        if rustix::process::getppid() == Some(us) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: between fork and exec this only makes system calls.
    unsafe { command.pre_exec(follow_us) };
    command
}

/// A warden that has been started. Dropping it ends all that it looks after.
pub(crate) struct Warden(pub Child);

impl Warden {
    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    /// Has it ended, without waiting for that.
    pub fn dismiss(&self) {
        // It has not been reaped, so the PID is still its own.
        let _ = nix::sys::signal::kill(nix::unistd::Pid::from_raw(self.pid()), END);
    }

    /// Waits for its end, and does not reap it. The code is its program's.
    pub fn exit_code(&self) -> std::io::Result<u8> {
        let status = waitid(
            WaitId::Pid(Pid::from_child(&self.0)),
            WaitIdOptions::EXITED | WaitIdOptions::NOWAIT,
        )?;
        Ok(status.and_then(|status| status.exit_status()).map_or(1, |code| code as u8))
    }
}

impl Drop for Warden {
    fn drop(&mut self) {
        self.dismiss();
        // If it was killed, its descendants are left. Until it is reaped, their group is its own.
        let _ = self.exit_code();
        let _ = rustix::process::kill_process_group(
            Pid::from_child(&self.0),
            rustix::process::Signal::KILL,
        );
        let _ = self.0.wait();
    }
}

fn signal_descendants(signal: rustix::process::Signal) {
    let us = std::process::id();
    let others = host::descendants(proc_root(), &[us as i32]).into_iter().filter(|p| *p != us);
    others
        .filter_map(|pid| Process::open(pid as i32).ok())
        .for_each(|process| _ = process.signal(signal));
}

fn end_descendants(grace: Duration) {
    let (began, mut is_asked) = (Instant::now(), false);
    loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => continue,
            Err(Errno::CHILD) => return,
            _ if began.elapsed() >= grace => signal_descendants(rustix::process::Signal::KILL),
            _ if !std::mem::replace(&mut is_asked, true) => {
                signal_descendants(rustix::process::Signal::TERM)
            }
            _ => {}
        }
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub fn main(command: &[OsString], is_gentle: bool) -> anyhow::Result<u8> {
    // In the background, a workload that asked the terminal for a password would be stopped for good.
    if let Ok(terminal) = std::fs::File::open("/dev/tty") {
        // SAFETY: this request takes no argument.
        unsafe { libc::ioctl(terminal.as_raw_fd(), libc::TIOCNOTTY) };
    }
    set_child_subreaper(Some(getpid()))?;
    RELAYED.into_iter().collect::<SigSet>().thread_block()?;
    for signal in [END, Signal::SIGCHLD] {
        // SAFETY: this installs no handler. Left ignored, the signal would not be heard.
        unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) }?;
    }
    let signals = Signals::catch(&[END, Signal::SIGCHLD])?;
    // If memory runs out, the workload is what should go.
    let _ = std::fs::write(proc_root().join("self/oom_score_adj"), "1000");
    let mut child = Command::new(&command[0]);
    // A guest must end even if we are killed along with the launcher.
    let prepare = || {
        set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: between fork and exec this only makes system calls.
    unsafe { child.args(&command[1..]).pre_exec(prepare) };
    let child = child.spawn().with_context(|| format!("cannot run {}", command[0].display()))?.id();
    let mut code = None;
    while code.is_none() && signals.wait(&[], None).is_ok() && signals.take() != Some(END) {
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if pid.as_raw_pid() == child as i32 {
                code = Some(shell_code(ExitStatus::from_raw(status.as_raw())));
            }
        }
    }
    end_descendants(if is_gentle { GRACE } else { Duration::ZERO });
    Ok(code.unwrap_or(0))
}
