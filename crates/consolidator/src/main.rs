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

use std::ffi::CString;
use std::process::ExitCode;

use crate::base::{input, output, paths};
use crate::cli::command::Cli;
use crate::cli::dispatch::dispatch;

fn main() -> ExitCode {
    let command = Cli::read();
    // Started through /proc/self/exe, it would be called "exe".
    let subcommand = std::env::args_os().nth(1).unwrap_or_default();
    let name = CString::new(paths::process_name(&subcommand.to_string_lossy()));
    let _ = name.map(|name| rustix::thread::set_name(&name));
    ExitCode::from(command.and_then(dispatch).unwrap_or_else(|error| {
        output::warn(format!("{error:#}"));
        if error.is::<input::BadInput>() { 2 } else { 1 }
    }))
}
