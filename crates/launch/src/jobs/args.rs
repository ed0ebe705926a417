//! The arguments of `run`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use api::config::flags::DaemonOptions;
use bytesize::ByteSize;
use clap::{Args, ValueEnum};

use crate::fitting::args::Fitting;

/// Each running job takes one of our descriptors, and the usual limit is 1,024.
pub const MOST_AT_ONCE: u16 = 512;
pub const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Halt {
    /// Let the running jobs finish
    Soon,
    /// End the running jobs too
    Now,
}

fn job_limit(text: &str) -> Result<u16, String> {
    let cpus = || host::cpus(api::base::proc_root()).map_or(1.0, |(_, cpus)| cpus.0);
    let part =
        text.strip_suffix('%').and_then(|part| part.parse::<u16>().ok()).filter(|part| *part > 0);
    let of_cpus =
        part.map(|part| ((f64::from(part) * cpus() / 100.0).ceil() as u16).clamp(1, MOST_AT_ONCE));
    // To GNU parallel, +2 is two more than the CPUs.
    let given = text
        .parse()
        .ok()
        .filter(|count| (1..=MOST_AT_ONCE).contains(count) && !text.starts_with('+'));
    of_cpus
        .or(given)
        .ok_or(format!("give a number in 1..={MOST_AT_ONCE}, or a part of the CPUs such as 50%"))
}

/// Where a template's values come from.
#[derive(Args, Default)]
pub struct ValueArgs {
    /// The first `:::` or the like, and all that follows it.
    #[arg(skip)]
    pub lists: Vec<OsString>,
    /// Take a list of values from the lines of this file, as after ::::
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    pub arg_file: Vec<PathBuf>,
    /// Values in files and on standard input end in NUL, as from find -print0
    #[arg(short = '0', long, conflicts_with = "file")]
    pub null: bool,
    /// Take the lists in step, and not in every combination
    #[arg(long, conflicts_with = "file")]
    pub link: bool,
    /// Cut each value into columns {1}, {2} and so on, at this regular expression
    #[arg(short = 'C', long, value_name = "REGEX", conflicts_with = "file")]
    pub colsep: Option<String>,
    /// The first value of each list names it, for placeholders such as {rate}
    #[arg(long, value_name = ":", value_parser = [":"], hide_possible_values = true, conflicts_with = "file")]
    pub header: Option<String>,
    /// Make a job of each row of this table, with a placeholder for each column, such as {rate}
    #[arg(long, value_name = "FILE", conflicts_with_all = ["file", "arg_file", "null", "link", "colsep", "header"])]
    pub csv: Option<PathBuf>,
}

#[derive(Args, Default)]
#[command(
    override_usage = "consolidator run [OPTIONS] <CMD>...\n       consolidator run [OPTIONS] --file <JOBS>\n       consolidator run [OPTIONS] <TEMPLATE> ::: <VALUE>...\n       consolidator run [OPTIONS] --csv <FILE> <TEMPLATE>\n       ... | consolidator run [OPTIONS] <TEMPLATE>",
    after_help = "A sweep that can be resumed:\n  consolidator run --fit --results out --resume 'python train.py --rate {}' ::: 0.1 0.3"
)]
pub struct RunArgs {
    /// Shell commands; or before :::, a template in which {} stands for each value
    #[arg(value_name = "CMD", required_unless_present = "file")]
    pub commands: Vec<OsString>,
    /// Also run each line of this file, or with -, of standard input
    #[arg(long, value_name = "JOBS")]
    pub file: Option<PathBuf>,
    /// The shell that runs each job [default: yours]
    #[arg(long, value_name = "PROGRAM")]
    pub shell: Option<PathBuf>,
    /// Run at most this many jobs at once; 50% is half of the CPUs
    #[arg(short, long, value_name = "N", value_parser = job_limit)]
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
    /// Show the jobs' output in the order of the list
    #[arg(short, long)]
    pub keep_order: bool,
    /// Also run this command, such as a server, for as long as the batch lasts
    #[arg(long, value_name = "CMD")]
    pub with: Vec<OsString>,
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
    pub values: ValueArgs,
    #[command(flatten)]
    pub fitting: Fitting,
    #[command(flatten)]
    pub daemon: DaemonOptions,
}
