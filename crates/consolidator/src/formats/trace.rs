//! Traces: JSON lines with a header, then each event and the plan that came of it.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use engine::{Event, Machine, Plan, Settings};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::base::input::bad;
use crate::base::output::warn;

/// Version 2 added the `settings` event, and counters. Version 3 added migration, 4 the
/// policies, and 5 the `unapplied` event and cycles that outlast an arrival.
const VERSION: u32 = 5;
const LONGEST_LINE: u64 = 16 << 20;

#[derive(Serialize, Deserialize)]
pub struct Header {
    pub trace_version: u32,
    pub settings: Settings,
    pub machine: Machine,
}

#[derive(Serialize, Deserialize)]
pub struct Step {
    pub at: Duration,
    pub event: Event,
    pub plan: Plan,
}

pub struct Recorder(File);

impl Recorder {
    /// The file is private, because profiles show where a job spends its time.
    pub fn create(path: &Path, settings: Settings, machine: Machine) -> anyhow::Result<Self> {
        let file = File::options().write(true).create(true).truncate(true).mode(0o600).open(path);
        let unwritable = |error| bad(format!("cannot write the trace {}: {error}", path.display()));
        let mut recorder = Self(file.map_err(unwritable)?);
        recorder.write(&Header { trace_version: VERSION, settings, machine })?;
        Ok(recorder)
    }

    pub fn write(&mut self, line: &impl Serialize) -> anyhow::Result<()> {
        Ok(self.0.write_all((serde_json::to_string(line)? + "\n").as_bytes())?)
    }
}

pub struct Reader<'a> {
    path: &'a Path,
    file: BufReader<File>,
    line: u64,
    at: Duration,
}

impl<'a> Reader<'a> {
    pub fn open(path: &'a Path) -> anyhow::Result<(Self, Header)> {
        let file =
            File::open(path).map_err(|e| bad(format!("cannot read {}: {e}", path.display())))?;
        let mut reader = Self { path, file: BufReader::new(file), line: 0, at: Duration::ZERO };
        let header: serde_json::Value = reader.parse()?.unwrap_or_default();
        match header["trace_version"].as_u64() {
            Some(version) if (1..=u64::from(VERSION)).contains(&version) => {}
            Some(other) => {
                return Err(
                    reader.fault(format!("version {other}; this release reads 1 to {VERSION}"))
                );
            }
            None => return Err(reader.fault("no trace header; write a trace with --record")),
        }
        let header: Header = serde_json::from_value(header).map_err(|error| reader.fault(error))?;
        header.settings.check().map_err(|error| reader.fault(error))?;
        reader.check(&Event::Machine(header.machine.clone()))?;
        Ok((reader, header))
    }

    pub fn line(&self) -> u64 {
        self.line
    }

    fn fault(&self, cause: impl std::fmt::Display) -> anyhow::Error {
        bad(format!("bad trace {}, line {}: {cause}", self.path.display(), self.line))
    }

    fn check(&self, event: &Event) -> anyhow::Result<()> {
        match event {
            Event::Arrive(_, spec) => spec.check().map_err(|error| self.fault(error)),
            Event::Settings(settings) => settings.check().map_err(|error| self.fault(error)),
            Event::Protection(settings) => settings.check().map_err(|error| self.fault(error)),
            Event::Machine(m) if m.cpus.is_empty() || m.capacity.0 <= 0.0 => {
                Err(self.fault("a machine without CPUs"))
            }
            _ => Ok(()),
        }
    }

    fn parse<T: DeserializeOwned>(&mut self) -> anyhow::Result<Option<T>> {
        loop {
            self.line += 1;
            let mut text = String::new();
            let read = self.file.by_ref().take(LONGEST_LINE).read_line(&mut text);
            match read.map_err(|error| self.fault(error))? as u64 {
                0 => return Ok(None),
                LONGEST_LINE => return Err(self.fault("longer than the limit of 16 MiB")),
                _ if text.trim().is_empty() => continue,
                _ => {}
            }
            return match serde_json::from_str(text.trim_start_matches('\u{feff}')) {
                Err(error) if error.is_eof() && !text.ends_with('\n') && self.line > 1 => {
                    warn(format!(
                        "line {} was cut short as it was written, and is left out",
                        self.line
                    ));
                    Ok(None)
                }
                parsed => parsed.map(Some).map_err(|error| self.fault(error)),
            };
        }
    }

    pub fn next_step(&mut self) -> anyhow::Result<Option<Step>> {
        let Some(step) = self.parse::<Step>()? else { return Ok(None) };
        if step.at < self.at {
            return Err(self.fault("time runs backwards"));
        }
        self.at = step.at;
        self.check(&step.event).map(|()| Some(step))
    }
}
