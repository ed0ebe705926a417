//! The cgroup v2 freezer gate. Our cgroup is made inside the one that the job is already in, so
//! whoever manages that one keeps its limits, its accounting and its hold on the job.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use super::{Context, Pause};
use crate::cgroup::cgroupfs::{self, write};
use crate::cgroup::{self, PREFIX};
use crate::procfs::process::{Identity, Process};
use crate::procfs::procs::{Procs, text};
use crate::undo::log::{Change, UndoLog};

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

/// The cgroup that a daemon has made to pause this process, if it is in one.
pub fn freezer_of(proc_root: &Path, pid: i32) -> Option<PathBuf> {
    Procs::new(proc_root).cgroup(pid, "").filter(|dir| maker(dir).is_some())
}

/// The cgroup of `pid`, if we may make a cgroup in it and move processes there.
pub(crate) fn parent_for(procs: &Procs, pid: i32) -> io::Result<PathBuf> {
    let dir = procs.cgroup(pid, "").ok_or_else(|| io::Error::other("cgroup v2 is not mounted"))?;
    if text(dir.join("cgroup.type")).is_some_and(|kind| kind == "domain threaded\n") {
        return Err(io::Error::other(format!(
            "{} has cgroups for threads, and takes no other",
            dir.display()
        )));
    }
    cgroup::check_writable(&dir).map(|()| dir)
}

impl Freezer {
    /// Names a cgroup for `root`, and logs it. [`Self::fill`] makes it.
    pub fn plan(
        procs: &Procs,
        log: &mut UndoLog,
        root: Process,
        root_is_keeper: bool,
    ) -> io::Result<Self> {
        let (parent, us) = (parent_for(procs, root.pid())?, std::process::id() as i32);
        let start = procs.stat(us).map_or(0, |stat| stat.starttime);
        let dir = parent.join(format!("{PREFIX}{us}-{start}-{}", root.pid()));
        log.record(&[Change::Cgroup(dir.clone())])?;
        Ok(Self { dir, root, root_is_keeper, cpu: Duration::ZERO })
    }

    /// Makes the cgroup, and moves the root and its descendants into it. That can be slow: the kernel
    /// waits for every CPU before a move. Returns the descendants that were left where they are,
    /// because someone has put them in another cgroup.
    pub fn fill(&self, procs: &Procs, except: &[i32]) -> io::Result<Vec<i32>> {
        let parent = self.dir.parent().ok_or(io::ErrorKind::NotFound)?;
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

    /// Makes the cgroup, and moves just these processes into it. That can be slow too.
    pub fn fill_with(&self, pids: &[i32]) -> io::Result<()> {
        fs::create_dir(&self.dir)?;
        self.set(false)?;
        pids.iter().try_for_each(|pid| write(&self.dir, "cgroup.procs", pid))
    }

    pub fn set(&self, frozen: bool) -> io::Result<()> {
        write(&self.dir, "cgroup.freeze", u8::from(frozen))
    }

    fn listed(&self) -> Vec<i32> {
        cgroup::listed(&self.dir)
    }

    /// The processes in it, the keeper among them.
    pub fn pids(&self) -> Vec<i32> {
        let mut pids = self.listed();
        pids.retain(|&pid| pid != self.root.pid() || !self.root.has_ended());
        pids
    }

    /// CPU time used since the last call.
    pub fn take_cpu(&mut self) -> Duration {
        cgroup::take_cpu(&self.dir, &mut self.cpu)
    }
}

impl Pause for Freezer {
    fn pause(&mut self, context: &mut Context) -> io::Result<()> {
        context.log.check()?;
        self.set(true)
    }

    fn resume(&mut self, _: &mut Context) -> io::Result<()> {
        cgroupfs::thaw_ours(&self.dir)
    }

    fn confirm(&mut self, context: &mut Context, age: Duration) -> Option<bool> {
        cgroupfs::confirm_freeze(context.procs, &self.dir, age)
    }
}
