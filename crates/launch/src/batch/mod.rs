//! A batch: starts shell commands as groups when there is room, passes the terminal's signals on to
//! them, and waits for them.

mod advice;
pub mod daemon_client;
pub mod demand;
pub mod event_loop;
mod helpers;
mod intake;
mod memory;
mod output;
mod pace;
mod peers;
mod progress;
mod resume;
mod share;
mod shares;
mod starter;
pub mod summary;
pub mod tally;
mod treatment;
pub mod worker;

use std::io::{IsTerminal, Write};
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use anyhow::Context;
use api::base::signals::{RELAYED, Signals};
use api::base::{bad, runtime, tame};
use api::client::rivals;
use api::config::flags::DaemonOptions;
use api::formats::results::Results;
use nix::sys::signal::{SigHandler, Signal};

use crate::jobs::args::{MOST_AT_ONCE, RunArgs};
use crate::jobs::list::{Jobs, WINDOW};
use crate::jobs::shell::Shell;
use crate::jobs::{self, Job, Piped};
use daemon_client::DaemonClient;
use event_loop::Batch;
use helpers::Helpers;
use intake::Intake;
use output::Output;
use resume::Placer;
use starter::Starter;
use summary::Summary;

fn prepare(args: &RunArgs) -> anyhow::Result<(Shell, Jobs, Option<Piped>)> {
    if args.timeout.is_some_and(|limit| limit.is_zero()) {
        return Err(bad("--timeout is 0, which would end every job at once"));
    }
    let shell = Shell::choose(args.shell.as_deref())?;
    let (jobs, piped) = jobs::list(args, shell.is_like_sh())?;
    Ok((shell, jobs, piped))
}

/// Prints what would be run, and changes nothing.
pub fn print_commands(args: &RunArgs) -> anyhow::Result<()> {
    let (_, mut jobs, mut piped) = prepare(args)?;
    let mut placer = args.results.as_deref().map(|dir| Placer::new(dir, args.resume));
    let mut out = std::io::stdout().lock();
    let is_terminal = out.is_terminal();
    // Returns whether the reader is still there.
    let mut print = |job: &mut Job| {
        placer.iter_mut().try_for_each(|placer| placer.place(job))?;
        let line = if is_terminal { tame(&job.text()).into() } else { job.command.clone() };
        match job
            .outcome
            .map_or_else(|| out.write_all(&[line.as_bytes(), b"\n"].concat()), |_| Ok(()))
        {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => Ok(false),
            printed => printed.map(|()| true).context("cannot print the commands"),
        }
    };
    let mut is_read = true;
    for job in jobs.iter_mut() {
        is_read = is_read && print(job)?;
    }
    let mut place = jobs.len();
    while let Some(rest) = piped.as_mut().filter(|_| is_read)
        && let Some(mut job) = rest.next(args, place, true)?
    {
        (is_read, place) = (print(&mut job)?, place + 1);
    }
    placer.iter_mut().for_each(Placer::warn);
    Ok(())
}

/// Runs the jobs to their end.
pub fn execute(args: &RunArgs) -> anyhow::Result<Summary> {
    let (shell, mut jobs, piped) = prepare(args)?;
    if jobs.is_empty() {
        return Ok(Summary::new(args));
    }
    let most = if piped.is_some() { WINDOW } else { jobs.len() };
    jobs.spare_names.extend((jobs.len() + 1..=most).map(|number| format!("job{number}")));
    let at_once = usize::from(args.jobs.unwrap_or(MOST_AT_ONCE)).min(most);
    let is_private = args.daemon != DaemonOptions::default();
    let dir = if is_private { runtime::private_dir() } else { runtime::shared_dir() };
    let (variables, fits) = (args.fitting.variables(&dir)?, args.fitting.fits()?);
    let config = is_private
        .then(|| daemon_client::private_config(&args.daemon, &jobs, at_once))
        .transpose()?;
    // A success of another run's is as good as ours, unless it is older than the one that we were asked for.
    let counts_from = if args.resume { SystemTime::UNIX_EPOCH } else { SystemTime::now() };
    let open = |dir| anyhow::Ok((Results::open(dir)?, Placer::new(dir, args.resume)));
    let mut intake = Intake {
        args,
        piped,
        counts_from,
        results: args.results.as_deref().map(open).transpose()?,
    };
    intake.place(jobs.iter_mut())?;
    let daemon = DaemonClient::open(config.as_ref(), &mut jobs)?;
    intake.enter(jobs.iter())?;
    // SAFETY: this installs no handler. Left ignored, SIGCHLD would cost us what our children used.
    unsafe { nix::sys::signal::signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    let signals = Signals::catch(&[&RELAYED[..], &[Signal::SIGCHLD, Signal::SIGWINCH]].concat())?;
    daemon.client.iter().filter(|_| args.urgent).for_each(|client| rivals::watch(&client.dir));
    let output = Output::open(args, at_once)
        .context("cannot start the process that carries the jobs' output")?;
    let helpers = Helpers::start(args, &shell, &output)?;
    let mut starter = Starter::new(args, shell, variables, fits, output, &jobs, at_once);
    starter.counts_from = counts_from;
    Batch::new(intake, jobs, starter, daemon, helpers).run(&signals)
}
