//! The runtime directory, which holds a daemon's socket and undo log. Private daemons have
//! directories of their own inside it.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use host::{Lock, Restored, Root, UndoError};
use serde::Deserialize;
use serde_json::{Value, json};

use super::input::bad;
use super::paths::proc_root;

pub const VARIABLE: &str = "CONSOLIDATOR_RUNTIME_DIR";
pub const SOCKET: &str = "socket";
pub const GROUPS: &str = "groups.json";
pub const LOG: &str = "daemon.log";
const SYSTEM: &str = "/run/consolidator";
const PRIVATE: &str = "private-";

fn set(variable: &str) -> Option<PathBuf> {
    std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The service's directory, for a user whose own is another and who has named none.
pub fn system_dir() -> Option<PathBuf> {
    (set(VARIABLE).is_none() && !rustix::process::geteuid().is_root()).then(|| SYSTEM.into())
}

/// This user's runtime directory.
pub fn dir() -> PathBuf {
    let uid = rustix::process::geteuid().as_raw();
    // `su` can leave another user's XDG_RUNTIME_DIR in the environment.
    let session =
        set("XDG_RUNTIME_DIR").filter(|dir| fs::metadata(dir).is_ok_and(|m| m.uid() == uid));
    let dir = set(VARIABLE).unwrap_or_else(|| match session {
        _ if uid == 0 => SYSTEM.into(),
        Some(session) => session.join("consolidator"),
        None => format!("/tmp/consolidator-{uid}").into(),
    });
    std::path::absolute(&dir).unwrap_or(dir)
}

/// Where the daemon is that this user's jobs join, or will be once one has been started.
pub fn shared_dir() -> PathBuf {
    let mut dirs = [dir()].into_iter().chain(system_dir());
    dirs.find(|dir| dir.join(SOCKET).exists()).unwrap_or_else(dir)
}

/// A directory for a daemon that serves only this process.
pub fn private_dir() -> PathBuf {
    dir().join(format!("{PRIVATE}{}", std::process::id()))
}

/// The private daemons' directories, newest first.
pub fn private_dirs() -> Vec<PathBuf> {
    // A private daemon's own runtime directory is one of them.
    let own = dir();
    let entries = fs::read_dir(own.parent().filter(|_| is_private(&own)).unwrap_or(&own));
    let entries = entries.into_iter().flatten().flatten();
    let mut dirs: Vec<PathBuf> =
        entries.map(|entry| entry.path()).filter(|d| is_private(d)).collect();
    dirs.sort_by_cached_key(|dir| {
        std::cmp::Reverse(fs::metadata(dir).and_then(|m| m.created()).ok())
    });
    dirs
}

pub fn is_private(dir: &Path) -> bool {
    dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(PRIVATE))
}

/// Whoever can write an undo log can make its reader send signals and move processes.
pub fn check_owner(dir: &Path) -> anyhow::Result<()> {
    let metadata = fs::metadata(dir).with_context(|| format!("cannot use {}", dir.display()))?;
    let link = fs::symlink_metadata(dir)?;
    let us = rustix::process::geteuid().as_raw();
    if metadata.uid() != us || ![0, us].contains(&link.uid()) || metadata.mode() & 0o002 != 0 {
        return Err(bad(format!(
            "{} belongs to another user or is writable by all; set {VARIABLE} to a directory of your own",
            dir.display()
        )));
    }
    Ok(())
}

pub fn create(dir: &Path) -> anyhow::Result<()> {
    let made = DirBuilder::new().recursive(true).mode(0o700).create(dir);
    made.with_context(|| {
        format!("cannot create {}; set {VARIABLE} to another place", dir.display())
    })?;
    if let Some(parent) = dir.parent().filter(|_| is_private(dir)) {
        check_owner(parent)?;
    }
    check_owner(dir)
}

/// Leaves the names of the secure groups in `dir`, or with none, nothing.
pub fn mark_isolation(dir: &Path, names: &str) -> std::io::Result<()> {
    let path = dir.join("isolated");
    match names {
        "" if !path.exists() => Ok(()),
        "" => fs::remove_file(path),
        _ => fs::write(path, json!({"version": 1, "groups": names}).to_string()),
    }
}

/// What to report, if the last daemon in `dir` ended while it kept groups apart.
pub fn lost_isolation(dir: &Path) -> Option<String> {
    let mark: Value =
        serde_json::from_slice(&fs::read(dir.join("isolated")).ok()?).unwrap_or_default();
    // That there is one is what matters, even if it is cut short, or a later release's.
    let names = mark["groups"].as_str().unwrap_or("a secure group");
    Some(format!("the isolation of {names} was lost when a daemon ended: every group ran at once"))
}

/// Undoes what a daemon left in `dir`. If its log is damaged, the saved groups say where else to look.
pub fn restore(dir: &Path, lock: &Lock) -> Result<Restored, UndoError> {
    host::restore(proc_root(), lock).map_err(|error| {
        let UndoError::Damaged(log, cause, freed) = error else { return error };
        let saved: Value = serde_json::from_slice(&fs::read(dir.join(GROUPS)).unwrap_or_default())
            .unwrap_or_default();
        let this_boot = saved["boot_id"] == host::boot_id(proc_root());
        let groups = saved["groups"].as_array().filter(|_| this_boot).into_iter().flatten();
        let roots = groups.filter_map(|group| Vec::<Root>::deserialize(&group["roots"]).ok());
        let salvaged: usize = roots.map(|roots| host::salvage(proc_root(), &roots)).sum();
        UndoError::Damaged(log, cause, freed + salvaged)
    })
}

/// As [`restore`], and clears the daemon's files away.
pub fn clean(dir: &Path, lock: &Lock) -> Result<Restored, UndoError> {
    if lock.is_lost() {
        return Ok(Restored::default());
    }
    let restored = restore(dir, lock)?;
    lost_isolation(dir).into_iter().for_each(super::output::warn);
    // Leftovers do no harm, and the directory may be read-only.
    let _ = fs::remove_file(dir.join(SOCKET));
    if is_private(dir) {
        let _ = [LOG, GROUPS].map(|file| fs::remove_file(dir.join(file)));
        let _ = (mark_isolation(dir, ""), fs::remove_dir(dir));
    }
    Ok(restored)
}

/// As [`clean`], for a directory that we do not hold. `None` if a daemon is running in it.
pub fn clean_if_dead(dir: &Path) -> Result<Option<Restored>, UndoError> {
    match Lock::acquire(proc_root(), dir) {
        Ok(lock) => clean(dir, &lock).map(Some),
        Err(UndoError::Busy(..)) => Ok(None),
        Err(_) if !dir.exists() => Ok(Some(Restored::default())),
        Err(error) => Err(error),
    }
}
