//! Writes to cgroups, and to resctrl, which has files of the same kind.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::read::cgroups::{self, PREFIX, is};
use crate::read::procs::Procs;

const FREEZE_PATIENCE: Duration = Duration::from_secs(1);
/// In a crowd a freeze gets this long for each runnable task on the machine.
const TIME_SLICE: Duration = Duration::from_millis(5);
/// A cgroup stays busy for a moment after its last process has exited.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(200);

pub(crate) fn write(dir: &Path, file: &str, value: impl ToString) -> io::Result<()> {
    let path = dir.join(file);
    let written = fs::OpenOptions::new().write(true).open(&path);
    let written =
        written.and_then(|mut file| io::Write::write_all(&mut file, value.to_string().as_bytes()));
    written.map_err(|error| io::Error::new(error.kind(), format!("{}: {error}", path.display())))
}

/// That the cgroup has gone is no error.
pub(crate) fn thaw(dir: &Path) -> io::Result<()> {
    write(dir, "cgroup.freeze", 0).or_else(|error| if dir.exists() { Err(error) } else { Ok(()) })
}

/// Lifts a freeze of ours, unless that cgroup has given way to another of the same name.
pub(crate) fn thaw_theirs(dir: &Path, inode: u64) -> io::Result<bool> {
    let same = cgroups::inode(dir) == Some(inode);
    same.then(|| thaw(dir)).transpose().map(|_| same)
}

fn is_ours(dir: &Path) -> bool {
    cgroups::name(dir).starts_with(PREFIX)
}

/// Thaws a cgroup only if we made it.
pub(crate) fn thaw_ours(dir: &Path) -> io::Result<()> {
    if is_ours(dir) { thaw(dir) } else { Ok(()) }
}

/// Whether a freeze of this age has finished; `None` if it still may. Each task needs a CPU to
/// freeze on, and one in an uninterruptible sleep holds it up. A freeze that takes too long is
/// called off, lest it finish at a time when nobody expects it.
pub(crate) fn confirm_freeze(procs: &Procs, dir: &Path, age: Duration) -> Option<bool> {
    let frozen = is(dir, "frozen");
    if !frozen && age < FREEZE_PATIENCE.max(TIME_SLICE * procs.runnable()) {
        return None;
    }
    if !frozen && write(dir, "cgroup.freeze", 0).is_ok() {
        tracing::warn!("{} did not freeze in time, so it was thawed", dir.display());
    }
    Some(frozen)
}

/// Moves its processes back to its parent and removes it. Returns whether it did. A cgroup in
/// which the job has made cgroups of its own is left, thawed: those are not ours to undo.
pub(crate) fn dissolve(dir: &Path) -> io::Result<bool> {
    let Some(parent) = dir.parent().filter(|_| is_ours(dir) && dir.exists()) else {
        return Ok(false);
    };
    let began = Instant::now();
    loop {
        for pid in cgroups::listed(dir) {
            // A process that has just exited cannot be moved, and need not be.
            let _ = write(parent, "cgroup.procs", pid);
        }
        let Err(error) = fs::remove_dir(dir) else { return Ok(true) };
        // systemd removes a scope, and all in it, as soon as that is empty.
        if !dir.exists() || cgroups::walk(dir, |_| false).len() > 1 {
            return Ok(false);
        }
        if began.elapsed() > REMOVAL_PATIENCE {
            return Err(error);
        }
        std::thread::sleep(Duration::from_micros(500));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// On plain files that stand in for a cgroup: no test can safely make a task unfreezable.
    #[test]
    fn a_freeze_that_does_not_finish_is_called_off_later_in_a_crowd() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path();
        for (events, runnable, age, held, left) in [
            ("frozen 1", 2, FREEZE_PATIENCE, Some(true), "1"),
            ("frozen 0", 2, FREEZE_PATIENCE / 2, None, "1"),
            ("frozen 0", 2, FREEZE_PATIENCE, Some(false), "0"),
            ("frozen 0", 2000, FREEZE_PATIENCE, None, "1"),
        ] {
            fs::write(dir.join("cgroup.freeze"), "1").unwrap();
            fs::write(dir.join("cgroup.events"), format!("populated 1\n{events}\n")).unwrap();
            fs::write(dir.join("loadavg"), format!("0.1 0.1 0.1 {runnable}/2100 77\n")).unwrap();
            assert_eq!(confirm_freeze(&Procs::new(dir), dir, age), held);
            assert_eq!(fs::read_to_string(dir.join("cgroup.freeze")).unwrap(), left);
        }
    }
}
