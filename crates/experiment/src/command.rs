//! `experiment`: runs workloads under several strategies, keeps each result, and reports on them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use api::base::signals::succumb;
use api::base::{Format, bad, print_report, say, tame_line, warn};
use clap::{Args, Subcommand};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use nix::sys::signal::Signal;

use crate::agenda::{self, Trial};
use crate::check::{self, Preview};
use crate::file::{ALONE, Experiment, Vm};
use crate::machine::Machine;
use crate::results::{Outcome, Results, ResultsDir};
use crate::runner::{Interrupted, TrialRunner};
use crate::{qemu, report};

#[derive(Subcommand)]
pub enum Command {
    /// Write an experiment to start from, which needs nothing else installed
    Init {
        /// The file to make
        #[arg(default_value = "first.toml")]
        file: PathBuf,
    },
    /// Run the trials that have no result yet, and write the report
    Run(Choice),
    /// Show the trials, the duration, and the differences from the paper; run nothing
    Check(Choice),
    /// Write report.html, results.csv, results.json and plots/ from the results so far
    Report {
        /// The directory of results
        dir: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Build the default guest from Debian's packages
    Guest {
        /// Where [default: ~/.cache/consolidator/guest]
        dir: Option<PathBuf>,
        /// Add these packages
        #[arg(long, value_delimiter = ',', value_name = "NAME,..")]
        package: Vec<String>,
        /// Leave out the programs of the shipped experiments
        #[arg(long)]
        minimal: bool,
    },
}

#[derive(Args)]
pub struct Choice {
    /// The experiment, in TOML
    file: PathBuf,
    /// Its short form: one round, no cool-down, and the file's [quick] settings
    #[arg(long)]
    quick: bool,
    /// Where results are kept [default: NAME-results, or NAME-quick-results]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Run this many rounds, whatever the file says
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=1000))]
    repeats: Option<u32>,
    /// Change one of the file's variables
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
    /// Where the default guest was built [default: ~/.cache/consolidator/guest]
    #[arg(long, value_name = "DIR")]
    guest: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

/// An experiment, as it would run on this machine.
struct Setting {
    experiment: Experiment,
    machine: Machine,
    trials: Vec<Trial>,
    guests: BTreeMap<String, Vm>,
    lacks: Vec<String>,
    here: PathBuf,
    out: PathBuf,
}

impl Setting {
    fn of(choice: &Choice) -> anyhow::Result<Self> {
        let mut experiment = Experiment::load(&choice.file, choice.quick, &choice.set)?;
        experiment.repeats = choice.repeats.unwrap_or(experiment.repeats);
        let machine = Machine::read()?;
        let trials = agenda::trials(&experiment, machine.cpus)?;
        let mut here = std::path::absolute(&choice.file)?;
        let mut name = here.file_stem().unwrap_or_default().to_owned();
        name.push(if choice.quick { "-quick-results" } else { "-results" });
        here.pop();
        let guest = choice.guest.clone().unwrap_or_else(qemu::default_guest_dir);
        let (guests, lacks) = check::requirements(&experiment, &trials, &here, &guest);
        let out = choice.out.clone().unwrap_or(name.into());
        Ok(Self { experiment, machine, trials, guests, lacks, here, out })
    }
}

fn require(lacks: &[String]) -> anyhow::Result<()> {
    if lacks.is_empty() { Ok(()) } else { Err(bad(lacks.join("\n"))) }
}

pub fn main(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Init { file } => write_starter(&file)?,
        Command::Run(choice) => return run(&choice),
        Command::Check(choice) => forecast(&choice)?,
        Command::Report { dir, format } => report::write(&Results::read(&dir)?, &dir, format)?,
        Command::Guest { dir, package, minimal } => {
            qemu::build_guest(&dir.unwrap_or_else(qemu::default_guest_dir), minimal, &package)?;
        }
    }
    Ok(0)
}

fn write_starter(path: &Path) -> anyhow::Result<()> {
    let text = include_bytes!("../../../configs/experiments/first.toml");
    let written = File::create_new(path).and_then(|mut file| file.write_all(text));
    written.map_err(|error| bad(format!("cannot make {}: {error}", path.display())))?;
    let name = shlex::try_quote(&path.to_string_lossy())?.into_owned();
    say(tame_line(&format!(
        "Put your own commands in {name}, and then: consolidator experiment run {name}"
    )));
    Ok(())
}

