//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use api::base::Format;
use api::config::flags::DaemonOptions;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use launch::jobs::args::RunArgs;

use crate::commands::args::{ExecArgs, RegisterArgs, SimulateArgs, StatArgs, StatusArgs};

/// Makes parallel jobs that share a machine finish sooner, by measuring which should take turns.
#[derive(Parser)]
#[command(version, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    pub fn read() -> anyhow::Result<Command> {
        let words: Vec<OsString> = std::env::args_os().collect();
        let all = Self::command();
        let template = overview(&all);
        let all = all.help_template(template);
        let (matches, values) = match words.get(1).is_some_and(|word| word == "run") {
            true => launch::jobs::words::read(all, words)?,
            false => (all.get_matches_from(words), Vec::new()),
        };
        Ok(match Self::from_arg_matches(&matches).unwrap_or_else(|error| error.exit()).command {
            Command::Run(mut args) => {
                args.values.lists = values;
                Command::Run(args)
            }
            other => other,
        })
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Run a command with its thread pools fitted to the free CPUs
    Fit(crate::commands::fit::FitArgs),
    /// Run shell commands side by side, in turns where that is faster
    Run(RunArgs),
    /// Find running programs that fight for CPUs, and have them take turns
    Auto(crate::commands::args::AutoArgs),
    /// Time a command in several ways, and say which is fastest
    Compare(experiment::compare::CompareArgs),
    /// Run one command in a group, with this terminal
    Exec(ExecArgs),
    /// Put processes, a program, a unit, a container, a VM or a cgroup in a group
    Register(RegisterArgs),
    /// Let a group go, running
    Unregister {
        /// The group's name, or the name that it was registered under
        name: String,
    },
    /// Show what runs when, or how far a batch has come
    Status(StatusArgs),
    /// Watch the groups take turns
    Top,
    /// Show each tried partition's score beside plain Linux's
    Explain(Format),
    /// Show how much each group slows beside each other one
    Matrix {
        /// First run every pair, so that no cell is a prediction
        #[arg(long)]
        measure: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Show the top-down tree, IPC and energy of a command, a process or a group
    Stat(StatArgs),
    /// Show where a process writes, and its write working set
    Writes(crate::commands::writes::WritesArgs),
    /// Release everything, and keep the groups
    Off,
    /// Start scheduling again
    On,
    /// Compare the ways to run a batch of built-in jobs
    Demo(Format),
    /// Run an experiment on commands or VMs, and plot it
    #[command(subcommand)]
    Experiment(experiment::command::Command),
    /// List what this machine can measure and control
    Doctor {
        /// Run small kernels, and check that counters and energy respond as they must
        #[arg(long)]
        self_test: bool,
        /// Save the description of the CPU, its PMUs and its energy zones, for a bug report
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "consolidator-bundle.json", conflicts_with = "self_test")]
        bundle: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Find the side-channel detector's thresholds for this machine
    Calibrate {
        /// Take the patterns' counts from this file, instead of measuring them
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Undo what a dead daemon left
    Restore(Format),
    /// Check a config file, and change nothing
    CheckConfig {
        /// The file [default: the service's, /etc/consolidator/consolidator.toml]
        file: Option<PathBuf>,
        #[arg(long, hide = true, conflicts_with = "file")]
        config: Option<PathBuf>,
        #[command(flatten)]
        format: Format,
    },
    /// Run the service in the foreground; SIGHUP reloads its config
    #[command(mut_arg("observe", |flag| flag.visible_alias("dry-run")))]
    Daemon {
        #[command(flatten)]
        options: DaemonOptions,
        /// Take the config from standard input, and end with the last group
        #[arg(long, hide = true)]
        on_demand: bool,
    },
    /// Make groups of this node's Slurm jobs, and give those that span nodes their turns
    SlurmAgent {
        /// Only print the turns that the jobs would have now
        #[arg(long)]
        show: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Make groups of a Kubernetes node's annotated pods
    #[cfg(feature = "kubernetes")]
    Kubernetes(crate::integrations::kubernetes::args::AgentArgs),
    /// List the partitions that exhaustive search would try
    Plan {
        /// Each group's CPU usage alone, as a fraction of the machine
        #[arg(long, required = true, value_delimiter = ',', allow_negative_numbers = true)]
        usage: Vec<f64>,
        /// Slots hold from alpha to twice alpha of the machine
        #[arg(long, default_value_t = scheduler::Settings::default().alpha)]
        alpha: f64,
        #[command(flatten)]
        format: Format,
    },
    /// Make a recorded trace's decisions again
    Replay {
        /// A trace written by --record
        file: PathBuf,
        #[command(flatten)]
        format: Format,
    },
    /// Run the scheduler on a simulated machine
    Simulate(SimulateArgs),
    #[command(hide = true)]
    Guardian { daemon: i32, dir: PathBuf },
    #[command(hide = true)]
    Keeper { channel: i32, relay: Option<i32> },
    #[command(hide = true)]
    Relay,
    #[command(hide = true)]
    PythonSettings,
    #[command(hide = true)]
    Manuals { dir: PathBuf },
    #[command(hide = true)]
    Warden {
        #[arg(long)]
        gentle: bool,
        #[arg(required = true, last = true)]
        command: Vec<OsString>,
    },
    #[command(hide = true)]
    SlurmTask,
    #[command(hide = true)]
    Witness,
    #[command(hide = true)]
    Workload { threads: u16, steps: u64 },
}

const WAYS_IN: [&str; 3] = ["fit", "run", "auto"];
const OTHERS: [(&str, &[&str]); 6] = [
    ("Try it", &["compare", "demo", "doctor"]),
    ("Groups", &["exec", "register", "unregister", "off", "on", "restore"]),
    ("Reports", &["status", "top", "explain", "matrix"]),
    ("Service", &["daemon", "check-config", "calibrate", "slurm-agent", "kubernetes"]),
    ("Measure", &["experiment", "stat", "writes"]),
    ("Offline", &["plan", "replay", "simulate"]),
];

/// The page that `--help` prints: the three ways in, and then the other commands by what they are for.
/// A template for clap, which cannot group commands itself.
fn overview(all: &clap::Command) -> String {
    let way_in =
        |name: &str| Some(format!("  {name:<9}{}\n", all.find_subcommand(name)?.get_about()?));
    let others = |(heading, names): (&str, &[&str])| {
        let built = names.iter().copied().filter(|name| all.find_subcommand(name).is_some());
        format!("  {heading:<9}{}\n", built.collect::<Vec<_>>().join(", "))
    };
    format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\nStart with one of these:\n{}\n\
         Other commands, each with its own --help:\n{}\nOptions:\n{{options}}",
        WAYS_IN.into_iter().filter_map(way_in).collect::<String>(),
        OTHERS.map(others).concat(),
    )
}
