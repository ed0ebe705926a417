//! Settings in kernel files, each logged with its old value before it is first changed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::cgroups;
use crate::procs::text;
use crate::undo::{Change, UndoLog};

/// The changes that one owner has in force, oldest first.
#[derive(Debug, Default)]
pub(crate) struct Knobs(Vec<Change>);

fn write(file: &Path, value: &str) -> io::Result<()> {
    cgroups::write(file.parent().unwrap_or(file), cgroups::name(file), format!("{value}\n"))
}

/// Writes the first of `old` that is accepted, unless the file or its cgroup has gone.
pub(crate) fn put_back(file: &Path, inode: u64, old: &[String]) -> io::Result<bool> {
    if !file.exists() || file.parent().and_then(cgroups::inode) != Some(inode) {
        return Ok(false);
    }
    let first = Err(io::ErrorKind::InvalidData.into());
    old.iter().fold(first, |done, value| done.or_else(|_| write(file, value))).map(|()| true)
}

/// Switches a controller off for a cgroup's children. The kernel refuses if one of them has passed
/// it on since, and then it is theirs.
pub(crate) fn disable(dir: &Path, controller: &str) -> bool {
    cgroups::write(dir, "cgroup.subtree_control", format!("-{controller}")).is_ok()
}

/// Removes a resctrl group of ours. Its tasks return to the default one.
pub(crate) fn remove_class(dir: &Path) -> io::Result<bool> {
    let ours = cgroups::name(dir).starts_with(cgroups::PREFIX) && dir.exists();
    ours.then(|| fs::remove_dir(dir)).transpose().map(|_| ours)
}

impl Knobs {
    pub fn record(&mut self, log: &mut UndoLog, change: Change) -> io::Result<()> {
        if !self.0.contains(&change) {
            log.record(std::slice::from_ref(&change))?;
            self.0.push(change);
        }
        Ok(())
    }

    pub fn changes(&self) -> &[Change] {
        &self.0
    }

    /// What a file held before we first wrote it.
    pub fn original(&self, file: &Path) -> Option<String> {
        let logged = self.0.iter().find_map(|change| match change {
            Change::Value(other, _, old) if other == file => old.first().cloned(),
            _ => None,
        });
        logged.or_else(|| Some(text(file)?.trim().to_owned()))
    }

    /// `old` are the values to put back, best first. They matter only the first time.
    pub fn set(
        &mut self,
        log: &mut UndoLog,
        file: PathBuf,
        value: &str,
        old: Vec<String>,
    ) -> io::Result<()> {
        if text(&file).is_some_and(|now| now.trim() == value) {
            return Ok(());
        }
        if !self.0.iter().any(|change| matches!(change, Change::Value(other, ..) if *other == file))
        {
            let inode = file.parent().and_then(cgroups::inode).ok_or(io::ErrorKind::NotFound)?;
            self.record(log, Change::Value(file.clone(), inode, old))?;
        }
        write(&file, value)
    }

    /// Has a cgroup v2 controller reach `dir`, from as far up as it takes.
    pub fn enable(&mut self, log: &mut UndoLog, dir: &Path, controller: &str) -> io::Result<()> {
        let offered = text(dir.join("cgroup.controllers"));
        let offered = offered
            .ok_or_else(|| io::Error::other(format!("there is no {controller} controller")))?;
        let Some(parent) =
            dir.parent().filter(|_| !offered.split_whitespace().any(|name| name == controller))
        else {
            return Ok(());
        };
        self.enable(log, parent, controller)?;
        self.record(log, Change::Controller(parent.into(), controller.into()))?;
        cgroups::write(parent, "cgroup.subtree_control", format!("+{controller}"))
    }

    /// Undoes the chosen changes, newest first. One that fails is kept for the next attempt.
    pub fn undo(
        &mut self,
        procs: &crate::procs::Procs,
        log: &mut UndoLog,
        chosen: impl Fn(&Change) -> bool,
    ) {
        for at in (0..self.0.len()).rev() {
            match chosen(&self.0[at]).then(|| crate::undo::undo_setting(procs, &self.0[at])) {
                Some(Ok(_)) => log.settle(&[self.0.remove(at)]),
                Some(Err(error)) => {
                    log.failures += 1;
                    tracing::warn!("cannot undo {:?}: {error}", self.0[at]);
                }
                None => {}
            }
        }
    }
}
