//! The shim gate. Who is stopped is still decided by the signal gate's rules; the kernel stops
//! and resumes them all in one call, and resumes them by itself if we die or fall silent.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::Duration;

use shim::{Shim, Usage};

use crate::members::family::Family;
use crate::procfs::procs::Procs;

/// The session that all groups share. It closes with the last group, so the module can be unloaded.
#[derive(Debug)]
pub(crate) struct ShimSession {
    shim: Shim,
    taken: RefCell<BTreeSet<u32>>,
    /// The groups that should be paused, and the processes in each that go on running.
    paused: RefCell<BTreeMap<u32, Vec<i32>>>,
    /// The kernel has not been told of the last change.
    changed: Cell<bool>,
    pub lease: Cell<Duration>,
}

impl ShimSession {
    pub fn open(lease: Duration) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            shim: Shim::open()?,
            taken: RefCell::default(),
            paused: RefCell::default(),
            changed: Cell::new(false),
            lease: Cell::new(lease),
        }))
    }

    /// `None` if all are taken.
    pub fn shim_group(self: &Rc<Self>) -> Option<ShimGroup> {
        let number = (0..::shim::GROUPS).find(|number| !self.taken.borrow().contains(number))?;
        let before = self.shim.usage(number).ok()?;
        self.taken.borrow_mut().insert(number);
        Some(ShimGroup { session: self.clone(), number, before, in_step: false })
    }

    /// Makes the changes, and renews the lease.
    pub fn switch(&self) -> io::Result<()> {
        let paused = self.paused.borrow();
        if self.changed.get() || !paused.is_empty() {
            let shim_groups: Vec<u32> = paused.keys().copied().collect();
            let spared: Vec<i32> = paused.values().flatten().copied().collect();
            self.shim.switch(&shim_groups, &spared, self.lease.get())?;
            self.changed.set(false);
        }
        Ok(())
    }
}

/// One group's place in the session.
#[derive(Debug)]
pub(crate) struct ShimGroup {
    session: Rc<ShimSession>,
    number: u32,
    before: Usage,
    /// The kernel has every member. If not, this pause is made by signals.
    pub in_step: bool,
}

impl ShimGroup {
    /// Gives the family the members that the kernel has seen born, and the kernel the rest.
    pub fn agree(&mut self, procs: &Procs, family: &mut Family) -> io::Result<()> {
        self.in_step = false;
        let (shim, number) = (&self.session.shim, self.number);
        let known: BTreeSet<i32> = shim.members(number)?.into_iter().collect();
        for &pid in &known {
            match family.ceded.contains(&pid) {
                true => shim.leave(number, Some(pid))?,
                false => drop(family.adopt(procs, pid, false)?),
            }
        }
        let unknown = family.members.iter().filter(|(pid, _)| !known.contains(pid));
        let mut unknown: Vec<i32> =
            unknown.filter(|(_, m)| !m.process.has_ended()).map(|(pid, _)| *pid).collect();
        unknown.sort_by_cached_key(|&pid| procs.ancestors(pid).count());
        let joins = |pid: &i32| {
            shim.join(number, *pid).err().is_none_or(|e| e.raw_os_error() == Some(libc::ESRCH))
        };
        self.in_step = unknown.iter().all(joins);
        Ok(())
    }

    /// Takes effect at the next switch.
    pub fn pause(&self, spared: Vec<i32>) {
        self.session.paused.borrow_mut().insert(self.number, spared);
        self.session.changed.set(true);
    }

    /// Takes effect at the next switch.
    pub fn unpause(&self) {
        if self.session.paused.borrow_mut().remove(&self.number).is_some() {
            self.session.changed.set(true);
        }
    }

    /// Takes effect now.
    pub fn resume(&self) -> io::Result<()> {
        self.unpause();
        match self.session.changed.get() {
            // Whoever leaves is resumed.
            true => self.session.switch().or_else(|_| self.session.shim.leave(self.number, None)),
            false => Ok(()),
        }
    }

    /// Its threads' switches, and how many of them were preemptions.
    pub fn switches(&self) -> Option<(u64, u64)> {
        let now = self.session.shim.usage(self.number).ok()?;
        Some((now.switches - self.before.switches, now.preemptions - self.before.preemptions))
    }
}

impl Drop for ShimGroup {
    fn drop(&mut self) {
        let _ = (self.resume(), self.session.shim.leave(self.number, None));
        self.session.taken.borrow_mut().remove(&self.number);
    }
}
