//! A batch: starts shell commands as groups when there is room, passes the terminal's signals on to
//! them, and waits for them.

mod advice;
pub mod daemon_client;
pub mod demand;
pub mod event_loop;
mod memory;
mod output;
mod pace;
mod progress;
mod resume;
mod share;
mod shares;
mod starter;
pub mod summary;
mod treatment;
pub mod worker;

use std::io::{IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::Context;
use api::base::signals::{RELAYED, Signals};
use api::base::{bad, runtime, tame};
use api::client::rivals;
use api::config::flags::DaemonOptions;
use api::formats::results::Results;
use nix::sys::signal::{SigHandler, Signal};

use crate::jobs::args::{MOST_AT_ONCE, RunArgs};
use crate::jobs::shell::Shell;
use crate::jobs::{self, Job};
use daemon_client::DaemonClient;
use event_loop::Batch;
use output::Output;
use starter::Starter;
use summary::Summary;

fn prepare(args: &RunArgs) -> anyhow::Result<(Shell, Vec<Job>)> {
    if args.timeout.is_some_and(|limit| limit.is_zero()) {
        return Err(bad("--timeout is 0, which would end every job at once"));
    }
    let shell = Shell::choose(args.shell.as_deref())?;
    let jobs = jobs::list(args, shell.is_like_sh())?;
    Ok((shell, jobs))
}

/// Prints what would be run, and changes nothing.
pub fn print_commands(args: &RunArgs) -> anyhow::Result<()> {
    let (_, mut jobs) = prepare(args)?;
    args.results.iter().try_for_each(|dir| resume::place(&mut jobs, dir, args.resume))?;
    let mut out = std::io::stdout().lock();
    let is_terminal = out.is_terminal();
    let printed =
        jobs.iter().filter(|job| job.outcome.is_none()).try_for_each(|job| match is_terminal {
            true => writeln!(out, "{}", tame(&job.text())),
            false => out.write_all(&[job.command.as_bytes(), b"\n"].concat()),
        });
    match printed {
        Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(()),
        printed => printed.context("cannot print the commands"),
    }
}

/// Runs the jobs to their end.
pub fn execute(args: &RunArgs) -> anyhow::Result<Summary> {
    let (shell, mut jobs) = prepare(args)?;
    let at_once = usize::from(args.jobs.unwrap_or(MOST_AT_ONCE)).min(jobs.len());
    let is_private = args.daemon != DaemonOptions::default();
    let dir = if is_private { runtime::private_dir() } else { runtime::shared_dir() };
    let (variables, fits) = (args.fitting.variables(&dir)?, args.fitting.fits()?);
    let config = is_private
        .then(|| daemon_client::private_config(&args.daemon, &jobs, at_once))
        .transpose()?;
    let results = args.results.as_deref().map(Results::open).transpose()?;
    args.results.iter().try_for_each(|dir| resume::place(&mut jobs, dir, args.resume))?;
    let to_do: Vec<_> = jobs
        .iter()
        .filter(|job| job.outcome.is_none())
        .filter_map(|job| job.folder.clone())
        .collect();
    results.iter().for_each(|results| to_do.iter().for_each(|folder| results.await_stray(folder)));
    let daemon = DaemonClient::open(config.as_ref(), &mut jobs)?;
    if let Some(results) = results.as_ref().filter(|_| !args.resume) {
        to_do.iter().try_for_each(|folder| results.supersede(folder))?;
    }
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us what our children used.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let signals = Signals::catch(&[&RELAYED[..], &[Signal::SIGCHLD, Signal::SIGWINCH]].concat())?;
    daemon.client.iter().filter(|_| args.urgent).for_each(|client| rivals::watch(&client.dir));
    let output = Output::open(args, at_once)
        .context("cannot start the process that carries the jobs' output")?;
    let starter = Starter::new(args, shell, variables, fits, output, &jobs);
    Batch::new(args, jobs, starter, daemon).run(&signals)
}
