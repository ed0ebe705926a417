//! The flags that override the config.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use host::Gate;
use scheduler::{Meter, Objective, Order, SearchMode};

use crate::base::word;

#[derive(Args, Clone, Default, PartialEq)]
#[command(next_help_heading = "Scheduling (with any of these, `run` uses a private daemon)")]
pub struct DaemonOptions {
    /// Read settings from this TOML file; flags override it
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// How groups are paused; all but priority stop them, which can cut a system call short
    #[arg(long, value_parser = word::<Gate>(Gate::NAMES))]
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
    /// Advance all groups together, or run only the oldest that fit [default: turns go to the earliest listed]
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
    /// Neither use nor keep what has been learnt about programs
    #[arg(long)]
    pub no_memory: bool,
    /// Pause nothing; only report contention
    #[arg(long)]
    pub observe: bool,
    /// Write every event and decision to this file, for `replay`
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    /// Serve Prometheus metrics [default address: 127.0.0.1:9788]
    #[arg(long, value_name = "ADDRESS")]
    pub metrics: Option<Option<SocketAddr>>,
}
