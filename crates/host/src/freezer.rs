//! The cgroup v2 freezer gate. Our cgroup is made inside the one that the job is already in, so
//! whoever manages that one keeps its limits, its accounting and its hold on the job.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use crate::cgroups::{self, PREFIX, write};
use crate::process::{Identity, Process};
use crate::procs::Procs;
use crate::undo::{Change, UndoLog};

/// A cgroup stays busy for a moment after its last process has exited.
const REMOVAL_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Debug)]
pub(crate) struct Freezer {
    pub dir: PathBuf,
    pub root: Process,
    pub root_is_keeper: bool,
    cpu: Duration,
}

/// The daemon that made this cgroup, or one above it.
pub(crate) fn maker(dir: &Path) -> Option<Identity> {
    dir.iter().rev().find_map(|name| {
        let mut fields = name.to_str()?.strip_prefix(PREFIX)?.split('-');
        Some(Identity { pid: fields.next()?.parse().ok()?, start: fields.next()?.parse().ok()? })
    })
}

/// The cgroup of `pid`, if we may make a cgroup in it and move processes there.
pub(crate) fn parent_for(procs: &Procs, pid: i32) -> io::Result<PathBuf> {
    let dir = procs.cgroup(pid, "").ok_or_else(|| io::Error::other("cgroup v2 is not mounted"))?;
    for path in [&dir, &dir.join("cgroup.procs")] {
        rustix::fs::access(path, rustix::fs::Access::WRITE_OK).map_err(|error| {
            io::Error::other(format!("cannot write {}: {error}", path.display()))
        })?;
    }
    Ok(dir)
}

impl Freezer {
    /// Makes a cgroup and moves `root` and its descendants into it. Also returns the descendants
    /// that were left where they are, because someone has put them in another cgroup.
    pub fn enclose(
        procs: &Procs,
        log: &mut UndoLog,
        root: Process,
        root_is_keeper: bool,
        except: &[i32],
    ) -> io::Result<(Self, Vec<i32>)> {
        let (parent, us) = (parent_for(procs, root.pid())?, std::process::id() as i32);
        let start = procs.stat(us).map_or(0, |stat| stat.starttime);
        let dir = parent.join(format!("{PREFIX}{us}-{start}-{}", root.pid()));
        log.record(&[Change::Cgroup(dir.clone())])?;
        let mut freezer = Self { dir, root, root_is_keeper, cpu: Duration::ZERO };
        match freezer.fill(procs, &parent, except) {
            Ok(elsewhere) => Ok((freezer, elsewhere)),
            Err(error) => {
                freezer.release(log);
                Err(error)
            }
        }
    }

    fn fill(&mut self, procs: &Procs, parent: &Path, except: &[i32]) -> io::Result<Vec<i32>> {
        fs::create_dir(&self.dir)?;
        self.set(false)?;
        write(&self.dir, "cgroup.procs", self.root.pid())?;
        // A process may fork before its turn to be moved, so go round until nothing is left.
        loop {
            let inside = self.listed();
            let mut outside = procs.tree(self.root.pid(), except);
            outside.retain(|pid| !inside.contains(pid));
            let alive = |pid: &i32| procs.status(*pid).is_some_and(|status| status.state != 'Z');
            let (ours, elsewhere): (Vec<i32>, Vec<i32>) = outside
                .into_iter()
                .filter(alive)
                .partition(|&pid| procs.cgroup(pid, "").is_some_and(|dir| dir == parent));
            let moved = ours.iter().filter(|pid| write(&self.dir, "cgroup.procs", pid).is_ok());
            if moved.count() == 0 || self.listed() == inside {
                let ours = |pid: &i32| procs.cgroup(*pid, "").is_none_or(|dir| dir == self.dir);
                return Ok(elsewhere.into_iter().filter(|pid| !ours(pid)).collect());
            }
        }
    }

    pub fn set(&self, frozen: bool) -> io::Result<()> {
        write(&self.dir, "cgroup.freeze", u8::from(frozen))
    }

    pub fn thaw(&self) -> io::Result<()> {
        thaw(&self.dir)
    }

    pub fn confirm(&self, procs: &Procs, age: Duration) -> Option<bool> {
        cgroups::confirm_freeze(procs, &self.dir, age)
    }

    fn listed(&self) -> Vec<i32> {
        cgroups::listed(&self.dir)
    }

    /// The processes in it, the keeper among them.
    pub fn pids(&self) -> Vec<i32> {
        let mut pids = self.listed();
        pids.retain(|&pid| pid != self.root.pid() || !self.root.has_ended());
        pids
    }

    /// CPU time used since the last call.
    pub fn take_cpu(&mut self) -> Duration {
        cgroups::take_cpu(&self.dir, &mut self.cpu)
    }

    pub fn release(&self, log: &mut UndoLog) {
        match thaw(&self.dir).and_then(|()| dissolve(&self.dir)) {
            Ok(_) => log.settle(&[Change::Cgroup(self.dir.clone())]),
            Err(error) => {
                log.failures += 1;
                tracing::warn!("cannot remove {}: {error}", self.dir.display());
            }
        }
    }
}

fn is_ours(dir: &Path) -> bool {
    cgroups::name(dir).starts_with(PREFIX)
}

pub(crate) fn thaw(dir: &Path) -> io::Result<()> {
    if is_ours(dir) { cgroups::thaw(dir) } else { Ok(()) }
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
