//! Settings in kernel files, each logged with its old value before it is first changed.

use std::path::{Path, PathBuf};
use std::{fs, io};

use engine::CpuSet;

use crate::procs::{Procs, text};
use crate::undo::{Change, UndoLog};
use crate::{cgroups, masks};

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
    // A cgroup v1 cpuset takes no CPU that has gone offline.
    let online = || {
        let parent: CpuSet =
            text(file.parent()?.parent()?.join("cpuset.effective_cpus"))?.parse().ok()?;
        let both = old.first()?.parse::<CpuSet>().ok()?.and(&parent);
        Some(if both.is_empty() { parent } else { both }.to_string())
    };
    let values = old.iter().cloned().chain(file.ends_with("cpuset.cpus").then(online).flatten());
    let first = Err(io::ErrorKind::InvalidData.into());
    values.fold(first, |done, value| done.or_else(|_| write(file, &value))).map(|()| true)
}

fn switch(procs: &Procs, dir: &Path, sign: char, controller: &str) -> io::Result<()> {
    let act = || cgroups::write(dir, "cgroup.subtree_control", format!("{sign}{controller}"));
    if controller == "cpuset" { masks::keeping_pins(procs, act) } else { act() }
}

/// Switches a controller off for a cgroup's children, unless someone else has come to use it.
pub(crate) fn disable(procs: &Procs, dir: &Path, controller: &str) -> bool {
    let cpus = |file: PathBuf| text(file)?.parse::<CpuSet>().ok().filter(|cpus| !cpus.is_empty());
    let is_used = |child: &PathBuf| match controller {
        "cpuset" => {
            let both = cpus(child.join("cpuset.cpus")).zip(cpus(dir.join("cpuset.cpus.effective")));
            both.is_some_and(|(own, all)| !all.is_within(&own))
                || cpus(child.join("cpuset.mems")).is_some()
        }
        _ => [("cpu.max", "max "), ("cpu.weight", "100\n")].iter().any(|(file, default)| {
            text(child.join(file)).is_some_and(|value| !value.starts_with(default))
        }),
    };
    // The kernel itself refuses if a child has passed it on.
    !cgroups::walk(dir, |_| false)[1..].iter().any(is_used)
        && switch(procs, dir, '-', controller).is_ok()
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

    /// A unit that has restarted has the same files in a new cgroup, of which nothing is logged.
    fn logged(&self, file: &Path) -> Option<&[String]> {
        let now = file.parent().and_then(cgroups::inode)?;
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
        let inode = file.parent().and_then(cgroups::inode).ok_or(io::ErrorKind::NotFound)?;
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
        self.keep(log, &file, old).and_then(|()| write(&file, value))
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
        switch(procs, parent, '+', controller)
    }

    /// Undoes the chosen changes, newest first. One that fails is kept for the next attempt.
    pub fn undo(&mut self, procs: &Procs, log: &mut UndoLog, chosen: impl Fn(&Change) -> bool) {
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
