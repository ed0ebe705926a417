//! The commands of `--with`. Each has a keeper and no group, so nothing holds it back.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::Context;
use api::base::signals::shell_code;
use api::base::warn;
use api::client::render::brief;
use api::formats::results::Cut;
use nix::sys::signal::Signal;

use super::output::Output;
use crate::jobs::args::{LINGER, RunArgs};
use crate::jobs::shell::Shell;
use crate::keeper::handle::Keeper;
use crate::keeper::wire::{Batch, News, Place, TIME_TO_SAVE, Task};

#[derive(Default)]
pub struct Helpers {
    /// Each with its command, in brief.
    keepers: Vec<(Keeper, String)>,
    /// The first process of each running job, as the helpers' keepers have them.
    outlasted: Vec<i32>,
}

impl Helpers {
    pub fn start(args: &RunArgs, shell: &Shell, output: &Output) -> anyhow::Result<Self> {
        let mut helpers = Self::default();
        for (number, command) in (1..).zip(&args.with) {
            let mut keeper =
                Keeper::spawn(&Default::default(), output.relay().cloned(), false, true)
                    .context("cannot start a helper")?;
            let tag = format!("with{number}");
            let routes = output.routes(args.tag.then_some(&tag), None);
            keeper.outlast(&[]);
            let place = Place::Batch(Batch { linger: LINGER, routes, ..Batch::default() }.into());
            keeper.start(Task { command: shell.command(command), place });
            helpers.keepers.push((keeper, brief(&command.to_string_lossy())));
        }
        Ok(helpers)
    }

    /// Should we be killed, the helpers stay until these jobs have ended.
    pub fn outlast(&mut self, jobs: impl Iterator<Item = i32> + Clone) {
        if !self.keepers.is_empty() && jobs.clone().ne(self.outlasted.iter().copied()) {
            self.outlasted = jobs.collect();
            self.keepers.iter_mut().for_each(|(keeper, _)| keeper.outlast(&self.outlasted));
        }
    }

    /// Tells the user of each that has failed by itself.
    pub fn check(&mut self) {
        for (keeper, command) in &mut self.keepers {
            while let Some(news) = keeper.news() {
                let cause = match news {
                    News::Failed(errno) => std::io::Error::from_raw_os_error(errno).to_string(),
                    News::Ended(end) if end.status != 0 => {
                        format!("status {}", shell_code(ExitStatus::from_raw(end.status)))
                    }
                    _ => continue,
                };
                warn(format!("the helper `{command}` has failed: {cause}"));
                break;
            }
        }
    }

    /// Each keeper ends its helper once we have hung up.
    pub fn end(&mut self) {
        self.check();
        self.outlast(std::iter::empty());
        let ends = Vec::from_iter(
            self.keepers.iter().filter_map(|(keeper, _)| host::Process::open(keeper.pid()).ok()),
        );
        let orphans = self.keepers.iter_mut().filter(|(keeper, _)| keeper.is_lost());
        orphans.for_each(|(keeper, _)| keeper.signal(Signal::SIGKILL, Some(Cut::Halt)));
        self.keepers.clear();
        ends.iter()
            .for_each(|keeper| _ = keeper.ends_within(TIME_TO_SAVE + Duration::from_secs(1)));
    }
}
