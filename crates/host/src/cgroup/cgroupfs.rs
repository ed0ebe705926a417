//! Writes to cgroups, and to resctrl, which has files of the same kind.

use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{fs, io};

use super::{PREFIX, is, systemd, throttle};
use crate::cgroup;
use crate::procfs::procs::{Procs, text};

const FREEZE_PATIENCE: Duration = Duration::from_secs(1);
/// In a crowd a freeze gets this long for each runnable task on the machine.
const TIME_SLICE: Duration = Duration::from_millis(5);
/// A cgroup stays busy for a moment after its last process has exited.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(200);

/// Counts the threads that wait for systemd, since a user's manager may never answer.
static ASKING: LazyLock<Arc<()>> = LazyLock::new(Arc::default);
const MOST_ASKING: usize = 64;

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

/// Lifts a freeze of ours, unless that cgroup has given way to another of the same name. A unit that
/// systemd was told to freeze meanwhile stays frozen. If systemd says so only after `patience`, the unit
/// runs until then.
pub(crate) fn thaw_theirs(dir: &Path, inode: u64, patience: Duration) -> io::Result<bool> {
    if cgroup::inode(dir) != Some(inode) {
        return Ok(false);
    }
    let units = systemd::units(dir);
    // With no room in the channel, an answer that comes too late finds nobody to take it.
    let ((sender, answer), thawing) = (mpsc::sync_channel(0), Arc::new(Mutex::new(())));
    let (guard, thawed) = (thawing.lock(), thawing.clone());
    if !units.is_empty() && Arc::strong_count(&ASKING) <= MOST_ASKING {
        let asking = ASKING.clone();
        let _ = std::thread::Builder::new().name("cons-systemd".into()).spawn(move || {
            let _asking = asking;
            if let Err(mpsc::SendError(frozen)) = sender.send(systemd::frozen(units)) {
                let _after = thawed.lock();
                keep_frozen(&frozen);
            }
        });
    } else {
        drop(sender);
    }
    let frozen = answer.recv_timeout(patience).unwrap_or_default();
    drop(answer);
    keep_frozen(&frozen);
    let is_ours = !frozen.iter().any(|unit| unit == dir);
    let outcome = is_ours.then(|| thaw(dir)).transpose().map(|_| is_ours);
    drop(guard);
    outcome
}

/// Writes what systemd would have written.
fn keep_frozen(units: &[PathBuf]) {
    units.iter().for_each(|unit| drop(write(unit, "cgroup.freeze", 1)));
}

fn is_ours(dir: &Path) -> bool {
    cgroup::name(dir).starts_with(PREFIX)
}

/// Thaws a cgroup only if we made it.
pub(crate) fn thaw_ours(dir: &Path) -> io::Result<()> {
    if is_ours(dir) { thaw(dir) } else { Ok(()) }
}

/// The kernel never calls a cgroup frozen that holds one of its own threads. All the others are asleep then.
fn is_frozen_but_for_the_kernel(procs: &Procs, dir: &Path) -> bool {
    let (kernels, users): (Vec<i32>, Vec<i32>) =
        cgroup::processes(dir).into_iter().partition(|pid| procs.is_kernel_thread(*pid));
    let sleeps = |pid: &i32| {
        let mut threads =
            procs.threads(*pid).into_iter().filter_map(|tid| procs.thread_status(*pid, tid));
        threads.all(|thread| !matches!(thread.state, 'R' | 'D'))
    };
    !kernels.is_empty()
        && text(dir.join("cgroup.freeze")).is_some_and(|asked| asked == "1\n")
        && users.iter().all(sleeps)
}

/// Whether a freeze of this age has finished; `None` if it still may. Each task needs a CPU to
/// freeze on, and one in an uninterruptible sleep holds it up. A freeze that takes too long is
/// called off, lest it finish at a time when nobody expects it.
pub(crate) fn confirm_freeze(procs: &Procs, dir: &Path, age: Duration) -> Option<bool> {
    let frozen = is(dir, "frozen") || is_frozen_but_for_the_kernel(procs, dir);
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
    cgroup::walk(dir, |_| false)[1..]
        .iter()
        .try_for_each(|gate| throttle::dissolve(gate).map(drop))?;
    let began = Instant::now();
    loop {
        for pid in cgroup::listed(dir) {
            // A process that has just exited cannot be moved, and need not be.
            let _ = throttle::join(parent, pid);
        }
        let Err(error) = fs::remove_dir(dir) else { return Ok(true) };
        // systemd removes a scope, and all in it, as soon as that is empty.
        if !dir.exists() || cgroup::walk(dir, |_| false).len() > 1 {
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
