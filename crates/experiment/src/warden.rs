//! The warden: the parent of each workload. Unlike a job, a workload must not outlive its
//! launcher, so this ends all its descendants when told to, when its own child ends, or when the
//! launcher dies.

use std::ffi::OsString;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Duration;

use anyhow::Context;
use api::base::proc_root;
use api::base::signals::{RELAYED, Signals, shell_code};
use host::Process;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use rustix::io::Errno;
use rustix::process::{
    WaitOptions, getpid, set_child_subreaper, set_parent_process_death_signal, wait,
};

/// The launcher sends this, and has the kernel send it should the launcher die.
pub const END: Signal = Signal::SIGUSR2;

fn end_descendants() {
    let us = std::process::id();
    loop {
        let others = host::descendants(proc_root(), &[us as i32]).into_iter().filter(|p| *p != us);
        for process in others.filter_map(|pid| Process::open(pid as i32).ok()) {
            let _ = process.signal(rustix::process::Signal::KILL);
        }
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some(_)) => {}
                Err(Errno::CHILD) => return,
                _ => break std::thread::sleep(Duration::from_millis(2)),
            }
        }
    }
}

pub fn main(command: &[OsString]) -> anyhow::Result<u8> {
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
    end_descendants();
    Ok(code.unwrap_or(0))
}
