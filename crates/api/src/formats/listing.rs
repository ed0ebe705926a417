//! The file `.jobs` in a results directory, where each run lists its jobs, and the state of every job there.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::record::{self, Cut, Values};
use super::running::{self, Owner};
use crate::base::bad;

const VERSION: u32 = 1;
const FILE: &str = ".jobs";

/// One line of the file.
#[derive(Serialize, Deserialize)]
struct Listed {
    version: u32,
    /// Its name in the directory, which is ASCII.
    folder: String,
    command: String,
    values: Values,
    /// The run that has it in its queue, and when that began.
    run: Owner,
    #[serde(with = "humantime_serde")]
    since: SystemTime,
}

/// One run's hold on the file.
pub(super) struct Listing {
    file: File,
    run: Owner,
    since: SystemTime,
}

impl Listing {
    /// A run that `is_alone` drops what earlier ones listed. Their jobs that have run are known by their folders.
    pub fn open(dir: &Path, is_alone: bool) -> io::Result<Self> {
        let file = File::options().append(true).create(true).open(dir.join(FILE))?;
        if is_alone {
            file.set_len(0)?;
        }
        Ok(Self { file, run: Owner::us(), since: SystemTime::now() })
    }

    pub fn add(&mut self, folder: &Path, command: String, values: &Values) -> io::Result<()> {
        let folder = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let (values, run, since) = (values.clone(), self.run.clone(), self.since);
        let line = serde_json::to_string(&Listed {
            version: VERSION,
            folder,
            command,
            values,
            run,
            since,
        })?;
        // In one write, since another run may be adding to it too.
        self.file.write_all((line + "\n").as_bytes())
    }
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Done,
    Failed,
    Running,
    Waiting,
    /// It was interrupted, or its run ended before it started.
    Unfinished,
}

/// One job of a results directory.
pub struct JobState {
    pub folder: PathBuf,
    /// It is empty for an unfinished job that no run lists any more.
    pub command: String,
    pub values: Values,
    pub state: State,
    pub exit_code: Option<u8>,
    /// How long it took, or has run.
    pub wall: Option<Duration>,
    pub peak_bytes: Option<u64>,
    started: Option<SystemTime>,
}

/// `listed` has whether its run is alive.
fn state_of(folder: PathBuf, listed: Option<(Listed, bool)>) -> anyhow::Result<JobState> {
    // In this order, a job that ends meanwhile is still seen as one or the other.
    let (age, record) = (running::age(&folder), record::read(&folder)?);
    let waits_since =
        listed.as_ref().and_then(|(listed, is_alive)| is_alive.then_some(listed.since));
    let state = match &record {
        Some(record) if record.has_succeeded() => State::Done,
        None if age.is_some() => State::Running,
        Some(record) if waits_since > Some(record.started) => State::Waiting,
        None if waits_since.is_some() => State::Waiting,
        Some(record) if !matches!(record.cut_short, Some(Cut::Signal | Cut::Halt)) => State::Failed,
        _ => State::Unfinished,
    };
    let named = listed.map(|(listed, _)| (listed.command, listed.values));
    let (command, values) = named
        .or(record.as_ref().map(|it| (it.command.clone(), it.values.clone())))
        .unwrap_or_default();
    let record = record.filter(|_| state != State::Waiting);
    Ok(JobState {
        folder,
        command,
        values,
        state,
        exit_code: record.as_ref().map(|record| record.exit_code),
        wall: record.as_ref().map_or(age, |record| Duration::try_from_secs_f64(record.wall_s).ok()),
        peak_bytes: record.as_ref().map(|record| record.usage.peak_bytes),
        started: record.map(|record| record.started),
    })
}

/// Every job of the directory: those of earlier runs by when they started, and then the listed ones in order.
pub fn jobs(dir: &Path) -> anyhow::Result<Vec<JobState>> {
    let unreadable = |error: io::Error| bad(format!("cannot read {}: {error}", dir.display()));
    let folders = fs::read_dir(dir).map_err(unreadable)?.flatten();
    let lines =
        File::open(dir.join(FILE)).into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
    // A line that a killed run left unfinished is passed over.
    let lines =
        lines.map_while(Result::ok).filter_map(|line| serde_json::from_slice::<Listed>(&line).ok());
    let (mut listed, mut places, mut runs) =
        (Vec::<(Listed, bool)>::new(), HashMap::new(), HashMap::new());
    for job in lines.filter(|job| job.version <= VERSION) {
        let is_alive = *runs.entry(job.run.clone()).or_insert_with(|| job.run.is_alive());
        match *places.entry(OsString::from(&job.folder)).or_insert(listed.len()) {
            new if new == listed.len() => listed.push((job, is_alive)),
            old if is_alive && !listed[old].1 => listed[old] = (job, is_alive),
            _ => {}
        }
    }
    let earlier =
        folders.filter(|entry| !places.contains_key(&entry.file_name())).map(|entry| entry.path());
    let earlier = earlier.filter(|folder| folder.join(record::LOGS[0]).exists());
    let mut all: Vec<JobState> =
        earlier.map(|folder| state_of(folder, None)).collect::<anyhow::Result<_>>()?;
    all.sort_by(|a, b| (a.started, &a.folder).cmp(&(b.started, &b.folder)));
    for job in listed {
        all.push(state_of(dir.join(&job.0.folder), Some(job))?);
    }
    match all.is_empty() {
        true => Err(bad(format!("{} holds no results of `run --results`", dir.display()))),
        false => Ok(all),
    }
}
