//! What `stat` watches: a command that it runs, or processes that are running already.

use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::time::Duration;

use api::base::signals::{Signals, shell_code};
use api::base::{bad, proc_root};
use api::client::Client;
use api::protocol::{Report, Request};
use host::Process;
use launch::keeper::handle::Keeper;
use launch::keeper::wire::News;
use nix::sys::signal::{Signal, kill};

use crate::commands::args::StatArgs;

pub enum Subject {
    Command(Keeper, Vec<std::ffi::OsString>),
    /// Those that have not ended. Their descendants count too.
    Processes(Vec<Process>),
}

fn exit_code(keeper: &mut Keeper) -> Option<u8> {
    std::iter::from_fn(|| keeper.news()).find_map(|news| match news {
        News::Ended(end) => Some(shell_code(ExitStatusExt::from_raw(end.status))),
        _ => None,
    })
}

impl Subject {
    /// A command is not started yet.
    pub fn find(args: &StatArgs) -> anyhow::Result<Self> {
        let pids = match &args.group {
            None if args.pid.is_empty() => {
                return Ok(Self::Command(
                    Keeper::for_foreground(&Default::default())?,
                    args.command.clone(),
                ));
            }
            None => args.pid.clone(),
            Some(name) => {
                let reports = Client::all()?
                    .into_iter()
                    .flat_map(|mut client| client.ask::<Report>(Request::Status));
                let group = reports
                    .flat_map(|report| report.status.groups)
                    .find(|group| group.status.name == *name);
                group
                    .ok_or_else(|| bad(format!("there is no group {name:?}; `status` lists them")))?
                    .pids
            }
        };
        let open =
            |&pid: &i32| Process::open(pid).map_err(|_| bad(format!("there is no process {pid}")));
        // A group's member may have ended since it was listed.
        let opened =
            pids.iter().map(open).filter(|process| process.is_ok() || args.group.is_none());
        Ok(Self::Processes(opened.collect::<Result<_, _>>()?))
    }

    pub fn pids(&self) -> Vec<u32> {
        let roots = match self {
            Self::Command(keeper, _) => vec![keeper.pid()],
            Self::Processes(all) => all.iter().map(Process::pid).collect(),
        };
        host::descendants(proc_root(), &roots)
    }

    pub fn threads(&self) -> Vec<u32> {
        self.pids().into_iter().flat_map(|pid| host::threads(proc_root(), pid)).collect()
    }

    /// Returns the exit status, if a command could not be started.
    pub fn start(&mut self) -> Option<u8> {
        let Self::Command(keeper, command) = self else { return None };
        keeper.launch(command)
    }

    /// Returns the exit status once there is nothing left to watch, or the user has had enough.
    pub fn wait(&mut self, signals: &Signals, timeout: Duration) -> anyhow::Result<Option<u8>> {
        match self {
            Self::Command(keeper, _) => {
                if let Some(code) = exit_code(keeper) {
                    return Ok(Some(code));
                }
                signals.wait(&[keeper.as_fd()], Some(timeout))?;
                // The terminal's interrupt has reached the command too.
                let signal = signals.take().filter(|signal| *signal != Signal::SIGINT);
                let _ = keeper.job().zip(signal).map(|(job, signal)| kill(job, signal));
                Ok(exit_code(keeper))
            }
            Self::Processes(all) => {
                signals.wait(&all.iter().map(AsFd::as_fd).collect::<Vec<_>>(), Some(timeout))?;
                all.retain(|process| !process.ends_within(Duration::ZERO));
                Ok((all.is_empty() || signals.take().is_some()).then_some(0))
            }
        }
    }
}
