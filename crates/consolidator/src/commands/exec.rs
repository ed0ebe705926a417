//! `exec`: runs one command in a group, and stands in for it towards the shell.
//!
//! The command shares our process group, so the terminal's input and signals reach it directly.
//! The shell waits for us, and we are never paused, so it never sees a slot switch.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;

use nix::sys::signal::Signal;
use rustix::process::{Resource, Rlimit, setrlimit};

use super::args::ExecArgs;
use super::control;
use crate::base::input::bad;
use crate::base::output::warn;
use crate::base::signals::{RELAYED, Signals, shell_code, succumb};
use crate::client::connection::Client;
use crate::helpers::keeper::Keeper;
use crate::helpers::witness::Witness;
use crate::protocol::messages::{Registration, Request};

/// The controls are a thread's, so one of its own sets them, and a daemon that we start has none.
fn spawn(args: &ExecArgs) -> anyhow::Result<Keeper> {
    let start = || {
        for mitigation in args.mitigate.iter().filter(|mitigation| !mitigation.is_needless()) {
            mitigation.switch_on().map_err(|error| {
                bad(format!("cannot mitigate {mitigation:?}: {error}; the kernel must be booted with its prctl mode"))
            })?;
        }
        Keeper::spawn(&args.command, true)
    };
    match args.mitigate[..] {
        [] => start(),
        _ => std::thread::scope(|scope| scope.spawn(start).join())
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
    }
}

pub fn main(args: &ExecArgs) -> anyhow::Result<u8> {
    let registration = control::registration(&args.group)?;
    let mut keeper = spawn(args)?.in_scope();
    let secure = registration.secure.is_some_and(|level| level != engine::Secure::Off);
    let registered = control::submit(Request::Register(Registration {
        pids: vec![keeper.pid()],
        keepers: true,
        ..registration
    }));
    let mut client = match registered {
        // To run it anyway would put it beside those that it must be kept from.
        Err(error) if secure => return Err(error),
        other => other
            .inspect_err(|error| warn(format!("{error:#}; running the command unscheduled")))
            .ok(),
    };
    let dir = client.as_ref().map(|client| client.dir.clone());
    let signals = Signals::catch(&RELAYED)?;
    let mut witness = Witness::spawn().ok();
    if let Some(failure) = keeper.launch(&args.command[0]) {
        return Ok(failure);
    }
    let status = loop {
        let watched: Vec<_> =
            [keeper.as_fd()].into_iter().chain(client.as_ref().map(AsFd::as_fd)).collect();
        let ready = signals.wait(&watched, None)?;
        let signal = match signals.take() {
            Some(signal) => signal,
            None if ready[0] => match keeper.status()? {
                status if status.stopped_signal().is_none() => break status,
                // It has suspended itself, so the shell must get its terminal back.
                status if status.stopped_signal() == Some(libc::SIGTSTP) && keeper.is_stopped() => {
                    Signal::SIGTSTP
                }
                _ => continue,
            },
            None => {
                // A daemon says nothing unasked, so it has gone, and perhaps its guardian with it.
                client.take_if(|_| ready[1]).into_iter().for_each(Client::clear_up);
                continue;
            }
        };
        // A daemon that has been restarted has the group again.
        client = client.or_else(|| Client::connect(dir.as_ref()?).ok());
        let mut hold = |held| {
            let request = Request::Hold { names: vec![args.group.name.clone()], held };
            // Without a daemon nothing is paused, so there is nothing to hold.
            let _ = client.as_mut().map(|client| client.ask::<()>(request));
        };
        hold(true);
        if signal == Signal::SIGTSTP {
            // Sent again even if the terminal sent it: a SIGCONT of ours may have discarded that.
            keeper.set_suspended(true);
            keeper.signal(signal);
            succumb(signal);
            keeper.signal(Signal::SIGCONT);
            keeper.set_suspended(false);
        } else if !witness.as_mut().is_some_and(|witness| witness.saw(signal)) {
            keeper.signal(signal);
        }
        hold(false);
    };
    if let Some(signal) = status.signal().and_then(|signal| Signal::try_from(signal).ok()) {
        // Die as it did, but leave no core file of our own.
        setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) })?;
        succumb(signal);
    }
    Ok(shell_code(status))
}
