//! Removes the cgroups that groups have left behind, which can take a fifth of a second each.

use std::io;
use std::path::{Path, PathBuf};

use super::freezer::Freezer;
use crate::cgroup::{cgroupfs, throttle};
use crate::procfs::procs::is_gate;
use crate::undo::log::{Change, UndoLog};

/// Cgroups that no group needs any more. Call [`Self::remove`] on any thread, and then give them to
/// [`GroupTable::settle`](crate::GroupTable::settle).
#[derive(Debug, Default)]
pub struct StaleCgroups {
    waiting: Vec<PathBuf>,
    tried: Vec<(PathBuf, io::Result<bool>)>,
}

impl StaleCgroups {
    /// Moves their processes back to where they came from, and removes them.
    pub fn remove(&mut self) {
        // A gang's cgroup is inside its job's.
        self.waiting.sort_by(|a, b| b.cmp(a));
        for dir in self.waiting.drain(..) {
            let outcome = match is_gate(&dir) {
                true => throttle::dissolve(&dir),
                false => cgroupfs::thaw_ours(&dir).and_then(|()| cgroupfs::dissolve(&dir)),
            };
            self.tried.push((dir, outcome));
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub(crate) fn add(&mut self, freezers: impl IntoIterator<Item = Freezer>) {
        self.waiting.extend(freezers.into_iter().map(|freezer| freezer.dir));
    }

    pub(crate) fn add_gate(&mut self, dir: PathBuf) {
        self.waiting.push(dir);
    }

    pub(crate) fn dirs(&self) -> impl Iterator<Item = &Path> {
        self.waiting.iter().map(PathBuf::as_path)
    }

    /// One that could not be removed stays in the log, for `restore`.
    pub(crate) fn settle(mut self, log: &mut UndoLog) {
        self.remove();
        for (dir, outcome) in self.tried {
            match outcome {
                Ok(_) if is_gate(&dir) => log.settle(&[Change::Gate(dir)]),
                Ok(_) => log.settle(&[Change::Cgroup(dir)]),
                Err(error) => {
                    log.failures += 1;
                    tracing::warn!("cannot remove {}: {error}", dir.display());
                }
            }
        }
    }
}
