//! The arguments of `auto`.

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, value_parser};
use host::Gate;

use crate::base::input::word;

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
