//! The undo log, and `restore`.
//!
//! The log is JSON lines: a header, then `{"do": CHANGE}` before each change and
//! `{"done": CHANGE}` once it has been undone. It has to outlive the daemon, not the machine, so
//! it is never synced.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use engine::Move;
use serde::{Deserialize, Serialize};

use crate::masks::Masks;
use crate::process::{Identity, Process};
use crate::procs::{Procs, text};
use crate::{affinity, foreign, freezer, knobs, stops};

const VERSION: u32 = 3;
const LOG: &str = "undo.jsonl";
/// The log is rewritten with only its open changes once it has grown by this much.
const SLACK: usize = 64 * 1024;
/// How long to wait for a lock that a guardian or a `restore` holds.
const LOCK_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Change {
    /// We sent SIGSTOP.
    Stop(Identity),
    /// We stopped a child of this process, and it may answer by stopping itself.
    Echo(Identity),
    /// We made this cgroup, moved processes into it from its parent, and may have frozen it.
    Cgroup(PathBuf),
    /// We froze someone else's cgroup, which has this inode. Since version 2.
    Freeze(PathBuf, u64),
    /// We moved this process's threads to other CPUs.
    Affinity(Identity, Move),
    /// We wrote this file, in a directory with this inode. The first of these values that it takes
    /// puts it back. This and the rest are since version 3.
    Value(PathBuf, u64, Vec<String>),
    /// We switched this controller on for this cgroup's children.
    Controller(PathBuf, String),
    /// We made this cgroup for a limit, and moved processes into it from its parent.
    Pen(PathBuf),
    /// We changed this process's affinity from this.
    Masks(Masks),
    /// We made this resctrl group.
    Class(PathBuf),
    /// We gave this process and its descendants a core-scheduling cookie.
    Cookie(Identity),
}

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    boot_id: String,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Do(Change),
    Done(Change),
}

/// Why the runtime directory cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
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
}

/// The sole right to a runtime directory, for as long as this is held.
#[derive(Debug)]
pub struct Lock {
    dir: PathBuf,
    _file: File,
}

impl Lock {
    /// Fails at once if a live daemon holds the directory, and waits for anyone else.
    pub fn acquire(proc_root: &Path, dir: &Path) -> Result<Self, UndoError> {
        let failed = |error| UndoError::Io(dir.into(), error);
        // The directory itself is locked, which works even when it is full or read-only.
        let file = File::open(dir).map_err(failed)?;
        let began = Instant::now();
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Self { dir: dir.into(), _file: file }),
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

#[derive(Debug)]
pub(crate) struct UndoLog {
    path: PathBuf,
    header: String,
    /// `None` after a failed write, which may have left half a line.
    file: Option<File>,
    appended: usize,
    open: Vec<Change>,
    /// Attempts to undo a change that have failed.
    pub failures: u64,
}

/// Names this boot. A PID and a start time mean nothing in another.
pub fn boot_id(proc_root: &Path) -> String {
    text(proc_root.join("sys/kernel/random/boot_id")).unwrap_or_default().trim().to_owned()
}

fn lines(changes: &[Change], line: fn(Change) -> Line) -> io::Result<String> {
    changes.iter().map(|change| Ok(serde_json::to_string(&line(change.clone()))? + "\n")).collect()
}

impl UndoLog {
    /// Begins an empty log. The old one must have been restored.
    pub fn create(procs: &Procs, lock: &Lock) -> Result<Self, UndoError> {
        let path = lock.dir.join(LOG);
        let begin = || {
            let header = serde_json::to_string(&Header {
                version: VERSION,
                boot_id: boot_id(procs.root()),
            })?;
            let mut log = Self {
                path: path.clone(),
                header,
                file: None,
                appended: 0,
                open: vec![],
                failures: 0,
            };
            fs::write(lock.dir.join("pid"), format!("{}\n", std::process::id()))?;
            log.rewrite().map(|()| log)
        };
        begin().map_err(|error| UndoError::Io(path.clone(), error))
    }

    fn rewrite(&mut self) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        file.write_all(format!("{}\n{}", self.header, lines(&self.open, Line::Do)?).as_bytes())?;
        fs::rename(draft, &self.path)?;
        (self.file, self.appended) = (Some(file), 0);
        Ok(())
    }

    fn append(&mut self, text: &str) -> io::Result<()> {
        let linked = |file: &File| file.metadata().is_ok_and(|metadata| metadata.nlink() > 0);
        if self.appended > SLACK || !self.file.as_ref().is_some_and(linked) {
            self.rewrite()?;
        }
        let mut file = self.file.take().ok_or(io::ErrorKind::NotFound)?;
        file.write_all(text.as_bytes())?;
        (self.file, self.appended) = (Some(file), self.appended + text.len());
        Ok(())
    }

    fn write(&mut self, text: &str) -> io::Result<()> {
        self.append(text).map_err(|error| {
            io::Error::new(error.kind(), format!("cannot write {}: {error}", self.path.display()))
        })
    }

    /// Call before relying on an old record: the log may have been deleted since.
    pub fn check(&mut self) -> io::Result<()> {
        self.write("")
    }

    /// Call before making the changes, and do not make them if this fails.
    pub fn record(&mut self, changes: &[Change]) -> io::Result<()> {
        if !changes.is_empty() {
            self.write(&lines(changes, Line::Do)?)?;
            self.open.extend_from_slice(changes);
        }
        Ok(())
    }

