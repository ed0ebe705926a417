//! A cgroup that someone else made, registered whole: a unit's, a container's or an operator's.
//! No process is moved, and nothing is written but `cgroup.freeze`.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use rustix::fs::inotify;

use super::{Context, Pause};
use crate::cgroup::{self, cgroupfs};
use crate::members::ownership;
use crate::procfs::procs::text;
use crate::undo::log::{Change, UndoLog};

/// How long a switch waits for systemd to say whether an operator has frozen a unit. It takes about 1 ms.
const SYSTEMD_PATIENCE: Duration = Duration::from_millis(15);

/// Notices writes to `cgroup.freeze`. A freeze that someone asks for during ours changes no value,
/// and must still outlast ours. One instance serves all, since a user may have only 128.
#[derive(Debug)]
pub(crate) struct Writes {
    inotify: OwnedFd,
    written: RefCell<BTreeSet<i32>>,
}

impl Writes {
    pub fn open() -> io::Result<Self> {
        let flags = inotify::CreateFlags::CLOEXEC | inotify::CreateFlags::NONBLOCK;
        Ok(Self { inotify: inotify::init(flags)?, written: RefCell::default() })
    }

    /// Whether this watch's file has been written since the last call.
    fn take(&self, watch: i32) -> bool {
        let mut buffer = [MaybeUninit::uninit(); 512];
        let mut events = inotify::Reader::new(&self.inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if event.events().contains(inotify::ReadFlags::MODIFY) {
                self.written.borrow_mut().insert(event.wd());
            }
        }
        self.written.borrow_mut().remove(&watch)
    }
}

#[derive(Debug)]
pub(crate) struct Foreign {
    pub dir: PathBuf,
    inode: u64,
    /// `None` if its processes are paused by signals instead.
    watch: Option<(Rc<Writes>, i32)>,
    /// The present freeze is ours to lift.
    frozen: bool,
    cpu: Duration,
    pub ownership: Option<OwnedFd>,
}

impl Foreign {
    /// With `writes`, it is paused by the freezer.
    pub fn new(dir: &Path, writes: Option<Rc<Writes>>) -> io::Result<Self> {
        let inode = cgroup::inode(dir).ok_or(io::ErrorKind::NotFound)?;
        let watch = |writes: Rc<Writes>| {
            let file = dir.join("cgroup.freeze");
            inotify::add_watch(&writes.inotify, file, inotify::WatchFlags::MODIFY)
                .map(|watch| (writes, watch))
        };
        Ok(Self {
            dir: dir.into(),
            inode,
            watch: writes.map(watch).transpose()?,
            frozen: false,
            cpu: Duration::ZERO,
            ownership: ownership::take(ownership::Owned::Cgroup(inode)).ok(),
        })
    }

    pub fn freezes(&self) -> bool {
        self.watch.is_some()
    }

    pub fn exists(&self) -> bool {
        cgroup::inode(&self.dir) == Some(self.inode)
    }

    pub fn is_populated(&self) -> bool {
        self.exists() && cgroup::is(&self.dir, "populated")
    }

    pub fn pids(&self) -> Vec<i32> {
        if self.exists() { cgroup::processes(&self.dir) } else { Vec::new() }
    }

    fn change(&self) -> [Change; 1] {
        [Change::Freeze(self.dir.clone(), self.inode)]
    }

    /// Gives the freeze up to whoever has written the file since we did.
    fn note_rival(&mut self, log: &mut UndoLog) {
        if self.frozen && self.watch.as_ref().is_some_and(|(writes, watch)| writes.take(*watch)) {
            self.frozen = false;
            log.settle(&self.change());
        }
    }

    pub fn thaw(&mut self, log: &mut UndoLog) -> io::Result<()> {
        self.note_rival(log);
        if self.frozen {
            cgroupfs::thaw_theirs(&self.dir, self.inode, SYSTEMD_PATIENCE)?;
            self.frozen = false;
            log.settle(&self.change());
        }
        Ok(())
    }

    /// CPU time used since the last call. Under signals it is counted by process instead.
    pub fn take_cpu(&mut self) -> Duration {
        let counted = self.freezes() && self.exists();
        if counted { cgroup::take_cpu(&self.dir, &mut self.cpu) } else { Duration::ZERO }
    }
}

impl Pause for Foreign {
    fn pause(&mut self, Context { log, .. }: &mut Context) -> io::Result<()> {
        let Some((writes, watch)) = &self.watch else { return Ok(()) };
        let thawed = text(self.dir.join("cgroup.freeze")).is_some_and(|value| value == "0\n");
        if thawed && self.exists() {
            log.record(&self.change())?;
            self.frozen = true;
            cgroupfs::write(&self.dir, "cgroup.freeze", 1)?;
            writes.take(*watch);
        }
        Ok(())
    }

    fn resume(&mut self, context: &mut Context) -> io::Result<()> {
        self.thaw(context.log)
    }

    fn confirm(&mut self, Context { procs, log, .. }: &mut Context, age: Duration) -> Option<bool> {
        self.note_rival(log);
        match self.frozen {
            _ if !self.freezes() || !self.is_populated() => Some(true),
            true => cgroupfs::confirm_freeze(procs, &self.dir, age),
            false => Some(cgroup::is(&self.dir, "frozen")),
        }
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if let Some((writes, watch)) = &self.watch {
            // The watch has gone already if the cgroup has.
            let _ = inotify::remove_watch(&writes.inotify, *watch);
            writes.take(*watch);
        }
    }
}
