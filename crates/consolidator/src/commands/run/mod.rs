//! `run`: starts shell commands as groups when there is room, passes the terminal's signals on to
//! them, and waits for them.

mod advice;
mod appetite;
pub mod args;
mod batch;
mod braces;
mod jobs;
mod lane;
mod liaison;
mod memory;
mod output;
mod pace;
mod parallel;
mod piped;
mod progress;
mod quoting;
mod resume;
mod share;
mod shares;
mod shell;
mod starter;
pub mod summary;
mod template;
pub mod words;

use std::io::{IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;

use anyhow::Context;
use nix::sys::signal::{SigHandler, Signal};

use crate::base::input::bad;
use crate::base::output::{say, tame};
use crate::base::runtime;
use crate::base::signals::{RELAYED, Signals, succumb};
use crate::base::sink::{PUBLIC, Sink};
use crate::client::rivals;
use crate::formats::flags::DaemonOptions;
use crate::formats::results::Results;
use args::{MOST_AT_ONCE, RunArgs};
use batch::Batch;
use jobs::Job;
use liaison::Liaison;
use output::Output;
use shell::Shell;
use starter::Starter;
use summary::{Stop, Summary};

pub fn main(args: &RunArgs) -> anyhow::Result<u8> {
    if args.dry_run {
        return print_commands(args).map(|()| 0);
    }
    let file =
        args.summary.as_deref().map(|path| Sink::open(path, "summary", PUBLIC)).transpose()?;
    let page = args.report.as_deref().map(|path| Sink::open(path, "report", PUBLIC)).transpose()?;
    let summary = execute(args)?;
    say(summary.text());
    if let Some(file) = file {
        file.write(&format!("{:#}", summary.json()?)).context("cannot write the summary")?;
    }
    if let Some(file) = page {
        file.write(&summary.page()?).context("cannot write the report")?;
    }
    if summary.stop == Some(Stop::Signal(Signal::SIGINT)) && summary.exit_code() != 0 {
        // A shell abandons its script only if the command died of the interrupt.
        succumb(Signal::SIGINT);
    }
    Ok(summary.exit_code())
}

fn prepare(args: &RunArgs) -> anyhow::Result<(Shell, Vec<Job>)> {
    if args.timeout.is_some_and(|limit| limit.is_zero()) {
        return Err(bad("--timeout is 0, which would end every job at once"));
    }
    let shell = Shell::choose(args.shell.as_deref())?;
    let jobs = jobs::list(args, shell.is_like_sh())?;
    Ok((shell, jobs))
}

/// Prints what would be run, and changes nothing.
fn print_commands(args: &RunArgs) -> anyhow::Result<()> {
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
    let daemon = if is_private { runtime::private_dir() } else { runtime::shared_dir() };
    let (variables, fits) = (args.fitting.variables(&daemon)?, args.fitting.fits()?);
    let config =
        is_private.then(|| liaison::private_config(&args.daemon, &jobs, at_once)).transpose()?;
    let results = args.results.as_deref().map(Results::open).transpose()?;
    args.results.iter().try_for_each(|dir| resume::place(&mut jobs, dir, args.resume))?;
    let to_do: Vec<_> = jobs
        .iter()
        .filter(|job| job.outcome.is_none())
        .filter_map(|job| job.folder.clone())
        .collect();
    results.iter().for_each(|results| to_do.iter().for_each(|folder| results.await_stray(folder)));
    let liaison = Liaison::open(config.as_ref(), &mut jobs)?;
    if let Some(results) = results.as_ref().filter(|_| !args.resume) {
        to_do.iter().try_for_each(|folder| results.supersede(folder))?;
    }
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us what our children used.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let signals = Signals::catch(&[&RELAYED[..], &[Signal::SIGCHLD, Signal::SIGWINCH]].concat())?;
    liaison.client.iter().filter(|_| args.urgent).for_each(|client| rivals::watch(&client.dir));
    let output = Output::open(args, at_once)
        .context("cannot start the process that carries the jobs' output")?;
    let starter = Starter::new(args, shell, variables, fits, output, &jobs);
    Batch::new(args, jobs, starter, liaison).run(&signals)
}
