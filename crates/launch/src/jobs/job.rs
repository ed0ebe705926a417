//! One job of a batch.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::time::Duration;

use api::base::{bad, tame_line};
use api::formats::results::{Cut, Values};
use api::protocol::{Registration, shown};

use super::args::RunArgs;
use super::template::Filled;

#[derive(Clone, Copy)]
pub struct Outcome {
    pub code: u8,
    pub wall: Duration,
    pub cut: Option<Cut>,
}

impl Outcome {
    /// A job that the user ended, or that was ended for another's failure, has not failed itself.
    pub fn has_failed(&self) -> bool {
        self.code != 0 && !matches!(self.cut, Some(Cut::Signal | Cut::Halt))
    }
}

pub struct Job {
    /// With 1 for each `{%}`.
    pub command: OsString,
    slot_offsets: Vec<usize>,
    /// A template's values for it.
    pub values: Values,
    /// It waits until there is CPU for it.
    pub paced: bool,
    pub registration: Registration,
    /// Where its results go.
    pub folder: Option<PathBuf>,
    pub attempts: u32,
    /// That of its last attempt. With no attempts, it succeeded in another run.
    pub outcome: Option<Outcome>,
}

impl Job {
    /// The job at this place in the list.
    pub fn new(args: &RunArgs, place: usize, filled: Filled, paced: bool) -> anyhow::Result<Self> {
        let Filled { command, slot_offsets, values } = filled;
        let progress = args.progress_file.get(place).filter(|path| path.as_os_str() != "-");
        let registration = Registration {
            name: format!("job{}", place + 1),
            keepers: true,
            gangs: !args.whole,
            urgent: args.urgent,
            command: Some(shown(&command.to_string_lossy())),
            weight: args.weight.get(place).copied(),
            progress_file: progress.map(std::path::absolute).transpose().map_err(bad)?,
            ..Registration::default()
        };
        registration.onto(scheduler::GroupSpec::default())?;
        Ok(Self {
            command,
            slot_offsets,
            values,
            paced,
            registration,
            folder: None,
            attempts: 0,
            outcome: None,
        })
    }

    pub fn name(&self) -> &str {
        &self.registration.name
    }

    pub fn text(&self) -> String {
        self.command.to_string_lossy().into_owned()
    }

    pub fn command_in_slot(&self, slot: usize) -> OsString {
        let mut command = self.command.as_bytes().to_vec();
        for at in self.slot_offsets.iter().rev() {
            command.splice(at..=at, slot.to_string().bytes());
        }
        OsString::from_vec(command)
    }

    /// What `--tag` shows.
    pub fn label(&self) -> String {
        let values = Vec::from_iter(self.values.iter().map(|(_, value)| &**value));
        if values.is_empty() { self.name().into() } else { tame_line(&values.join(" ")) }
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::has_failed)
    }

    pub fn was_interrupted(&self) -> bool {
        self.outcome.is_some_and(|outcome| outcome.code != 0 && !outcome.has_failed())
    }
}
