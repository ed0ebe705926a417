//! The directory that `run --results` fills: one folder for each job, with its `stdout`, its `stderr`
//! and, once it has ended, `result.json`. A folder is named after its command and not its place in the
//! list, so the list can be edited between two runs.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, TryLockError};
use std::hash::Hasher;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::running;
use crate::base::signals::shell_code;
use crate::base::{bad, warn};

const VERSION: u32 = 1;
const RESULT: &str = "result.json";
/// What a result is renamed to when a fresh run is to do its job again.
const SUPERSEDED: &str = "superseded.json";
const LOGS: [&str; 2] = ["stdout", "stderr"];
/// The `run` that uses the directory locks this. The keepers of its jobs lock the directory itself.
const LOCK: &str = ".lock";
/// So many bytes of a command go into its folder's name.
const LONGEST_STEM: usize = 60;
/// How often a job that has no keeper is looked for.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// As `timeout` reports it.
const TIMED_OUT: u8 = 124;

/// Why a job was told to end.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cut {
    Timeout,
    Halt,
    Signal,
}

/// The status that is reported for a job.
pub fn exit_code(status: ExitStatus, cut: Option<Cut>) -> u8 {
    if cut == Some(Cut::Timeout) { TIMED_OUT } else { shell_code(status) }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Usage {
    pub user_s: f64,
    pub system_s: f64,
    /// The resident memory of its largest process.
    pub peak_bytes: u64,
}

pub struct Finish {
    pub status: ExitStatus,
    pub cut: Option<Cut>,
    pub started: SystemTime,
    pub wall: Duration,
    pub usage: Usage,
}

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    name: String,
    command: String,
    #[serde(default, with = "crate::base::any_path::optional")]
    directory: Option<PathBuf>,
    exit_code: u8,
    signal: Option<i32>,
    cut_short: Option<Cut>,
    attempt: u32,
    #[serde(with = "humantime_serde")]
    started: SystemTime,
    wall_s: f64,
    #[serde(flatten)]
    usage: Usage,
}

/// One attempt at a job, and where it is to be saved.
#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "crate::base::any_path")]
    pub dir: PathBuf,
    pub name: String,
    pub command: String,
    /// Where it runs.
    #[serde(with = "crate::base::any_path::optional")]
    pub directory: Option<PathBuf>,
    pub attempt: u32,
}

impl Entry {
    /// Returns a lock to hold until the result is written, and the two logs. A retry adds to them.
    pub fn begin(&self) -> io::Result<(File, [File; 2])> {
        fs::create_dir_all(&self.dir)?;
        let claim = File::open(self.dir.join(".."))?;
        // Some network file systems have no locks.
        let _ = claim.try_lock_shared();
        for earlier in [RESULT, SUPERSEDED] {
            unless_absent(fs::remove_file(self.dir.join(earlier)))?;
        }
        let (mut options, is_first) = (File::options(), self.attempt == 1);
        options.write(true).create(true).truncate(is_first).append(!is_first);
        let logs = [options.open(self.dir.join(LOGS[0]))?, options.open(self.dir.join(LOGS[1]))?];
        // The relay keeps these locks while the job can write, whatever becomes of its keeper.
        logs.iter().for_each(|log| _ = log.try_lock_shared());
        Ok((claim, logs))
    }

    pub fn note_running(&self, pids: &[i32]) {
        running::write(&self.dir, pids);
    }

    pub fn note_ended(&self) {
        running::remove(&self.dir);
    }

    pub fn end(&self, finish: &Finish) -> io::Result<()> {
        let record = Record {
            version: VERSION,
            name: self.name.clone(),
            command: self.command.clone(),
            directory: self.directory.clone(),
            exit_code: exit_code(finish.status, finish.cut),
            signal: finish.status.signal(),
            cut_short: finish.cut,
            attempt: self.attempt,
            started: finish.started,
            wall_s: finish.wall.as_secs_f64(),
            usage: finish.usage,
        };
        let draft = self.dir.join("result.new");
        fs::write(&draft, serde_json::to_string_pretty(&record)? + "\n")?;
        fs::rename(draft, self.dir.join(RESULT))
    }
}

