//! The command line.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgGroup, Args, Parser, Subcommand, value_parser};
use engine::{Meter, Objective, Order, SearchMode};
use host::Gate;
use serde::de::{DeserializeOwned, value};

use crate::run::MOST_AT_ONCE;

/// Makes parallel jobs that share a machine finish sooner, by measuring which should take turns.
#[derive(Parser)]
#[command(version, disable_help_subcommand = true)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Run shell commands side by side, one group each
    Run(RunArgs),
    /// Run one command in a group, with this terminal
    Exec(ExecArgs),
    /// Put processes, a program, a unit, a container, a VM or a cgroup in a group
    Register(RegisterArgs),
    /// Let a group go, running
    Unregister {
        /// The group's name, or the name that it was registered under
        name: String,
    },
    /// Show what runs when
    Status(Format),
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
    Writes(crate::writes::WritesArgs),
    /// Release everything, and keep the groups
    Off,
    /// Start scheduling again
    On,
    /// Compare built-in jobs under plain Linux and consolidated
    Demo(Format),
    /// Run an experiment on commands or VMs, and plot it
    #[command(subcommand)]
    Experiment(crate::experiment::Command),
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
    Daemon {
        #[command(flatten)]
        options: DaemonOptions,
        /// Take the config from standard input, and end with the last group
        #[arg(long, hide = true)]
        on_demand: bool,
    },
    /// Make groups of a Kubernetes node's annotated pods
    #[cfg(feature = "kubernetes")]
    Kubernetes(crate::kubernetes::AgentArgs),
    /// List the partitions that exhaustive search would try
    Plan {
        /// Each group's CPU usage alone, as a fraction of the machine
        #[arg(long, required = true, value_delimiter = ',', allow_negative_numbers = true)]
        usage: Vec<f64>,
        /// Slots hold from alpha to twice alpha of the machine
        #[arg(long, default_value_t = engine::Settings::default().alpha)]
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
    Keeper(KeeperArgs),
    #[command(hide = true)]
    Manuals { dir: PathBuf },
    #[command(hide = true)]
    Warden {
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

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// One of `words`, read as the config reads it.
pub fn word<T: DeserializeOwned + Clone + Send + Sync + 'static>(
    words: &'static [&'static str],
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(words)
        .try_map(|word| T::deserialize(value::StringDeserializer::<value::Error>::new(word)))
}

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Scheduling (with any of these, `run` uses a private daemon)")]
pub struct DaemonOptions {
    /// Read settings from this TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How groups are paused
    #[arg(long, value_parser = word::<Gate>(&["auto", "signal", "freezer", "shim"]))]
    pub gate: Option<Gate>,
    /// How speed is measured
    #[arg(long, value_parser = word::<Meter>(&["auto", "retiring", "profile", "cpu"]))]
    pub meter: Option<Meter>,
    /// Which partitions are tried
    #[arg(long, value_parser = word::<SearchMode>(&["auto", "exhaustive"]))]
    pub search: Option<SearchMode>,
    /// What to maximise
    #[arg(long, value_parser = word::<Objective>(&["balanced", "efficiency", "throughput"]))]
    pub objective: Option<Objective>,
    /// Advance all groups together, or the oldest first
    #[arg(long, value_parser = word::<Order>(&["fair", "fifo"]))]
    pub order: Option<Order>,
    /// Enforce this partition, such as 'job1,job2/job3'
    #[arg(long, value_name = "SLOTS")]
    pub schedule: Option<String>,
    /// With --schedule, also measure each group's speed under it
    #[arg(long, requires = "schedule")]
    pub measure: bool,
    /// The longest pause, such as 500ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub max_pause: Option<Duration>,
    /// Move jobs that are pinned to the same CPUs while others are free
    #[arg(long)]
    pub spread: bool,
    /// Pause nothing; only report contention
    #[arg(long)]
    pub dry_run: bool,
    /// Write every event and decision to this file, for `replay`
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Serve Prometheus metrics [default address: 127.0.0.1:9788]
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<Option<SocketAddr>>,
}

#[derive(Args, Default)]
pub struct RunArgs {
    /// Shell commands
    #[arg(value_name = "CMD", required_unless_present = "file")]
    pub commands: Vec<String>,
    /// Also run each line of this file
    #[arg(long, value_name = "JOBS")]
    pub file: Option<PathBuf>,
    /// Write the status, with each job's exit code and time, to this file as JSON
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
    /// Write a page with the plots of what was tried to this file, as HTML
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Run at most this many jobs at once
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MOST_AT_ONCE)))]
    pub jobs: Option<u16>,
    /// Start a job only if this much memory would stay free, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    pub min_free: Option<ByteSize>,
    /// The jobs' weights, in order; the rest get 1
    #[arg(long, value_delimiter = ',', value_name = "W,..")]
    pub weight: Vec<f64>,
    /// The file in which a job counts its work; once for each job, in order, with - for none
    #[arg(long, value_name = "FILE")]
    pub progress_file: Vec<PathBuf>,
    #[command(flatten)]
    pub daemon: DaemonOptions,
}

