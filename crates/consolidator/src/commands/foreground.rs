//! Stands in for a job towards the shell.
//!
//! The job shares our process group, so the terminal's input and signals reach it directly. The
//! shell waits for us, and we are never paused, so it never sees a slot switch.

use std::ffi::OsStr;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::signal::Signal;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::base::signals::{RELAYED, Signals, shell_code, succumb};
use crate::client::connection::Client;
use crate::helpers::keeper::Keeper;
use crate::helpers::witness::Witness;
use crate::protocol::messages::Request;

/// Starts the job, which runs `program`, and passes signals on to it until it ends. `group` is its
/// daemon and its name there. Returns its status, or a shell's code if it could not be started.
pub fn attend(
    mut keeper: Keeper,
    program: &OsStr,
    group: Option<(Client, &str)>,
) -> anyhow::Result<Result<ExitStatus, u8>> {
    let (mut client, name) = group.map_or((None, ""), |(client, name)| (Some(client), name));
    let dir = client.as_ref().map(|client| client.dir.clone());
    let signals = Signals::catch(&RELAYED)?;
    let mut witness = Witness::spawn().ok();
    if let Some(failure) = keeper.launch(program) {
        return Ok(Err(failure));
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
            let request = Request::Hold { names: vec![name.to_owned()], held };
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
    Ok(Ok(status))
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
