//! One job as its keeper has it, from its start to its result.

use std::fs::File;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use api::formats::results::Cut;
use nix::sys::signal::{SigSet, Signal};

use super::attempt::Attempt;
use super::orphans::OrphanWait;
use super::wire::{Batch, Place, Task};
use crate::inherited;
use crate::relay::handle::Relay;

pub struct RunningJob {
    pub pid: i32,
    /// The process group that it began in.
    pub group: i32,
    /// `None` in the foreground.
    pub batch: Option<Batch>,
    /// The command's wait status, once it has ended.
    pub status: Option<i32>,
    pub orphan_wait: Option<OrphanWait>,
    /// The signal that it was last sent to end it, and why it was first sent one.
    pub ending: Option<(Signal, Cut)>,
    /// The processes that did not ignore that signal when it was sent.
    pub heard: Vec<i32>,
    pub attempt: Attempt,
    /// Tells a later `run` that this job is still writing its result.
    _claim: Option<[File; 2]>,
}

/// Sends a job's streams through the relay. Where both go to one place, they share a pipe, which keeps
/// their order.
fn connect(command: &mut Command, batch: &Batch, relay: &Relay, logs: &[File]) -> io::Result<()> {
    let [out, err] = &batch.routes;
    let is_shared =
        logs.is_empty() && out.as_ref().zip(err.as_ref()).is_some_and(|(a, b)| a.sink == b.sink);
    let routes = out.iter().chain(err.iter().filter(|_| !is_shared)).cloned().collect();
    let mut pipes = relay.open(routes, logs)?;
    if is_shared {
        pipes.push(pipes[0].try_clone()?);
    }
    err.iter().filter_map(|_| pipes.pop()).for_each(|pipe| _ = command.stderr(pipe));
    pipes.into_iter().for_each(|pipe| _ = command.stdout(pipe));
    Ok(())
}

impl RunningJob {
    pub fn start(task: Task, relay: Option<&Relay>) -> io::Result<Self> {
        let mut command = Command::new(&task.command[0]);
        command.args(&task.command[1..]);
        let (group, batch) = match task.place {
            Place::Foreground(group) => (group, None),
            Place::Batch(batch) => (0, Some(*batch)),
        };
        let entry = batch.as_ref().and_then(|batch| batch.entry.clone());
        let (claim, logs) = entry.as_ref().map(|entry| entry.begin()).transpose()?.unzip();
        match (&batch, relay) {
            (None, _) => inherited::pass_on(&mut command),
            (Some(batch), Some(relay)) => {
                connect(&mut command, batch, relay, logs.as_ref().map_or(&[], |logs| logs))?
            }
            (Some(_), None) => {}
        }
        command.envs(batch.iter().flat_map(|batch| batch.variables.clone()));
        let cpus = batch.as_ref().and_then(|batch| batch.cpus.as_ref()).map(host::affinity_mask);
        let prepare = move || {
            // A CPU may have been taken from us, and the job does better without a share than not at all.
            cpus.iter().for_each(|cpus| _ = rustix::thread::sched_setaffinity(None, cpus));
            Ok(SigSet::empty().thread_set_mask()?)
        };
        // SAFETY: between fork and exec this only makes system calls.
        unsafe { command.pre_exec(prepare) };
        let attempt = Attempt::begin(entry);
        let pid = command.process_group(group).spawn()?.id() as i32;
        attempt.entry.iter().for_each(|entry| entry.note_running(&[pid]));
        let group = if group == 0 { pid } else { group };
        let (status, orphan_wait, ending, heard) = Default::default();
        Ok(Self { pid, group, batch, status, orphan_wait, ending, heard, attempt, _claim: claim })
    }
}