#[derive(Args)]
pub struct GroupArgs {
    /// The group to make or join
    pub name: String,
    /// Its claim to time, against other groups' weights [default: 1]
    #[arg(long)]
    pub weight: Option<f64>,
    /// A file in which the job keeps a rising count of work done; it overrides the meter
    #[arg(long, value_name = "FILE")]
    pub progress_file: Option<PathBuf>,
    /// A lower pause limit for this group, such as 200ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub max_pause: Option<Duration>,
    /// Never pause this group
    #[arg(long)]
    pub never_pause: bool,
    #[command(flatten)]
    pub options: crate::options::Options,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["pid", "exe", "unit", "container", "cgroup", "qemu"]))]
pub struct RegisterArgs {
    /// The processes; their descendants, present and future, belong too
    #[arg(long, num_args = 1.., value_delimiter = ',', value_parser = value_parser!(i32).range(1..))]
    pub pid: Vec<i32>,
    /// Every process that runs this program, now or later: a path, a name or a shell pattern
    #[arg(long, value_name = "PROGRAM")]
    pub exe: Option<String>,
    /// A systemd unit, through its restarts: a name or a shell pattern
    #[arg(long)]
    pub unit: Option<String>,
    /// A Docker or Podman container: a name, an id or a shell pattern
    #[arg(long)]
    pub container: Option<String>,
    /// A cgroup and all below it: a path or a shell pattern
    #[arg(long, value_name = "PATH")]
    pub cgroup: Option<String>,
    /// A virtual machine: QEMU's pidfile or QMP socket, or a libvirt name or shell pattern
    #[arg(long, value_name = "VM")]
    pub qemu: Option<String>,
    /// Make one group for each match, named NAME@MATCH
    #[arg(long, conflicts_with = "pid")]
    pub each: bool,
    #[command(flatten)]
    pub group: GroupArgs,
}

#[derive(Args)]
pub struct ExecArgs {
    /// Switch the kernel's speculation controls on for the command [default: all of them]
    #[arg(long, value_name = "WHICH", num_args = 0.., require_equals = true, value_delimiter = ',')]
    #[arg(default_missing_values = ["store-bypass", "indirect-branch"])]
    pub mitigate: Vec<crate::mitigation::Mitigation>,
    #[command(flatten)]
    pub group: GroupArgs,
    /// The command and its arguments
    #[arg(help_heading = None, required = true, last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

#[derive(Args)]
#[command(group = ArgGroup::new("what").required(true).args(["command", "pid", "group", "from"]))]
pub struct StatArgs {
    /// The command to run, and its arguments
    #[arg(trailing_var_arg = true, value_name = "CMD")]
    pub command: Vec<OsString>,
    /// Running processes, with their descendants
    #[arg(long, num_args = 1.., value_delimiter = ',', value_parser = value_parser!(i32).range(1..))]
    pub pid: Vec<i32>,
    /// A registered group
    #[arg(long, value_name = "NAME")]
    pub group: Option<String>,
    /// The output of `perf stat -x,`
    #[arg(long, value_name = "FILE", conflicts_with_all = ["perfmon", "interval", "duration", "sample"])]
    pub from: Option<PathBuf>,
    /// With --from: the microarchitecture that the file is from, such as zen-4
    #[arg(long, value_name = "TABLE", requires = "from")]
    pub cpu: Option<String>,
    /// With --from: an Arm core's slots in each cycle
    #[arg(long, value_name = "N", requires = "from", value_parser = value_parser!(u8).range(1..))]
    pub slots: Option<u8>,
    /// The deepest level of the tree
    #[arg(long, default_value_t = 2, value_parser = value_parser!(u8).range(1..=4))]
    pub depth: u8,
    /// Only this node, the way to it and what is below it, such as memory_bound
    #[arg(long, value_name = "NODE")]
    pub branch: Option<String>,
    /// A checkout of Intel's perfmon repository, for levels 3 and 4
    #[arg(long, value_name = "DIR")]
    pub perfmon: Option<PathBuf>,
    /// Report this often, such as 1s
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub interval: Option<Duration>,
    /// Stop watching after this long
    #[arg(long, value_name = "TIME", conflicts_with = "command", value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// Sample at this period as the daemon does, instead of counting, and report what is lost
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub sample: Option<Duration>,
    /// Write the report to this file
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct SimulateArgs {
    /// How many groups
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(2..=512))]
    pub groups: u32,
    /// How many CPUs
    #[arg(long, default_value_t = 8, value_parser = value_parser!(u32).range(2..=1024))]
    pub cpus: u32,
    /// The same seed gives the same run
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    #[command(flatten)]
    pub format: Format,
}

#[derive(Args)]
pub struct KeeperArgs {
    pub channel: i32,
    pub process_group: i32,
    #[arg(required = true, last = true)]
    pub command: Vec<OsString>,
}
