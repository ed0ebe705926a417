//! Lifts the stops that we have caused, and leaves other people's in place.

use std::io;

use rustix::process::Signal;

use crate::read::process::Process;
use crate::read::procs::Procs;

/// Lifts a stop of ours, and returns whether it did.
///
/// A stop signal sent to a stopped process stays pending, and SIGCONT would discard it. So a
/// pending one is somebody else's, and must still take effect.
pub(crate) fn lift(procs: &Procs, process: &Process) -> io::Result<bool> {
    let status = procs.status(process.pid()).unwrap_or_default();
    if status.is_stopped() && status.is_pending(Signal::STOP) {
        return Ok(false);
    }
    match process.signal(Signal::CONT) {
        // It has changed user, so our SIGSTOP was refused too.
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && !status.is_stopped() => {
            return Ok(false);
        }
        sent => sent?,
    }
    if status.is_pending(Signal::TSTP) {
        process.signal(Signal::TSTP)?;
    }
    Ok(true)
}

/// Resumes a wrapper, such as `su`, if it has stopped itself because its child did.
pub(crate) fn lift_echo(procs: &Procs, process: &Process) -> io::Result<bool> {
    let stopped = procs.status(process.pid()).is_some_and(|status| status.is_stopped());
    if stopped {
        process.signal(Signal::CONT)?;
    }
    Ok(stopped)
}
