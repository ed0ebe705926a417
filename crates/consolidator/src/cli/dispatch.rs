//! Hands each command to its code.

use experiment::warden;
use launch::foreground::witness;
use launch::{keeper, relay};

use super::command::Command;
use super::manuals;
use crate::commands::{
    auto, calibrate, control, demo, doctor, exec, fit, offline, reports, results, run, stat, top,
    workload, writes,
};
use crate::integrations::slurm;

/// Returns the exit status.
pub fn dispatch(command: Command) -> anyhow::Result<u8> {
    match command {
        Command::Fit(args) => return fit::main(&args),
        Command::Run(args) => return run::main(&args),
        Command::Exec(args) => return exec::main(&args),
        Command::Stat(args) => return stat::main(&args),
        Command::Experiment(command) => return experiment::command::main(command),
        Command::Warden { command, gentle } => return warden::main(&command, gentle),
        Command::Compare(args) => return experiment::compare::main(&args),
        Command::Demo(format) => return demo::main(format),
        Command::Auto(args) => auto::main(&args)?,
        Command::Register(args) => control::register(&args)?,
        Command::Unregister { name } => control::unregister(name)?,
        Command::Status(args) => match &args.results {
            Some(dir) => results::main(dir, &args)?,
            None => reports::status(api::base::Format { json: args.json })?,
        },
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
        Command::Guardian { daemon, dir } => daemon::guardian(daemon, &dir)?,
        Command::Keeper { channel, relay } => keeper::process::main(channel, relay)?,
        Command::PythonSettings => fit::print_for_python()?,
        Command::Relay => relay::process::main()?,
        Command::Manuals { dir } => manuals::main(&dir)?,
        #[cfg(feature = "kubernetes")]
        Command::Kubernetes(args) => crate::integrations::kubernetes::main(&args)?,
        Command::SlurmAgent { show: true, format } => slurm::agent::show(format)?,
        Command::SlurmAgent { .. } => slurm::agent::main()?,
        Command::SlurmTask => slurm::task::main()?,
        Command::Witness => witness::main()?,
        Command::Workload { threads, steps } => workload::main(threads, steps)?,
    }
    Ok(0)
}
