//! The `consolidator` command: the daemon, its clients, and the helper processes that they start.

mod base;
mod cli;
mod client;
mod commands;
mod daemon;
mod experiment;
mod fitting;
mod formats;
mod helpers;
mod integrations;
mod protocol;

use std::process::ExitCode;

use clap::Parser;

use crate::base::{input, output};
use crate::cli::command::{Cli, Command};
use crate::cli::dispatch::dispatch;

fn main() -> ExitCode {
    let command = Cli::parse().command;
    // Started through /proc/self/exe, it would be called "exe". The helpers that keep jobs safe
    // have other names, so that `pkill -9 consolidator` spares them.
    let _ = rustix::thread::set_name(match command {
        Command::Guardian { .. } => c"cons-guardian",
        Command::Keeper(_) => c"cons-keeper",
        Command::Warden { .. } => c"cons-warden",
        _ => c"consolidator",
    });
    ExitCode::from(dispatch(command).unwrap_or_else(|error| {
        output::warn(format!("{error:#}"));
        if error.is::<input::BadInput>() { 2 } else { 1 }
    }))
}
