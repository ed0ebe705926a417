//! Changes a cgroup's or resctrl's settings, and puts them back.

use std::path::{Path, PathBuf};
use std::{fs, io};

use types::CpuSet;

use crate::cgroup::{self, cgroupfs};
use crate::process::masks;
use crate::procfs::procs::{Procs, text};

pub(crate) fn write(file: &Path, value: &str) -> io::Result<()> {
    cgroupfs::write(file.parent().unwrap_or(file), cgroup::name(file), format!("{value}\n"))
}

/// Writes the first of `old` that is accepted, unless the file or its cgroup has gone.
pub(crate) fn put_back(file: &Path, inode: u64, old: &[String]) -> io::Result<bool> {
    if !file.exists() || file.parent().and_then(cgroup::inode) != Some(inode) {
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

pub(crate) fn switch(procs: &Procs, dir: &Path, sign: char, controller: &str) -> io::Result<()> {
    let act = || cgroupfs::write(dir, "cgroup.subtree_control", format!("{sign}{controller}"));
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
        _ => cgroup::uses_cpu(child),
    };
    // The kernel itself refuses if a child has passed it on.
    !cgroup::walk(dir, |_| false)[1..].iter().any(is_used)
        && switch(procs, dir, '-', controller).is_ok()
}

/// Removes a resctrl group of ours. Its tasks return to the default one.
pub(crate) fn remove_class(dir: &Path) -> io::Result<bool> {
    let ours = cgroup::name(dir).starts_with(cgroup::PREFIX) && dir.exists();
    ours.then(|| fs::remove_dir(dir)).transpose().map(|_| ours)
}
