//! Lifts the stops that we have caused, and leaves other people's in place.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::procfs::process::Process;
use crate::procfs::procs::{Procs, Status};

/// Lifts a stop of ours, and returns whether it did.
///
/// A stop signal sent to a stopped process stays pending, and SIGCONT would discard it. So a
/// pending one is somebody else's, and must still take effect.
pub(crate) fn lift(procs: &Procs, process: &Process) -> io::Result<bool> {
    let status = procs.status(process.pid()).unwrap_or_default();
    if has_second_stop(&status) {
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

fn has_second_stop(status: &Status) -> bool {
    status.is_stopped() && status.is_pending(Signal::STOP)
}

/// Whether someone else has stopped it too, so that [`lift`] would leave it stopped.
pub(crate) fn is_held_by_another(procs: &Procs, pid: i32) -> bool {
    procs.status(pid).is_some_and(|status| has_second_stop(&status))
}

/// Resumes a wrapper, such as `su`, if it has stopped itself because its child did.
pub(crate) fn lift_echo(procs: &Procs, process: &Process) -> io::Result<bool> {
    let stopped = procs.status(process.pid()).is_some_and(|status| status.is_stopped());
    if stopped {
        process.signal(Signal::CONT)?;
    }
    Ok(stopped)
}

/// Whether a stopped parent has yet to hear that a child has stopped.
pub(crate) fn has_notice(procs: &Procs, pid: i32) -> bool {
    procs.status(pid).is_some_and(|status| status.is_pending(Signal::CHILD))
}

/// Looks after a resumed parent that may know of a child's stop. It may answer by stopping itself,
/// though the child runs again, and is then resumed. Returns whether it did so, or `None` if it is
/// still too busy to tell after `patience`.
pub(crate) fn lift_late_echo(
    procs: &Procs,
    parent: &Process,
    patience: Duration,
) -> io::Result<Option<bool>> {
    let (began, state) = (Instant::now(), |pid| procs.status(pid).map(|status| status.state));
    loop {
        match state(parent.pid()) {
            Some('T') => {
                // Someone who stops a whole job stops the children too.
                let children = procs.children(parent.pid());
                let is_alone = children.iter().any(|child| state(*child) != Some('T'));
                return Ok(Some((is_alone || children.is_empty()) && lift_echo(procs, parent)?));
            }
            Some('R' | 'D') if began.elapsed() >= patience => return Ok(None),
            Some('R' | 'D') => std::thread::sleep(Duration::from_micros(100)),
            _ => return Ok(Some(false)),
        }
    }
}
