//! Cgroups. This file reads one, whoever made it, and says whose it is to change.

pub(crate) mod cgroupfs;
pub(crate) mod systemd;
pub(crate) mod throttle;

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use crate::procfs::procs::{numbers, text};

/// Begins the names of the cgroups and the scopes that we make.
pub(crate) const PREFIX: &str = "consolidator-";
/// A user can make a tree of any size, and must not hold up the daemon with it.
const MOST_WALKED: usize = 4096;

pub(crate) fn name(dir: &Path) -> &str {
    dir.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}

pub(crate) fn is_v2(dir: &Path) -> bool {
    dir.join("cgroup.controllers").exists()
}

/// Tells a cgroup from a later one of the same name.
pub(crate) fn inode(dir: &Path) -> Option<u64> {
    fs::metadata(dir).ok().map(|metadata| metadata.ino())
}

pub(crate) fn owner(path: &Path) -> Option<u32> {
    fs::metadata(path).ok().map(|metadata| metadata.uid())
}

/// Who may freeze it. Delegation hands over a directory, and keeps this file for the one who
/// delegates. The root has none.
pub(crate) fn freezer_owner(dir: &Path) -> Option<u32> {
    owner(&dir.join("cgroup.freeze"))
}

/// `top`, and the cgroups in each one that `enter` admits, parents first.
pub(crate) fn walk(top: &Path, enter: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let (mut found, mut next) = (vec![top.to_owned()], 0);
    while let Some(dir) = found.get(next).filter(|_| found.len() < MOST_WALKED) {
        let has_children = fs::metadata(dir).is_ok_and(|metadata| metadata.nlink() > 2);
        if has_children && (next == 0 || enter(dir)) {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            found.extend(dirs.map(|entry| entry.path()).take(MOST_WALKED));
        }
        next += 1;
    }
    found
}

/// The processes directly in it.
pub(crate) fn listed(dir: &Path) -> Vec<i32> {
    // A process of another PID namespace is listed as 0.
    numbers(&text(dir.join("cgroup.procs")).unwrap_or_default()).filter(|&pid| pid > 0).collect()
}

/// The processes in it and below it.
pub(crate) fn processes(dir: &Path) -> Vec<i32> {
    walk(dir, |_| true).iter().flat_map(|dir| listed(dir)).collect()
}

/// A flag of `cgroup.events`.
pub(crate) fn is(dir: &Path, flag: &str) -> bool {
    let events = text(dir.join("cgroup.events")).unwrap_or_default();
    events.lines().any(|line| line.strip_prefix(flag) == Some(" 1"))
}

/// The CPU time that it has used since `counted`, which is brought up to date.
pub(crate) fn take_cpu(dir: &Path, counted: &mut Duration) -> Duration {
    let stat = text(dir.join("cpu.stat")).unwrap_or_default();
    let usage = stat.lines().find_map(|line| line.strip_prefix("usage_usec ")?.parse().ok());
    let now = usage.map_or(*counted, Duration::from_micros);
    now.saturating_sub(std::mem::replace(counted, now))
}

/// Whether it is the top of its hierarchy, and not only of a namespace.
pub(crate) fn is_root(dir: &Path) -> bool {
    if is_v2(dir) { !is_below_v2_root(dir) } else { dir.join("release_agent").exists() }
}

/// Whether it is a v2 cgroup that can pass a controller on only while it has no process of its own.
pub(crate) fn is_below_v2_root(dir: &Path) -> bool {
    dir.join("cgroup.type").exists()
}

/// Whether we may make a cgroup in it, and move its processes.
pub(crate) fn check_writable(dir: &Path) -> io::Result<()> {
    check_access(dir).and(check_access(&dir.join("cgroup.procs")))
}

pub(crate) fn check_access(path: &Path) -> io::Result<()> {
    rustix::fs::access(path, rustix::fs::Access::WRITE_OK)
        .map_err(|error| io::Error::other(format!("cannot write {}: {error}", path.display())))
}

/// Whether it has a quota or a weight of its own, under v2.
pub(crate) fn uses_cpu(dir: &Path) -> bool {
    let is_set = |(file, default)| text(dir.join(file)).is_some_and(|it| !it.starts_with(default));
    [("cpu.max", "max "), ("cpu.weight", "100\n")].into_iter().any(is_set)
}

pub(crate) fn systemd_runs() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// The cgroup of the innermost unit that holds `dir`.
pub(crate) fn unit_of(dir: &Path) -> Option<&Path> {
    dir.ancestors().find(|up| [".service", ".scope"].iter().any(|end| name(up).ends_with(end)))
}

/// Whether cgroups may be made in `dir`. Where systemd runs, only a unit with `Delegate=` allows
/// that. systemd has marked such units since version 251, and our own scopes are known by name.
pub(crate) fn is_delegated(dir: &Path) -> bool {
    let marked = |unit: &Path| {
        let mut value = [0];
        name(unit).starts_with(PREFIX) && name(unit).ends_with(".scope")
            || rustix::fs::getxattr(unit, "user.delegate", &mut value).is_ok() && value == *b"1"
    };
    !systemd_runs() || unit_of(dir).is_some_and(marked)
}
