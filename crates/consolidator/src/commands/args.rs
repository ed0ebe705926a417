//! The arguments of the commands in this folder.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use api::base::{Format, word};
use clap::{ArgGroup, Args, value_parser};
use host::Gate;
use launch::fitting::args::Fitting;

#[derive(Args)]
pub struct GroupArgs {
    /// The group to make or join
    pub name: String,
    /// Its share of time, against other groups' weights [default: 1]
    #[arg(long)]
    pub weight: Option<f64>,
    /// A file in which the job keeps a rising count of work done; it overrides the meter
    #[arg(long, value_name = "FILE")]
    pub progress_file: Option<PathBuf>,
    /// A lower pause limit for this group, such as 200ms
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub max_pause: Option<Duration>,
    /// Put it first: your other groups wait, unless there is room for them beside it
    #[arg(long)]
    pub urgent: bool,
    /// Run only in the I-th of N turns on the wall clock, as the job's parts on other machines do
    #[arg(long, value_name = "I/N")]
    pub turn: Option<scheduler::Turn>,
    /// How it is paused; all but priority stop it, which can cut a system call short
    #[arg(long, value_parser = api::base::word::<Gate>(Gate::NAMES))]
    pub gate: Option<Gate>,
    /// Never pause this group; to make it finish sooner, use --urgent instead
    #[arg(long)]
    pub never_pause: bool,
    #[command(flatten)]
    pub options: api::protocol::options::Options,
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
    pub mitigate: Vec<api::base::mitigation::Mitigation>,
    /// Pause the command only as a whole, and look for no gangs inside
    #[arg(long)]
    pub whole: bool,
    #[command(flatten)]
    pub fitting: Fitting,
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
pub struct AutoArgs {
    /// Look only at this process and its descendants, and end when it does
    #[arg(long, value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    pub below: Option<i32>,
    /// How gangs are paused; all but priority stop them, which can cut a system call short
    #[arg(long, conflicts_with = "dry_run", value_parser = word::<Gate>(Gate::NAMES))]
    pub gate: Option<Gate>,
    /// Pause nothing: watch for a moment, and report what is spinning, whose it is and what it costs
    #[arg(long)]
    pub dry_run: bool,
    /// With --dry-run: how long to watch [default: 3s]
    #[arg(long, value_name = "TIME", requires = "dry_run", value_parser = humantime::parse_duration)]
    pub duration: Option<Duration>,
    /// With --dry-run: take auto_include and auto_exclude from this file [default: the service's]
    #[arg(long, value_name = "FILE", requires = "dry_run")]
    pub config: Option<PathBuf>,
    /// With --dry-run: print JSON
    #[arg(long, requires = "dry_run")]
    pub json: bool,
}

#[derive(Args)]
pub struct StatusArgs {
    /// Show the jobs of this directory of `run --results` instead; it needs no daemon
    #[arg(long, value_name = "DIR")]
    pub results: Option<PathBuf>,
    /// With --results, add each job's values, status, time and peak memory
    #[arg(long, requires = "results")]
    pub table: bool,
    /// With --results, print that table as CSV
    #[arg(long, requires = "results", conflicts_with = "json")]
    pub csv: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}