fn unless_absent(done: io::Result<()>) -> io::Result<()> {
    done.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// The directory is ours for as long as this lasts.
pub struct Results {
    _lock: File,
}

impl Results {
    /// Waits for the jobs of a `run` that was killed, so that none of them is started a second time.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        let unusable = |cause: &dyn std::fmt::Display| {
            bad(format!("cannot keep results in {}: {cause}", dir.display()))
        };
        let open = || {
            fs::create_dir_all(dir)?;
            io::Result::Ok((File::create(dir.join(LOCK))?, File::open(dir)?))
        };
        let (lock, claims) = open().map_err(|error| unusable(&error))?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(unusable(&"another run is using it"));
        }
        if let Err(TryLockError::WouldBlock) = claims.try_lock() {
            warn(format!(
                "waiting for the jobs of an earlier run, which still write to {}",
                dir.display()
            ));
            claims.lock()?;
        }
        Ok(Self { _lock: lock })
    }

    /// Waits for a job of an earlier run that has outlived its keeper.
    pub fn await_stray(&self, folder: &Path) {
        let is_held = |log: &str| {
            // Opening would wait if a log has been replaced by a pipe.
            let log = Some(folder.join(log))
                .filter(|log| log.is_file())
                .and_then(|log| File::open(log).ok());
            log.is_some_and(|log| matches!(log.try_lock(), Err(TryLockError::WouldBlock)))
        };
        let is_at_work = || LOGS.into_iter().any(is_held) || running::is_alive(folder);
        if is_at_work() {
            warn(format!(
                "waiting for a job of an earlier run, which is still at work in {}",
                folder.display()
            ));
            while is_at_work() {
                std::thread::sleep(LOOK_EVERY);
            }
        }
    }

    /// A fresh run is to do this job again. Should it not get that far, the old result must not count.
    pub fn supersede(&self, folder: &Path) -> anyhow::Result<()> {
        unless_absent(fs::rename(folder.join(RESULT), folder.join(SUPERSEDED))).map_err(|error| {
            bad(format!("cannot replace the result in {}: {error}", folder.display()))
        })
    }
}

/// Names the jobs' folders.
pub struct Folders {
    dir: PathBuf,
    /// How often each name has been given out, since a command may be listed twice.
    named: HashMap<String, u32>,
}

impl Folders {
    pub fn of(dir: &Path) -> Self {
        Self { dir: dir.into(), named: HashMap::new() }
    }

    /// The folder of the next job that has this command.
    pub fn next(&mut self, command: &OsStr) -> PathBuf {
        let mut hash = fnv::FnvHasher::default();
        hash.write(command.as_bytes());
        let text = command.to_string_lossy();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '.');
        let words: Vec<&str> =
            words.map(|w| w.trim_start_matches('.')).filter(|w| !w.is_empty()).collect();
        let mut stem = words.join("_");
        stem.truncate(LONGEST_STEM);
        let name =
            format!("{}-{:016x}", if stem.is_empty() { "job" } else { &stem }, hash.finish());
        let count = self.named.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1);
        self.dir.join(if *count == 1 { name } else { format!("{name}-{count}") })
    }
}

pub struct Success {
    pub directory: Option<PathBuf>,
    pub started: SystemTime,
    pub wall: Duration,
}

/// The job in this folder, if it has succeeded. A job that was told to end has not,
/// whatever its status, and nor has one whose result was damaged.
pub fn success(folder: &Path) -> anyhow::Result<Option<Success>> {
    let path = folder.join(RESULT);
    let text = match fs::read_to_string(&path) {
        Err(e) if matches!(e.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
            return Ok(None);
        }
        read => read.map_err(|error| bad(format!("cannot read {}: {error}", path.display())))?,
    };
    let value: Value =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default();
    if let Some(version) = value["version"].as_u64().filter(|version| *version > u64::from(VERSION))
    {
        let path = path.display();
        return Err(bad(format!("{path} has version {version}, and this release reads {VERSION}")));
    }
    let record =
        Record::deserialize(value).ok().filter(|r| r.exit_code == 0 && r.cut_short.is_none());
    Ok(record.and_then(|Record { directory, started, wall_s, .. }| {
        Some(Success { directory, started, wall: Duration::try_from_secs_f64(wall_s).ok()? })
    }))
}
