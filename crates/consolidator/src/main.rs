//! The `consolidator` command: the daemon, its clients, and the helper processes that they start.

mod cli;
mod client;
mod commands;
mod config;
mod counts;
mod daemon;
mod experiment;
mod guardian;
mod input;
mod keeper;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod mitigation;
mod options;
mod output;
mod protocol;
mod render;
mod rule;
mod run;
mod runtime;
mod signals;
mod stat;
mod top;
mod trace;
mod witness;
mod writes;

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use cli::{Cli, Command};
use commands::{calibrate, control, demo, doctor, exec, manuals, offline, reports, workload};

fn proc_root() -> &'static Path {
    Path::new("/proc")
}

fn sys_root() -> &'static Path {
    Path::new("/sys")
}

/// Starts this very program again, even if its file has since been replaced.
fn ourselves(subcommand: &str) -> std::process::Command {
    let mut command = std::process::Command::new("/proc/self/exe");
    command.arg0("consolidator").arg(subcommand);
    command
}

fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Run(args) => return run::main(&args),
        Command::Exec(args) => return exec::main(&args),
        Command::Stat(args) => return stat::main(&args),
        Command::Experiment(command) => return experiment::main(command),
        Command::Warden { command } => return experiment::warden::main(&command),
        Command::Demo(format) => demo::main(format)?,
        Command::Register(args) => control::register(&args)?,
        Command::Unregister { name } => control::unregister(name)?,
        Command::Status(format) => reports::status(format)?,
        Command::Top => top::main()?,
        Command::Explain(format) => reports::explain(format)?,
        Command::Matrix { measure, format } => reports::matrix(measure, format)?,
        Command::Writes(args) => writes::main(&args)?,
        Command::Calibrate { from, format } => calibrate::main(from.as_deref(), format)?,
        Command::Off => control::enable(false)?,
        Command::On => control::enable(true)?,
        Command::Restore(format) => control::restore(format)?,
        Command::Doctor { bundle: Some(file), .. } => doctor::bundle(&file)?,
        Command::Doctor { self_test: true, format, .. } => doctor::self_test(format)?,
        Command::Doctor { format, .. } => doctor::main(format)?,
        Command::CheckConfig { file, config, format } => {
            control::check_config(file.or(config), format)?
        }
        Command::Daemon { options, on_demand } => daemon::main(&options, on_demand)?,
        Command::Plan { usage, alpha, format } => offline::plan(&usage, alpha, format)?,
        Command::Replay { file, format } => offline::replay(&file, format)?,
        Command::Simulate(args) => offline::simulate(&args)?,
        Command::Guardian { daemon, dir } => guardian::main(daemon, &dir)?,
        Command::Keeper(args) => keeper::main(&args)?,
        Command::Manuals { dir } => manuals::main(&dir)?,
        #[cfg(feature = "kubernetes")]
        Command::Kubernetes(args) => kubernetes::main(&args)?,
        Command::SlurmTask => commands::slurm::main()?,
        Command::Witness => witness::main()?,
        Command::Workload { threads, steps } => workload::main(threads, steps)?,
    }
    Ok(0)
}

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
