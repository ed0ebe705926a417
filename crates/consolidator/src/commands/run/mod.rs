//! `run`: starts shell commands as groups when there is room, passes the terminal's signals on to
//! them, and waits for them.

mod advice;
mod appetite;
pub mod args;
mod batch;
mod jobs;
mod lane;
mod liaison;
mod memory;
mod pace;
mod progress;
mod quoting;
mod shell;
mod starter;
pub mod summary;
mod template;

use anyhow::Context;
use nix::sys::signal::{SigHandler, Signal};

use crate::base::input::bad;
use crate::base::output::say;
use crate::base::signals::{RELAYED, Signals, succumb};
use crate::base::sink::{PUBLIC, Sink};
use crate::client::rivals;
use crate::formats::flags::DaemonOptions;
use crate::formats::results::Results;
use args::{MOST_AT_ONCE, RunArgs};
use batch::Batch;
use liaison::Liaison;
use shell::Shell;
use starter::Starter;
use summary::{Stop, Summary};

pub fn main(args: &RunArgs) -> anyhow::Result<u8> {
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

/// Runs the jobs to their end.
pub fn execute(args: &RunArgs) -> anyhow::Result<Summary> {
    if args.timeout.is_some_and(|limit| limit.is_zero()) {
        return Err(bad("--timeout is 0, which would end every job at once"));
    }
    let shell = Shell::choose(args.shell.as_deref())?;
    let mut jobs = jobs::list(args, shell.is_like_sh())?;
    let variables = args.fitting.variables()?;
    let at_once = usize::from(args.jobs.unwrap_or(MOST_AT_ONCE)).min(jobs.len());
    let is_private = args.daemon != DaemonOptions::default();
    let config =
        is_private.then(|| liaison::private_config(&args.daemon, &jobs, at_once)).transpose()?;
    let mut results = args.results.as_deref().map(Results::open).transpose()?;
    results.as_mut().map(|results| jobs::place(&mut jobs, results, args.resume)).transpose()?;
    let liaison = Liaison::open(config.as_ref(), &mut jobs)?;
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us what our children used.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let signals = Signals::catch(&[&RELAYED[..], &[Signal::SIGCHLD, Signal::SIGWINCH]].concat())?;
    liaison.client.iter().filter(|_| args.urgent).for_each(|client| rivals::watch(&client.dir));
    let starter = Starter::new(args, shell, variables, &jobs);
    Batch::new(args, jobs, starter, liaison).run(&signals)
}
