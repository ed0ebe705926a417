//! `exec`: runs one command in a group, and stands in for it towards the shell.
//!
//! The command shares our process group, so the terminal's input and signals reach it directly.
//! The shell waits for us, and we are never paused, so it never sees a slot switch.

use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::control;
use crate::cli::ExecArgs;
use crate::keeper::Keeper;
use crate::output::warn;
use crate::protocol::{Registration, Request};
use crate::signals::{RELAYED, Received, Signals, shell_code, succumb};

pub fn main(args: &ExecArgs) -> anyhow::Result<u8> {
    let registration = control::registration(&args.group)?;
    let mut keeper = Keeper::spawn(&args.command, true)?;
    let mut client =
        control::submit(Registration { pids: vec![keeper.pid()], keepers: true, ..registration })
            .inspect_err(|error| warn(format!("{error:#}; running the command unscheduled")))
            .ok();
    let mut hold = |held| {
        // Without a daemon nothing is paused, so there is nothing to hold.
        let request = Request::Hold { names: vec![args.group.name.clone()], held };
        let _ = client.as_mut().map(|client| client.ask::<()>(request));
    };
    let signals = Signals::catch(&RELAYED)?;
    if let Err(error) = keeper.go() {
        warn(format!("cannot run {}: {error}", args.command[0].display()));
        return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 });
    }
    while !signals.wait(&[keeper.as_fd()], None)?[0] {
        let Some(Received { signal, from_terminal }) = signals.take() else { continue };
        hold(true);
        if signal == Signal::SIGTSTP {
            // Sent again even if the terminal sent it: a SIGCONT of ours may have discarded that.
            keeper.set_suspended(true);
            keeper.signal(signal);
            succumb(signal);
            keeper.signal(Signal::SIGCONT);
            keeper.set_suspended(false);
        } else if !from_terminal || signal == Signal::SIGHUP {
            // The kernel sends SIGHUP to a session leader alone, and that may be us.
            keeper.signal(signal);
        }
        hold(false);
    }
    let status = keeper.status()?;
    if let Some(signal) = status.signal().and_then(|signal| Signal::try_from(signal).ok()) {
        // Die as it did, but leave no core file of our own.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        succumb(signal);
    }
    Ok(shell_code(status))
}
