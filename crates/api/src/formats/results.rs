//! The directory that `run --results` fills: one folder for each job, with its `stdout`, its `stderr`
//! and, once it has ended, `result.json`. A folder is named after its command and not its place in the
//! list, so the list can be edited between two runs.

use std::collections::BTreeMap;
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

use super::listing::Listing;
use super::record::{self, FILE as RESULT, LOGS, Record, VERSION};
pub use super::record::{Cut, Usage, Values};
use super::running;
use crate::base::signals::shell_code;
use crate::base::{bad, warn};

/// What a result is renamed to when a fresh run is to do its job again.
const SUPERSEDED: &str = "superseded.json";
/// The runs that use the directory share a lock on this, and the keepers of their jobs one on the directory itself.
const LOCK: &str = ".lock";
/// So many bytes of a command go into its folder's name.
const LONGEST_STEM: usize = 60;
/// How often a job that has no keeper is looked for.
const LOOK_EVERY: Duration = Duration::from_millis(100);
/// As `timeout` reports it.
const TIMED_OUT: u8 = 124;

/// The status that is reported for a job.
pub fn exit_code(status: ExitStatus, cut: Option<Cut>) -> u8 {
    if cut == Some(Cut::Timeout) { TIMED_OUT } else { shell_code(status) }
}

pub struct Finish {
    pub status: ExitStatus,
    pub cut: Option<Cut>,
    pub started: SystemTime,
    pub wall: Duration,
    pub usage: Usage,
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
    pub values: Values,
    pub attempt: u32,
    /// A success that started at this time or later makes this attempt needless.
    #[serde(with = "humantime_serde")]
    pub counts_from: SystemTime,
}

/// The errors of [`Entry::begin`] for a job that another run is at work on, and one that it has done.
pub const IN_HAND: i32 = libc::EINPROGRESS;
pub const DONE: i32 = libc::EALREADY;

fn is_locked(file: &File) -> bool {
    // Some network file systems have no locks.
    matches!(file.try_lock(), Err(TryLockError::WouldBlock))
}

/// Whether some process of the job in this folder is alive, or could still write its logs.
fn is_at_work(folder: &Path) -> bool {
    // Opening would wait if a log has been replaced by a pipe.
    let logs = LOGS.into_iter().map(|log| folder.join(log)).filter(|log| log.is_file());
    logs.filter_map(|log| File::open(log).ok()).any(|log| is_locked(&log))
        || running::is_alive(folder)
}

/// Whether an attempt at the job in this folder would meet [`IN_HAND`].
pub fn is_in_hand(folder: &Path) -> bool {
    File::open(folder).is_ok_and(|folder| is_locked(&folder)) || is_at_work(folder)
}

impl Entry {
    /// Returns locks to hold until the result is written, and the two logs. A retry adds to them.
    pub fn begin(&self) -> io::Result<([File; 2], [File; 2])> {
        fs::create_dir_all(&self.dir)?;
        let (claim, folder) = (File::open(self.dir.join(".."))?, File::open(&self.dir)?);
        let _ = claim.try_lock_shared();
        if is_locked(&folder) || is_at_work(&self.dir) {
            return Err(io::Error::from_raw_os_error(IN_HAND));
        }
        let counts = |it: Success| it.started >= self.counts_from && it.directory == self.directory;
        if success(&self.dir).ok().flatten().is_some_and(counts) {
            return Err(io::Error::from_raw_os_error(DONE));
        }
        for earlier in [RESULT, SUPERSEDED] {
            unless_absent(fs::remove_file(self.dir.join(earlier)))?;
        }
        let (mut options, is_first) = (File::options(), self.attempt == 1);
        options.write(true).create(true).truncate(is_first).append(!is_first);
        let logs = [options.open(self.dir.join(LOGS[0]))?, options.open(self.dir.join(LOGS[1]))?];
        // The relay keeps these locks while the job can write, whatever becomes of its keeper.
        logs.iter().for_each(|log| _ = log.try_lock_shared());
        Ok(([claim, folder], logs))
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
            values: self.values.clone(),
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

/// One run's use of the directory.
pub struct Results {
    _lock: File,
    listing: Listing,
    /// No other run was using it as this one began.
    is_alone: bool,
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
        let is_alone = !is_locked(&lock);
        if !is_alone {
            warn(format!("another run is using {}, so these jobs join its queue", dir.display()));
        } else if is_locked(&claims) {
            warn(format!(
                "waiting for the jobs of an earlier run, which still write to {}",
                dir.display()
            ));
            claims.lock()?;
        }
        let listing = Listing::open(dir, is_alone).map_err(|error| unusable(&error))?;
        let _ = lock.lock_shared();
        Ok(Self { _lock: lock, listing, is_alone })
    }

    /// Notes that this run has the job of this folder.
    pub fn list(&mut self, folder: &Path, command: String, values: &Values) -> anyhow::Result<()> {
        let unlisted = |error| bad(format!("cannot list the job of {}: {error}", folder.display()));
        self.listing.add(folder, command, values).map_err(unlisted)
    }

    /// Waits for a job of an earlier run that has outlived its keeper.
    pub fn await_stray(&self, folder: &Path) {
        if self.is_alone && is_at_work(folder) {
            warn(format!(
                "waiting for a job of an earlier run, which is still at work in {}",
                folder.display()
            ));
            while is_at_work(folder) {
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
    /// How often each command's hash has been met, since a command may be listed twice.
    named: BTreeMap<u64, u32>,
}

impl Folders {
    pub fn of(dir: &Path) -> Self {
        Self { dir: dir.into(), named: BTreeMap::new() }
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
        let count = self.named.entry(hash.finish()).and_modify(|count| *count += 1).or_insert(1);
        self.dir.join(if *count == 1 { name } else { format!("{name}-{count}") })
    }
}

pub struct Success {
    pub directory: Option<PathBuf>,
    pub started: SystemTime,
    pub wall: Duration,
}

/// The job in this folder, if it has succeeded.
pub fn success(folder: &Path) -> anyhow::Result<Option<Success>> {
    let record = record::read(folder)?.filter(Record::has_succeeded);
    Ok(record.and_then(|Record { directory, started, wall_s, .. }| {
        Some(Success { directory, started, wall: Duration::try_from_secs_f64(wall_s).ok()? })
    }))
}