fn forecast(choice: &Choice) -> anyhow::Result<()> {
    let Setting { experiment, machine, trials, lacks, out, .. } = Setting::of(choice)?;
    let results = Results::resume(&out, &experiment, machine.cpus)?;
    let forecast = Preview {
        trials: trials.len(),
        done: trials.iter().filter(|trial| results.has(trial)).count(),
        duration_s: check::time_left(&results, &trials).as_secs_f64(),
        differences: check::differences(&experiment, &machine),
        paper: experiment.paper.as_ref().map(|paper| paper.title.clone()),
        other_differences: experiment.paper.map(|paper| paper.differences).unwrap_or_default(),
        title: experiment.title,
        machine,
        lacks,
    };
    print_report(choice.format, &forecast, Preview::text)?;
    require(&forecast.lacks)
}

fn describe(trial: &Trial) -> String {
    let detail = match &trial.partition {
        Some(slots) => format!(" {}", report::analysis::numbered(slots)),
        None if trial.strategy == ALONE => format!(" {}", trial.workloads.concat()),
        None => String::new(),
    };
    tame_line(&format!("round {}, {}: {}{detail}", trial.round, trial.mix, trial.strategy))
}

fn run(choice: &Choice) -> anyhow::Result<u8> {
    let setting = Setting::of(choice)?;
    require(&setting.lacks)?;
    let (store, mut results) =
        ResultsDir::open(&setting.out, &setting.experiment, setting.machine.cpus)?;
    let (out, trials) = (setting.out.clone(), setting.trials.clone());
    match run_what_is_left(setting, &store, &mut results).map_err(anyhow::Error::downcast) {
        Ok(()) => {}
        Err(Err(error)) => return Err(error),
        Err(Ok(Interrupted(signal))) => {
            let done = trials.iter().filter(|trial| results.has(trial)).count();
            warn(format!(
                "{done} of {} trials are saved in {}; the same command resumes",
                trials.len(),
                out.display()
            ));
            if signal == Signal::SIGINT {
                succumb(signal);
            }
            return Ok(128 + signal as u8);
        }
    }
    report::write(&results, &out, choice.format)?;
    let failed = trials.iter().filter(|trial| !results.has(trial)).count();
    anyhow::ensure!(failed == 0, "{failed} trials failed; the same command tries them again");
    Ok(0)
}

fn run_what_is_left(
    setting: Setting,
    store: &ResultsDir,
    results: &mut Results,
) -> anyhow::Result<()> {
    let Setting { experiment, machine, trials, guests, here, .. } = setting;
    if trials.iter().all(|trial| results.has(trial)) {
        return Ok(());
    }
    let runner = TrialRunner::set_up(&experiment, store, machine, guests, here)?;
    runner
        .machine
        .hypervisor
        .iter()
        .for_each(|hypervisor| say(format!("Guests run on {hypervisor}.")));
    let bar = ProgressBar::new(trials.len() as u64);
    bar.set_style(ProgressStyle::with_template("{bar:20} {pos}/{len} {wide_msg}")?);
    for (at, trial) in trials.iter().enumerate() {
        if results.has(trial) {
            continue;
        }
        bar.set_position(at as u64);
        bar.set_message(describe(trial));
        let outcome = runner.run(trial);
        let outcome: Outcome = outcome.inspect_err(|_| bar.finish_and_clear())?;
        store.save(&outcome)?;
        let how = match &outcome.failure {
            Some(cause) => format!("failed: {}", tame_line(cause)),
            None => format!("{:.1} s", outcome.wall_s),
        };
        results.outcomes.insert(trial.id.clone(), outcome);
        let left = HumanDuration(check::time_left(results, &trials[at + 1..]));
        let (number, all) = (at + 1, trials.len());
        bar.suspend(|| {
            say(format!("[{number}/{all}] {}: {how}; about {left} left", describe(trial)))
        });
    }
    bar.finish_and_clear();
    Ok(())
}
