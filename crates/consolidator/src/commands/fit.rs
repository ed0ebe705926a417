//! `fit`: runs a command with its thread pools fitted to the CPUs that are free.
//!
//! The command takes this process's place, so its terminal, signals and exit status are its own.
//! Only with `--verbose` do we stay, to report at its end.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::Context;
use api::base::{Format, print, print_report, runtime, say, warn};
use fit::settings::{self, MOST_THREADS, Mode};
use launch::fitting::budget::{self, Variables};
use launch::fitting::census::{self, Census};
use launch::fitting::environment::{self, Purpose};
use launch::fitting::width_logs::{self, WidthHistory};
use launch::fitting::{last, verdict};
use launch::keeper::handle::{Keeper, cannot_run};
use launch::tree::Tree;
use launch::{foreground, inherited};
use nix::sys::signal::{SigSet, SigmaskHow};

/// `--verbose` counts busy threads this often, unless that would take over one part in `LOOK_COST` of the time.
const LOOK_EVERY: Duration = Duration::from_millis(100);
const LOOK_COST: u32 = 100;

#[derive(clap::Args)]
#[command(
    after_help = "A BLAS rounds differently with another number of threads, so the last digits of a result can \
    change from run to run. Use --threads for runs that must repeat exactly."
)]
pub struct FitArgs {
    /// At the end, say what was changed, and list each program with its widths and their reasons
    #[arg(short, long, conflicts_with = "env")]
    verbose: bool,
    /// Never change a width once it is set
    #[arg(long)]
    steady: bool,
    /// Give every pool this many threads, unless the program chooses
    #[arg(long, value_name = "N", conflicts_with = "steady")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_THREADS)))]
    threads: Option<u32>,
    /// Change no width, and only have waiting threads give up their CPU in a crowd
    #[arg(long, conflicts_with_all = ["steady", "threads", "verbose"])]
    calm: bool,
    /// Print the settings for a shell, as in: eval "$(consolidator fit --env)"
    #[arg(long, conflicts_with = "command")]
    env: bool,
    /// With --env, print JSON, as a notebook's kernel.json takes it
    #[arg(long, requires = "env", conflicts_with = "command")]
    json: bool,
    /// The command and its arguments
    #[arg(required_unless_present = "env", trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

pub fn main(args: &FitArgs) -> anyhow::Result<u8> {
    let mode = match args.threads {
        Some(threads) => Mode::Threads(threads),
        None if args.calm => Mode::Calm,
        None if args.steady => Mode::Steady,
        None => Mode::Follow,
    };
    let purpose = if args.json { Purpose::Saved } else { Purpose::Command };
    let variables = environment::variables(mode, purpose);
    if args.env {
        return print_settings(&variables?, args.json).map(|()| 0);
    }
    let variables = match variables {
        Ok(variables) => variables,
        // To run it anyway would give results that do not repeat.
        Err(error) if args.threads.is_some() => return Err(error),
        Err(error) => {
            args.verbose.then(|| warn(format!("{error:#}; running the command as it is")));
            Variables::new()
        }
    };
    (!args.calm).then(last::note_start);
    if args.verbose {
        return run_and_report(&args.command, variables);
    }
    let mut command = Command::new(&args.command[0]);
    inherited::pass_on(command.args(&args.command[1..]).envs(variables));
    Ok(cannot_run(&args.command[0], &command.exec()))
}

fn as_text(variables: &Variables) -> anyhow::Result<BTreeMap<&str, &str>> {
    let texts = variables.iter().map(|(name, value)| {
        Ok((*name, value.to_str().with_context(|| format!("cannot print {name}"))?))
    });
    texts.collect()
}

fn print_settings(variables: &Variables, json: bool) -> anyhow::Result<()> {
    let texts = as_text(variables)?;
    if json {
        return print_report(Format { json }, &texts, |_| String::new());
    }
    // The settings may be kept in a file, and read when the library has gone.
    let dir = environment::library_dir(variables).and_then(OsStr::to_str).unwrap_or_default();
    let there = shlex::try_quote(dir)?;
    texts.iter().try_for_each(|(name, value)| {
        let guard =
            if *name == "LD_PRELOAD" { format!("[ ! -d {there} ] || ") } else { String::new() };
        print(format!("{guard}export {name}={}", shlex::try_quote(value)?))
    })
}

/// What the Python package needs, to fit the process that has started us.
pub fn print_for_python() -> anyhow::Result<()> {
    let variables = environment::variables(Mode::Follow, Purpose::Command)?;
    let dir = environment::library_dir(&variables).context("the library has no directory")?;
    let library = std::path::Path::new(dir).join(std::env::consts::ARCH).join(settings::LIBRARY);
    let texts = as_text(&variables)?;
    last::note_start();
    let cpus = budget::cpus().map(|(_, most)| most);
    print(serde_json::json!({"variables": texts, "library": library.to_str(), "cpus": cpus}))
}

/// Looks at the processes below a keeper until `end` is closed.
fn count_threads(keeper: i32, end: &mpsc::Receiver<()>) -> Census {
    let mut census = Census::default();
    loop {
        let began = Instant::now();
        census.look(&Tree::below(keeper).0);
        if end.recv_timeout(LOOK_EVERY.max(began.elapsed() * LOOK_COST))
            != Err(RecvTimeoutError::Timeout)
        {
            return census;
        }
    }
}

fn say_widths(mut histories: Vec<WidthHistory>, census: &Census, variables: &Variables) {
    let unsized_pools = census.account(&mut histories);
    if let Some((cpus, budget)) = budget::cpus() {
        warn(verdict::text(
            &histories,
            &census.totals(),
            cpus.len() as u32,
            budget,
            last::was_told_budget(variables),
        ));
    }
    match histories.is_empty() {
        true => say("no process loaded a runtime that can be fitted"),
        false => say(width_logs::text(&histories, false)),
    }
    if !unsized_pools.is_empty() {
        say(census::text(&unsized_pools));
    }
    match census.single(&histories) {
        0 => {}
        count => say(format!("other processes that were seen with one busy thread: {count}")),
    }
}

fn run_and_report(command: &[OsString], mut variables: Variables) -> anyhow::Result<u8> {
    let dir = runtime::dir();
    let mut log = runtime::create(&dir)
        .and_then(|()| Ok(tempfile::Builder::new().prefix("fit-log-").tempfile_in(&dir)?))
        .inspect_err(|error| warn(format!("{error:#}; there will be no report")))
        .ok();
    variables.extend(log.as_ref().map(|log| (settings::LOG, log.path().into())));
    let began = width_logs::micros_since_boot();
    let keeper = Keeper::for_foreground(&variables)?;
    let (ended, end) = mpsc::channel();
    // Signals are for this thread, so the new one starts with them blocked.
    let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    let pid = keeper.pid();
    let counter = std::thread::Builder::new().spawn(move || count_threads(pid, &end));
    before.thread_set_mask()?;
    let status = match foreground::attend(keeper, command, Default::default())? {
        Ok(status) => status,
        Err(code) => return Ok(code),
    };
    drop(ended);
    let census = counter.ok().and_then(|counter| counter.join().ok()).unwrap_or_default();
    let mut changes = Vec::new();
    if log.take().is_some_and(|mut log| log.read_to_end(&mut changes).is_ok()) {
        say_widths(width_logs::in_log(&changes, began), &census, &variables);
    }
    foreground::end_as(status)
}
