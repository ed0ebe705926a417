//! Settings in kernel files, each logged with its old value before it is first changed.

use std::io;
use std::path::{Path, PathBuf};

use super::log::{Change, UndoLog};
use super::{restore, settings};
use crate::cgroup;
use crate::procfs::procs::{Procs, text};

/// The changes that one owner has in force, oldest first.
#[derive(Debug, Default)]
pub(crate) struct LoggedSettings(Vec<Change>);

impl LoggedSettings {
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

    /// A unit that has restarted has the same files in a new cgroup, of which nothing is logged.
    fn logged(&self, file: &Path) -> Option<&[String]> {
        let now = file.parent().and_then(cgroup::inode)?;
        self.0.iter().find_map(|change| match change {
            Change::Value(other, inode, old) if other == file && *inode == now => Some(&old[..]),
            _ => None,
        })
    }

    /// What a file held before we first wrote it.
    pub fn original(&self, file: &Path) -> Option<String> {
        let logged = self.logged(file).and_then(<[String]>::first).cloned();
        logged.or_else(|| Some(text(file)?.trim().to_owned()))
    }

    /// Logs the values to put back, best first, unless some are logged already.
    pub fn keep(&mut self, log: &mut UndoLog, file: &Path, old: Vec<String>) -> io::Result<()> {
        if self.logged(file).is_some() {
            return Ok(());
        }
        self.forget(log, |change| matches!(change, Change::Value(other, ..) if other == file));
        let inode = file.parent().and_then(cgroup::inode).ok_or(io::ErrorKind::NotFound)?;
        self.record(log, Change::Value(file.into(), inode, old))
    }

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
        self.keep(log, &file, old).and_then(|()| settings::write(&file, value))
    }

    /// Drops the chosen changes, which need no undoing.
    pub fn forget(&mut self, log: &mut UndoLog, chosen: impl Fn(&Change) -> bool) {
        log.settle(&self.0.extract_if(.., |change| chosen(change)).collect::<Vec<_>>());
    }

    /// Has a cgroup v2 controller reach `dir`, from as far up as it takes.
    pub fn enable(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        dir: &Path,
        controller: &str,
    ) -> io::Result<()> {
        let offered = text(dir.join("cgroup.controllers"));
        let offered = offered
            .ok_or_else(|| io::Error::other(format!("there is no {controller} controller")))?;
        let Some(parent) =
            dir.parent().filter(|_| !offered.split_whitespace().any(|name| name == controller))
        else {
            return Ok(());
        };
        self.enable(procs, log, parent, controller)?;
        self.record(log, Change::Controller(parent.into(), controller.into()))?;
        settings::switch(procs, parent, '+', controller)
    }

    /// Undoes the chosen changes, newest first. One that fails is kept for the next attempt.
    pub fn undo(&mut self, procs: &Procs, log: &mut UndoLog, chosen: impl Fn(&Change) -> bool) {
        for at in (0..self.0.len()).rev() {
            match chosen(&self.0[at]).then(|| restore::undo_setting(procs, &self.0[at])) {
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
