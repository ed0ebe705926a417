//! `run`: runs a batch, and reports on it.

use anyhow::Context;
use api::base::say;
use api::base::signals::succumb;
use api::base::sink::{PUBLIC, Sink};
use experiment::report::{self, Ended};
use launch::batch::summary::{Stop, Summary};
use launch::batch::{execute, print_commands};
use launch::jobs::Job;
use launch::jobs::args::RunArgs;
use nix::sys::signal::Signal;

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
        file.write(&page_of(&summary)?).context("cannot write the report")?;
    }
    if summary.stop == Some(Stop::Signal(Signal::SIGINT)) && summary.exit_code() != 0 {
        // A shell abandons its script only if the command died of the interrupt.
        succumb(Signal::SIGINT);
    }
    Ok(summary.exit_code())
}

fn page_of(summary: &Summary) -> anyhow::Result<String> {
    let ended = |job: &Job| Ended {
        name: job.name().into(),
        command: job.text(),
        end: job.outcome.map(|end| (end.code, end.wall)),
    };
    let seen = summary.watcher.as_ref().and_then(|watcher| watcher.seen.as_ref());
    report::page_of_run(&summary.jobs.iter().map(ended).collect::<Vec<_>>(), summary.wall, seen)
}
