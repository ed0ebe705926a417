//! `compare`: times a command, or a batch, in each of several [`Way`]s, and says which to use.
//!
//! The [`Contest`] holds the times, and decides what runs next and who has won. Each run is made by a
//! [`Runner`], under a warden as an experiment's trials are. The [`Comparison`] is what is reported.

mod contest;
mod outcome;
mod runner;
mod ways;

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Context;
use api::base::signals::succumb;
use api::base::sink::{PUBLIC, Sink};
use api::base::{Format, bad, print_report, say};
use indicatif::{ProgressBar, ProgressStyle};
use nix::sys::signal::Signal;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_pcg::Pcg64;

use crate::runner::Interrupted;
use contest::{Contest, Timing};
pub use outcome::{Comparison, WayResult};
use runner::Runner;
use ways::Way;

/// Without `--time`, it takes at most this long, or as long as so many runs if that is more.
const USUAL_TIME: Duration = Duration::from_secs(45);
const USUAL_RUNS: u32 = 14;

#[derive(clap::Args, Default)]
#[command(after_help = "The ways for a command: plain, fit, one-thread and calm.\n\
    The ways for a batch: plain (a shell's &), loop, run and fit (run --fit).\n\
    The command runs many times, and a slow run is ended early. It must be safe to repeat.")]
pub struct CompareArgs {
    /// Each argument is a shell command, and they are the jobs of one batch
    #[arg(long)]
    pub batch: bool,
    /// Stop after about this long, such as 2m [default: 45s, or 14 runs if that is longer]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub time: Option<Duration>,
    /// Leave these ways out
    #[arg(long, value_name = "WAY,..", value_delimiter = ',')]
    pub skip: Vec<String>,
    /// Write a page with a plot of the times to this file, as HTML
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// The command and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

pub fn main(args: &CompareArgs) -> anyhow::Result<u8> {
    let page = args.report.as_deref().map(|path| Sink::open(path, "report", PUBLIC)).transpose()?;
    let comparison = compare(args)?;
    print_report(Format { json: args.json }, &comparison, Comparison::text)?;
    if let Some(page) = page {
        page.write(&comparison.page()?).context("cannot write the report")?;
    }
    Ok(comparison.exit_code())
}

/// If a signal ends it, the comparison is of the runs until then.
pub fn compare(args: &CompareArgs) -> anyhow::Result<Comparison> {
    if args.time.is_some_and(|time| time.is_zero()) {
        return Err(bad("--time is 0, which leaves no time for a run"));
    }
    let ways = ways::list(args.batch, &args.command, &args.skip)?;
    let names = Vec::from_iter(ways.iter().map(|way| way.name));
    say(format!(
        "This runs the {} repeatedly, in these ways: {}. A run that is far too slow is ended early.",
        if args.batch { "batch" } else { "command" },
        names.join(", ")
    ));
    let bar =
        ProgressBar::new_spinner().with_style(ProgressStyle::with_template("{elapsed} {msg}")?);
    let mut session = Session {
        runner: Runner::new(args.batch, bar.clone())?,
        contest: Contest::new(ways.len()),
        began: Instant::now(),
        ways: &ways,
    };
    let ended = session.run(args.time);
    bar.finish_and_clear();
    let interrupted = ended.err().map(anyhow::Error::downcast::<Interrupted>).transpose()?;
    let Session { runner, contest, began, .. } = session;
    Ok(Comparison::of(&ways, &contest, began.elapsed(), runner.is_cut, interrupted.map(|it| it.0)))
}

impl Comparison {
    /// After Ctrl-C it does not return, since a shell abandons its script only if the command died of that.
    pub fn exit_code(&self) -> u8 {
        self.interrupted.filter(|signal| *signal == Signal::SIGINT).into_iter().for_each(succumb);
        self.interrupted.map_or(0, |signal| 128 + signal as u8)
    }
}

struct Session<'a> {
    ways: &'a [Way],
    runner: Runner,
    contest: Contest,
    began: Instant,
}

impl Session<'_> {
    fn run(&mut self, time: Option<Duration>) -> anyhow::Result<()> {
        // The first run fills the caches, and bounds the others. So it is in a way that does not collapse.
        let safest = self.ways.iter().position(|way| way.is_safe).unwrap_or_default();
        let first = self.runner.run(&self.ways[safest], time)?;
        self.runner.tell(format!("warming up: {} {first}", self.ways[safest].name));
        self.contest.warm_up = Some((safest, first));
        let mut random = Pcg64::seed_from_u64(std::process::id().into());
        let mut has_time = !first.is_cut();
        while has_time && !self.contest.is_settled() {
            let mut order = self.contest.next_round();
            order.shuffle(&mut random);
            has_time = self.round(&order, time)?;
        }
        // What the command writes is then whole, whatever an earlier run was in the middle of.
        if let Some(way) = self.contest.leader().filter(|_| self.runner.is_cut) {
            self.runner.run(&self.ways[way], None)?;
        } else if self.runner.is_cut && !first.is_cut() {
            self.runner.run(&self.ways[safest], None)?;
        }
        Ok(())
    }

    /// Returns whether there was time for all of it.
    fn round(&mut self, order: &[usize], time: Option<Duration>) -> anyhow::Result<bool> {
        let mut ran: Vec<(usize, Timing)> = Vec::new();
        self.contest.rounds += 1;
        for &way in order {
            let usual =
                USUAL_TIME.max(Duration::from_secs_f64(self.contest.best_seconds()) * USUAL_RUNS);
            if self.began.elapsed() + self.contest.expected(way) > time.unwrap_or(usual) {
                break;
            }
            let timing = self.runner.run(&self.ways[way], Some(self.contest.limit()))?;
            self.contest.record(way, timing);
            ran.push((way, timing));
        }
        let each = ran.iter().map(|(way, timing)| format!("{} {timing}", self.ways[*way].name));
        if !ran.is_empty() {
            self.runner.tell(format!(
                "round {}: {}",
                self.contest.rounds,
                Vec::from_iter(each).join(", ")
            ));
        }
        Ok(ran.len() == order.len())
    }
}
