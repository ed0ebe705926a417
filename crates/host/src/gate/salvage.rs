//! Frees jobs without an undo log, for when that is damaged.

use std::path::Path;
use std::time::Duration;

use super::{freezer, managed};
use crate::cgroup::{cgroupfs, throttle};
use crate::process::signals;
use crate::procfs::process::{Identity, Process};
use crate::procfs::procs::Procs;

const ECHO_PATIENCE: Duration = Duration::from_millis(20);

/// Resumes this process and its descendants, whoever stopped them, and removes the cgroup that a
/// daemon has made for them. Returns how many processes and cgroups that was.
pub(crate) fn free(proc_root: &Path, root: Identity) -> usize {
    let procs = Procs::new(proc_root);
    if !matches!(Process::find(&procs, root), Ok(Some(_))) {
        return 0;
    }
    let cgroup = freezer::freezer_of(proc_root, root.pid);
    let remove = |dir: &Path| cgroupfs::thaw_ours(dir).and_then(|()| cgroupfs::dissolve(dir));
    let removed = cgroup.is_some_and(|dir| remove(&dir).unwrap_or(false));
    let threads = procs.tree(root.pid, &[]).into_iter().flat_map(|pid| procs.threads(pid));
    let gates = threads.filter_map(|tid| procs.own_cpu_cgroup(tid));
    let open =
        |dir: &Path| throttle::dissolve(dir).unwrap_or(false) || dir.ancestors().any(managed::free);
    let opened = gates.filter(|dir| open(dir)).count();
    let children_first = procs.tree(root.pid, &[]).into_iter().rev();
    let resumed: Vec<Process> = children_first
        .filter_map(|pid| Process::open(pid).ok())
        .filter(|process| signals::lift_echo(&procs, process).unwrap_or(false))
        .collect();
    for parent in resumed.iter().filter(|process| !procs.children(process.pid()).is_empty()) {
        let _ = signals::lift_late_echo(&procs, parent, ECHO_PATIENCE);
    }
    usize::from(removed) + opened + resumed.len()
}
