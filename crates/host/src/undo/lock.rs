//! The lock on a runtime directory, and the reasons why one cannot be used.

use std::fs::{File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::procfs::procs::{Procs, text};

/// The version of the undo log.
pub(crate) const VERSION: u32 = 4;
/// How long to wait for a lock that a guardian or a `restore` holds.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

/// Why the runtime directory cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum UndoError {
    /// Another process has it.
    #[error("a daemon (pid {1}) is already running in {0}")]
    Busy(PathBuf, String),
    /// A file in it is out of reach.
    #[error("cannot use {0}: {1}")]
    Io(PathBuf, io::Error),
    /// Its log is from a later release.
    #[error("{0} has version {1}, and this release reads {VERSION}; run the newer `restore`")]
    Version(PathBuf, u32),
    /// Some changes remain. The log is kept, for another attempt.
    #[error("could not undo everything in {0}: {1}")]
    Incomplete(PathBuf, String),
    /// Part of the log is lost. What could be found was undone, and the log is kept.
    #[error(
        "{0} is damaged ({1}), so it does not list every change. {2} processes and cgroups were \
         freed. A unit or container may still be frozen or limited, and `ps -o pid,stat,args -e` \
         shows what is still stopped. Remove the file when you have checked"
    )]
    Damaged(PathBuf, String, usize),
}

/// The sole right to a runtime directory, for as long as this is held.
#[derive(Debug)]
pub struct Lock {
    pub(crate) dir: PathBuf,
    pub(crate) file: File,
}

/// Whether `dir` still names the directory that was opened, and not a later one.
pub(crate) fn is_same(opened: &File, dir: &Path) -> bool {
    let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
    opened
        .metadata()
        .map(identity)
        .is_ok_and(|ours| dir.metadata().map(identity).ok() == Some(ours))
}

impl Lock {
    /// Whether the directory has been removed or replaced. Whatever is at its path now is someone else's.
    pub fn is_lost(&self) -> bool {
        !is_same(&self.file, &self.dir)
    }

    /// Fails at once if a live daemon holds the directory, and waits for anyone else.
    pub fn acquire(proc_root: &Path, dir: &Path) -> Result<Self, UndoError> {
        let failed = |error| UndoError::Io(dir.into(), error);
        // The directory itself is locked, which works even when it is full or read-only.
        let file = File::open(dir).map_err(failed)?;
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { dir: dir.into(), file }),
                Err(TryLockError::Error(error)) => return Err(failed(error)),
                Err(TryLockError::WouldBlock) => {}
            }
            let holder = text(dir.join("pid")).and_then(|pid| pid.trim().parse().ok());
            let alive = |pid: &i32| {
                Procs::new(proc_root).file(*pid, "cmdline").is_some_and(|c| !c.is_empty())
            };
            match holder.filter(alive) {
                Some(pid) => return Err(UndoError::Busy(dir.into(), pid.to_string())),
                None if began.elapsed() > LOCK_PATIENCE => {
                    return Err(UndoError::Busy(dir.into(), "unknown".into()));
                }
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }
}
