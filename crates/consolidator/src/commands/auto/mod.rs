//! `auto`: has the daemon look for gangs among the caller's processes for as long as it runs, and says what
//! is done. With `--dry-run` it needs no daemon, and only reports.

mod advice;
mod survey;

use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Context;
use api::base::signals::Signals;
use api::base::{bad, print, tame_line, warn};
use api::client::{Client, render};
use api::protocol::{Report, Request};
use nix::sys::signal::Signal;
use scheduler::report::Phase;

use crate::commands::args::AutoArgs;
use advice::LoneGangs;

/// How often the daemon is asked for news while it holds gangs, and while it holds none.
const BUSY_POLL: Duration = Duration::from_millis(250);
const IDLE_POLL: Duration = Duration::from_secs(1);

/// What has been decided for the gangs, once it has been.
fn decision(report: &Report) -> Option<String> {
    let is_decided = report.status.phase == Phase::Enforcing || report.status.schedule.len() > 1;
    let contend = report.gangs.iter().any(|gang| gang.group.status.exempt.is_none());
    (is_decided && contend).then(|| match &report.turns()[..] {
        [] | [_] => report.status.reason.clone(),
        turns => format!("taking turns: {}", render::schedule(turns)),
    })
}

pub fn main(args: &AutoArgs) -> anyhow::Result<()> {
    let open = |pid| {
        host::Process::open(pid).map_err(|_| bad(format!("--below: there is no process {pid}")))
    };
    let below = args.below.map(open).transpose()?;
    if args.dry_run {
        return survey::main(args);
    }
    let (mut client, lone) = (Client::shared()?, LoneGangs::new(args.below)?);
    let signals = Signals::catch(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP])?;
    client
        .ask::<Vec<String>>(Request::Auto { below: args.below, gate: args.gate })?
        .into_iter()
        .for_each(warn);
    let whose =
        args.below.map_or("among your processes".into(), |pid| format!("below process {pid}"));
    print(format!("looking for gangs {whose}; Ctrl-C lets them all go"))?;
    if let Err(error) = follow(&mut client, &signals, below.as_ref(), lone) {
        // Its guardian may have been killed with it.
        client.clear_up();
        return Err(error).context("the gangs run on under plain Linux");
    }
    Ok(())
}

/// Returns when we are told to end, or `below` has ended.
fn follow(
    client: &mut Client,
    signals: &Signals,
    below: Option<&host::Process>,
    mut lone: LoneGangs,
) -> anyhow::Result<()> {
    let (mut has_gangs, mut said, mut is_last) = (false, None, false);
    loop {
        let news: Vec<String> = client.ask(Request::News)?;
        news.iter().try_for_each(|line| print(tame_line(line)))?;
        if is_last {
            return Ok(());
        }
        if has_gangs || !news.is_empty() {
            let report: Report = client.ask(Request::Status)?;
            has_gangs = !report.gangs.is_empty();
            if let Some(line) = decision(&report).filter(|line| said.as_ref() != Some(line)) {
                print(tame_line(said.insert(line)))?;
            }
        }
        (!has_gangs).then(|| lone.look()).flatten().into_iter().try_for_each(print)?;
        let watched: Vec<_> =
            below.iter().map(|process| process.as_fd()).chain([client.as_fd()]).collect();
        let ready = signals.wait(&watched, Some(if has_gangs { BUSY_POLL } else { IDLE_POLL }))?;
        is_last = signals.take().is_some() || below.is_some() && ready[0];
    }
}