    /// Call after undoing the changes. If this is lost they are undone twice, which is harmless.
    pub fn settle(&mut self, changes: &[Change]) {
        if !changes.is_empty() {
            let _ = lines(changes, Line::Done).and_then(|text| self.append(&text));
            changes.iter().for_each(|change| strike(&mut self.open, change));
        }
    }
}

fn strike(open: &mut Vec<Change>, change: &Change) {
    if let Some(at) = open.iter().position(|other| other == change) {
        open.remove(at);
    }
}

/// What [`restore`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Restored {
    /// Processes sent SIGCONT, and registered cgroups thawed.
    pub resumed: usize,
    /// Cgroups thawed and removed.
    pub cgroups: usize,
    /// Processes put back on their own CPUs.
    pub affinities: usize,
    /// Settings of cgroups and of resctrl put back.
    pub settings: usize,
}

impl std::ops::AddAssign for Restored {
    fn add_assign(&mut self, other: Self) {
        self.resumed += other.resumed;
        self.cgroups += other.cgroups;
        self.affinities += other.affinities;
        self.settings += other.settings;
    }
}

/// The changes that a log leaves open, oldest first.
fn read(procs: &Procs, path: &Path) -> Result<Vec<Change>, UndoError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        read => read.map_err(|error| UndoError::Io(path.into(), error))?,
    };
    let mut open = Vec::new();
    for line in bytes.split(|&byte| byte == b'\n') {
        // A line that does not parse was cut short by a crash, before its change was made.
        match (serde_json::from_slice(line), serde_json::from_slice::<Header>(line)) {
            (Ok(Line::Do(change)), _) => open.push(change),
            (Ok(Line::Done(change)), _) => strike(&mut open, &change),
            (_, Ok(header)) if header.version > VERSION => {
                return Err(UndoError::Version(path.into(), header.version));
            }
            (_, Ok(header)) if header.boot_id != boot_id(procs.root()) => break,
            _ => {}
        }
    }
    Ok(open)
}

/// Undoes a change that a limit made, and says whether there was anything to do.
pub(crate) fn undo_setting(procs: &Procs, change: &Change) -> io::Result<bool> {
    match change {
        Change::Value(file, inode, old) => knobs::put_back(file, *inode, old),
        Change::Controller(dir, controller) => Ok(knobs::disable(procs, dir, controller)),
        Change::Pen(dir) => freezer::dissolve(dir),
        Change::Class(dir) => knobs::remove_class(dir),
        Change::Cookie(who) => crate::cookies::take_back(procs, *who),
        _ => Ok(false),
    }
}

/// Undoes what a daemon left in a runtime directory: resumes everything first, then undoes the
/// rest. It is safe to call any number of times.
pub fn restore(proc_root: &Path, lock: &Lock) -> Result<Restored, UndoError> {
    let (procs, path) = (Procs::new(proc_root), lock.dir.join(LOG));
    let open = read(&procs, &path)?;
    let (mut restored, mut failures) = (Restored::default(), Vec::new());
    let mut tally = |count: &mut usize, change: &Change, outcome: io::Result<bool>| match outcome {
        Ok(acted) => *count += usize::from(acted),
        Err(error) => failures.push(format!("{change:?}: {error}")),
    };
    let with = |identity: &Identity, act: &dyn Fn(&Process) -> io::Result<bool>| {
        Process::find(&procs, *identity)?.map_or(Ok(false), |process| act(&process))
    };
    // Newest first, so that children run again before their parents can see them stopped.
    for change in open.iter().rev() {
        let outcome = match change {
            Change::Stop(who) => with(who, &|process| stops::lift(&procs, process)),
            Change::Echo(who) => with(who, &|process| stops::lift_echo(&procs, process)),
            Change::Cgroup(dir) => freezer::thaw(dir).map(|()| false),
            Change::Freeze(dir, inode) => foreign::thaw(dir, *inode),
            _ => continue,
        };
        tally(&mut restored.resumed, change, outcome);
    }
    for change in open.iter().rev() {
        match change {
            Change::Cgroup(dir) => tally(&mut restored.cgroups, change, freezer::dissolve(dir)),
            Change::Affinity(who, moved) => {
                let back = |process: &Process| affinity::undo(&procs, process.pid(), moved);
                tally(&mut restored.affinities, change, with(who, &back));
            }
            Change::Masks(_) => {}
            Change::Pen(_) => tally(&mut restored.cgroups, change, undo_setting(&procs, change)),
            _ => tally(&mut restored.settings, change, undo_setting(&procs, change)),
        }
    }
    // Last, since leaving a cpuset overwrites affinity.
    let masks = || {
        open.iter()
            .filter_map(|c| if let Change::Masks(masks) = c { Some((c, masks)) } else { None })
    };
    let recorded: Vec<i32> = masks().map(|(_, masks)| masks.who.pid).collect();
    for (change, masks) in masks() {
        tally(&mut restored.affinities, change, masks.put_back(&procs, &recorded));
    }
    if !failures.is_empty() {
        return Err(UndoError::Incomplete(path, failures.join("; ")));
    }
    // Should these stay, on a read-only file system, the next restore finds nothing left to do.
    let _ = (fs::remove_file(path), fs::remove_file(lock.dir.join("pid")));
    Ok(restored)
}
