//! The arguments of `run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use api::config::flags::DaemonOptions;
use bytesize::ByteSize;
use clap::{Args, ValueEnum, value_parser};

use crate::fitting::args::Fitting;

/// Each running job takes one of our descriptors, and the usual limit is 1,024.
pub const MOST_AT_ONCE: u16 = 512;
/// Begins a list of values for a template.
pub const SEPARATOR: &str = ":::";
pub const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Halt {
    /// Let the running jobs finish
    Soon,
    /// End the running jobs too
    Now,
}

#[derive(Args, Default)]
#[command(
    override_usage = "consolidator run [OPTIONS] <CMD>...\n       consolidator run [OPTIONS] --file <JOBS>\n       consolidator run [OPTIONS] <TEMPLATE> ::: <VALUE>...",
    after_help = "A sweep that can be resumed:\n  consolidator run --fit --results out --resume 'python train.py --rate {}' ::: 0.1 0.3"
)]
pub struct RunArgs {
    /// Shell commands; or before :::, a template in which {} stands for each value
    #[arg(value_name = "CMD", required_unless_present = "file")]
    pub commands: Vec<OsString>,
    /// The first `:::` and all that follows it.
    #[arg(skip)]
    pub values: Vec<OsString>,
    /// Also run each line of this file, or with -, of standard input
    #[arg(long, value_name = "JOBS")]
    pub file: Option<PathBuf>,
    /// The shell that runs each job [default: yours]
    #[arg(long, value_name = "PROGRAM")]
    pub shell: Option<PathBuf>,
    /// Run at most this many jobs at once
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..=i64::from(MOST_AT_ONCE)))]
    pub jobs: Option<u16>,
    /// Start a job only if this much memory would stay free, such as 2GiB
    #[arg(long, value_name = "SIZE")]
    pub min_free: Option<ByteSize>,
    /// Print the commands, and run none
    #[arg(long)]
    pub dry_run: bool,
    /// Keep each job's stdout, stderr, status and times in this directory
    #[arg(long, value_name = "DIR")]
    pub results: Option<PathBuf>,
    /// Run only the jobs that have not succeeded in that directory
    #[arg(long, requires = "results")]
    pub resume: bool,
    /// Begin each line of output with its job's values, or else its name
    #[arg(long)]
    pub tag: bool,
    /// End a job that has run for this long, such as 10m, not counting its pauses
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub timeout: Option<Duration>,
    /// Run a job that fails again, up to this many more times
    #[arg(long, value_name = "N", default_value_t = 0, hide_default_value = true)]
    pub retries: u16,
    /// Start no more jobs once one has failed
    #[arg(long, value_name = "WHEN", num_args = 0..=1, require_equals = true, default_missing_value = "soon")]
    pub halt: Option<Halt>,
    /// Stop waiting for what a job leaves behind once that has been idle for this long [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = humantime::parse_duration)]
    pub linger: Option<Duration>,
    /// Put these jobs first: your other groups wait, unless there is room for them too
    #[arg(long)]
    pub urgent: bool,
    /// Pause each job only as a whole, and look for no gangs inside
    #[arg(long)]
    pub whole: bool,
    /// Write the status, with each job's exit code and time, to this file as JSON; - is stdout
    #[arg(long, value_name = "FILE")]
    pub summary: Option<PathBuf>,
    /// Write a page with the plots of what was tried to this file, as HTML
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// The jobs' weights, in order; the rest get 1
    #[arg(long, value_delimiter = ',', value_name = "W,..")]
    pub weight: Vec<f64>,
    /// The file in which a job counts its work; once for each job, in order, with - for none
    #[arg(long, value_name = "FILE")]
    pub progress_file: Vec<PathBuf>,
    #[command(flatten)]
    pub fitting: Fitting,
    #[command(flatten)]
    pub daemon: DaemonOptions,
}
