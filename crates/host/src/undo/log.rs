//! The undo log.
//!
//! The log is JSON lines: a header, then `{"do": CHANGE}` before each change and
//! `{"done": CHANGE}` once it has been undone. It has to outlive the daemon, not the machine, so
//! it is never synced. The header says how long the log is, so that a reader can tell a last line
//! that a crash cut short, whose change was never made, from a log that has lost its end.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use types::Move;

use super::lock::{Lock, UndoError, VERSION, is_same};
use crate::process::masks::Masks;
use crate::procfs::process::Identity;
use crate::procfs::procs::{Procs, text};

pub(crate) const LOG: &str = "undo.jsonl";
/// The log is rewritten with only its open changes once it has grown by this much.
const SLACK: usize = 64 * 1024;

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
    /// puts it back. This and the next five are since version 3.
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
    /// We made this cgroup for the priority gate, moved threads into it from its parent, and may be
    /// holding them back. Since version 4.
    Gate(PathBuf),
}

#[derive(Deserialize)]
struct Header {
    version: u32,
    boot_id: String,
    /// The bytes that have been written in full.
    length: Option<usize>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Do(Change),
    Done(Change),
}

#[derive(Debug)]
pub(crate) struct UndoLog {
    path: PathBuf,
    dir: File,
    /// As JSON.
    boot_id: String,
    /// `None` after a failed write, which may have left half a line.
    file: Option<File>,
    length: usize,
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
            let mut log = Self {
                path: path.clone(),
                dir: File::open(&lock.dir)?,
                boot_id: serde_json::to_string(&boot_id(procs.root()))?,
                file: None,
                length: 0,
                appended: 0,
                open: vec![],
                failures: 0,
            };
            fs::write(lock.dir.join("pid"), format!("{}\n", std::process::id()))?;
            log.rewrite().map(|()| log)
        };
        begin().map_err(|error| UndoError::Io(path.clone(), error))
    }

    /// Always of the same size, since it is written over in place.
    fn header(&self, length: usize) -> String {
        format!("{{\"version\":{VERSION},\"boot_id\":{},\"length\":{length:12}}}\n", self.boot_id)
    }

    fn rewrite(&mut self) -> io::Result<()> {
        if !self.path.parent().is_some_and(|dir| is_same(&self.dir, dir)) {
            return Err(io::Error::other("its directory has been removed"));
        }
        let draft = self.path.with_extension("new");
        let mut options = OpenOptions::new();
        let mut file = options.write(true).create(true).truncate(true).mode(0o600).open(&draft)?;
        let open = lines(&self.open, Line::Do)?;
        let length = self.header(0).len() + open.len();
        file.write_all((self.header(length) + &open).as_bytes())?;
        fs::rename(draft, &self.path)?;
        (self.file, self.length, self.appended) = (Some(file), length, 0);
        Ok(())
    }

    fn append(&mut self, text: &str) -> io::Result<()> {
        let is_whole = |file: &File| {
            file.metadata().is_ok_and(|now| now.nlink() > 0 && now.len() == self.length as u64)
        };
        if self.appended > SLACK || !self.file.as_ref().is_some_and(is_whole) {
            self.rewrite()?;
        }
        let mut file = self.file.take().ok_or(io::ErrorKind::NotFound)?;
        if !text.is_empty() {
            file.write_all(text.as_bytes())?;
            self.length += text.len();
            file.write_all_at(self.header(self.length).as_bytes(), 0)?;
        }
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
            // A log that someone is deleting is not made again for this alone.
            let unlinked = |file: &File| file.metadata().is_ok_and(|now| now.nlink() == 0);
            if !self.file.as_ref().is_some_and(unlinked) {
                let _ = lines(changes, Line::Done).and_then(|text| self.append(&text));
            }
            changes.iter().for_each(|change| strike(&mut self.open, change));
        }
    }
}

fn strike(open: &mut Vec<Change>, change: &Change) {
    if let Some(at) = open.iter().position(|other| other == change) {
        open.remove(at);
    }
}

/// The changes that a log leaves open, oldest first, and how it is damaged, if it is.
pub(crate) fn read(procs: &Procs, path: &Path) -> Result<(Vec<Change>, Option<String>), UndoError> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok((Vec::new(), None)),
        read => read.map_err(|error| UndoError::Io(path.into(), error))?,
    };
    let mut lines = bytes.split_inclusive(|&byte| byte == b'\n');
    let length = match serde_json::from_slice::<Header>(lines.next().unwrap_or_default()) {
        Ok(header) if header.version > VERSION => {
            return Err(UndoError::Version(path.into(), header.version));
        }
        Ok(header) if header.boot_id != boot_id(procs.root()) => return Ok((Vec::new(), None)),
        Ok(header) => Ok(header.length),
        Err(_) => Err("its first line cannot be read".to_owned()),
    };
    let (mut open, mut damage) = (Vec::new(), length.clone().err());
    let length = length.ok().flatten();
    if length.is_some_and(|length| bytes.len() < length) {
        damage = Some("its end is missing".into());
    }
    for (number, line) in (2..).zip(lines) {
        let is_unfinished = !line.ends_with(b"\n");
        match serde_json::from_slice(line) {
            Ok(Line::Do(change)) => open.push(change),
            Ok(Line::Done(change)) => strike(&mut open, &change),
            // A crash cut it short. Without a length to show that, only a lost `done` is harmless.
            Err(_) if is_unfinished && (length.is_some() || line.starts_with(b"{\"don")) => {}
            Err(_) => damage = damage.or(Some(format!("line {number} cannot be read"))),
        }
    }
    Ok((open, damage))
}
