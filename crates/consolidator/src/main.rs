//! The `consolidator` command: the daemon, its clients, and the helper processes that they start.
//!
//! [`Cli`] reads the command line into a `Command`, and [`dispatch`] hands that to its file in [`commands`], to
//! Slurm's or Kubernetes' agent in [`integrations`], or to another crate.

mod cli;
mod commands;
mod integrations;

use std::ffi::CString;
use std::process::ExitCode;

use api::base::{BadInput, process_name, warn};

use crate::cli::command::Cli;
use crate::cli::dispatch::dispatch;

fn main() -> ExitCode {
    let command = Cli::read();
    // Started through /proc/self/exe, it would be called "exe".
    let subcommand = std::env::args_os().nth(1).unwrap_or_default();
    let name = CString::new(process_name(&subcommand.to_string_lossy()));
    let _ = name.map(|name| rustix::thread::set_name(&name));
    ExitCode::from(command.and_then(dispatch).unwrap_or_else(|error| {
        warn(format!("{error:#}"));
        if error.is::<BadInput>() { 2 } else { 1 }
    }))
}
