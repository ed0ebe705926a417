//! Traces: JSON lines with a header, then each event and the plan that came of it.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::Duration;

use scheduler::{Event, Settings};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use types::{Machine, Plan};

use crate::base::sink::Sink;
use crate::base::{bad, open_input, warn};

/// Version 2 added the `settings` event, and counters. Version 3 added migration, 4 the
/// policies, 5 the `unapplied` event, urgent groups, gangs and cycles that outlast an arrival, and 6 leases.
pub const VERSION: u32 = 6;
const LONGEST_LINE: u64 = 16 << 20;
/// A thousand years, which leaves room for the CPU time of a large machine.
const LONGEST_TIME_S: f64 = 3.2e10;
/// How many lines may wait to be written.
const BACKLOG: usize = 8192;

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

/// Opens a trace's file. It is private, because profiles show where a job spends its time.
pub fn create(path: &Path) -> anyhow::Result<File> {
    Ok(Sink::open(path, "trace", 0o600)?.begin()?)
}

/// Writes on a thread of its own, since a pipe or a disk may stall and a slot switch must not.
pub struct Recorder {
    path: PathBuf,
    lines: Option<SyncSender<String>>,
    writer: JoinHandle<()>,
    failure: Arc<OnceLock<String>>,
}

impl Recorder {
    pub fn start(path: &Path, mut file: File, settings: Settings, machine: Machine) -> Self {
        let (lines, queue) = sync_channel::<String>(BACKLOG);
        let failure = Arc::new(OnceLock::new());
        let (noted, named) = (failure.clone(), path.to_owned());
        let writer = std::thread::spawn(move || {
            if let Err(error) = queue.iter().try_for_each(|line| file.write_all(line.as_bytes())) {
                fail(&noted, &named, &error);
            }
        });
        let mut recorder = Self { path: path.into(), lines: Some(lines), writer, failure };
        recorder.write(&Header { trace_version: VERSION, settings, machine });
        recorder
    }

    /// After a failure the trace ends, so that it never has a gap.
    pub fn write(&mut self, line: &impl Serialize) {
        let Some(lines) = &self.lines else { return };
        match serde_json::to_string(line).map(|line| lines.try_send(line + "\n")) {
            Ok(Ok(())) => return,
            Ok(Err(_)) => fail(&self.failure, &self.path, &"it is not being read fast enough"),
            Err(error) => fail(&self.failure, &self.path, &error),
        }
        self.lines = None;
    }

    /// Why the trace is cut short, if it is.
    pub fn failure(&self) -> Option<String> {
        self.failure.get().cloned()
    }

    /// Waits until all is written. Returns the failure, if there was one.
    pub fn finish(self) -> Option<String> {
        drop(self.lines);
        let _ = self.writer.join();
        self.failure.get().cloned()
    }
}

fn fail(failure: &OnceLock<String>, path: &Path, cause: &dyn Display) {
    let message = format!("the trace {} is cut short: {cause}", path.display());
    if failure.set(message.clone()).is_ok() {
        tracing::warn!("{message}");
    }
}

/// Whether any time in it is too long for the scheduler to add up. Each is an object with `secs`.
fn has_huge_time(value: &Value) -> bool {
    match value {
        Value::Array(values) => values.iter().any(has_huge_time),
        Value::Object(fields) => {
            value["secs"].as_f64().is_some_and(|seconds| seconds > LONGEST_TIME_S)
                || fields.values().any(has_huge_time)
        }
        _ => false,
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
            open_input(path).map_err(|e| bad(format!("cannot read {}: {e}", path.display())))?;
        let mut reader = Self { path, file: BufReader::new(file), line: 0, at: Duration::ZERO };
        let header: Value = reader.parse()?.unwrap_or_default();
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

    fn fault(&self, cause: impl Display) -> anyhow::Error {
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
            let json = text.trim_start_matches('\u{feff}');
            if serde_json::from_str(json).is_ok_and(|value| has_huge_time(&value)) {
                return Err(self.fault("a time of more than a thousand years"));
            }
            return match serde_json::from_str(json) {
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
