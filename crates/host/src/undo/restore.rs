//! Undoes the changes that an undo log leaves open.

use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use serde::Serialize;

use super::lock::{Lock, UndoError};
use super::log::{Change, LOG, read};
use super::settings;
use crate::cgroup::{cgroupfs, throttle};
use crate::process::{affinity, cookie, signals};
use crate::procfs::process::{Identity, Process};
use crate::procfs::procs::Procs;

/// How long resumed parents are given, in all, to act on a child's stop.
const ECHO_PATIENCE: Duration = Duration::from_millis(100);

/// How long systemd is given to say whether an operator has frozen a unit too.
const SYSTEMD_PATIENCE: Duration = Duration::from_millis(200);

/// What [`restore`] did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Restored {
    /// Processes sent SIGCONT, and registered cgroups thawed.
    pub resumed: usize,
    /// Cgroups freed and removed.
    pub cgroups: usize,
    /// Processes put back on their own CPUs.
    pub affinities: usize,
    /// Settings of cgroups and of resctrl put back.
    pub settings: usize,
}

impl std::ops::AddAssign for Restored {
    fn add_assign(&mut self, other: Self) {
        self.resumed += other.resumed;
        self.cgroups += other.cgroups;
        self.affinities += other.affinities;
        self.settings += other.settings;
    }
}

/// Undoes a change that a limit made, and says whether there was anything to do.
pub(crate) fn undo_setting(procs: &Procs, change: &Change) -> io::Result<bool> {
    match change {
        Change::Value(file, inode, old) => settings::put_back(file, *inode, old),
        Change::Controller(dir, controller) => Ok(settings::disable(procs, dir, controller)),
        Change::Pen(dir) => cgroupfs::dissolve(dir),
        Change::Class(dir) => settings::remove_class(dir),
        Change::Cookie(who) => cookie::take_back(procs, *who),
        _ => Ok(false),
    }
}

/// Undoes what a daemon left in a runtime directory: resumes everything first, then undoes the
/// rest. It is safe to call any number of times.
pub fn restore(proc_root: &Path, lock: &Lock) -> Result<Restored, UndoError> {
    let (procs, path) = (Procs::new(proc_root), lock.dir.join(LOG));
    let _ = fs::remove_file(lock.dir.join(fit::lease::FILE));
    let (open, damage) = read(&procs, &path)?;
    let (mut restored, mut failures) = (Restored::default(), Vec::new());
    let mut tally = |count: &mut usize, change: &Change, outcome: io::Result<bool>| match outcome {
        Ok(acted) => *count += usize::from(acted),
        Err(error) => failures.push(format!("{change:?}: {error}")),
    };
    let with = |identity: &Identity, act: &dyn Fn(&Process) -> io::Result<bool>| {
        Process::find(&procs, *identity)?.map_or(Ok(false), |process| act(&process))
    };
    // The log does not say which parents saw a child stop, so any may have.
    let parent = |change: &Change| match change {
        Change::Stop(who)
            if signals::has_notice(&procs, who.pid) || !procs.children(who.pid).is_empty() =>
        {
            Some(*who)
        }
        Change::Echo(who) => Some(*who),
        _ => None,
    };
    let is_ours = |who: &Identity| !signals::is_held_by_another(&procs, who.pid);
    let parents: Vec<Identity> = open.iter().filter_map(parent).filter(is_ours).collect();
    // Newest first, so that children run again before their parents can see them stopped.
    for change in open.iter().rev() {
        let outcome = match change {
            Change::Stop(who) => with(who, &|process| signals::lift(&procs, process)),
            Change::Echo(who) => with(who, &|process| signals::lift_echo(&procs, process)),
            Change::Cgroup(dir) => cgroupfs::thaw_ours(dir).map(|()| false),
            Change::Gate(dir) => Ok(throttle::free(dir)).map(|_| false),
            Change::Freeze(dir, inode) => cgroupfs::thaw_theirs(dir, *inode, SYSTEMD_PATIENCE),
            _ => continue,
        };
        tally(&mut restored.resumed, change, outcome);
    }
    let due = Instant::now() + ECHO_PATIENCE;
    for who in parents {
        let left = due.saturating_duration_since(Instant::now());
        let lift = |parent: &Process| signals::lift_late_echo(&procs, parent, left).map(|_| false);
        tally(&mut restored.resumed, &Change::Echo(who), with(&who, &lift));
    }
    // A controller cannot be switched off while a cgroup of threads uses it, and may be newer than that.
    let (gates, rest): (Vec<_>, Vec<_>) = open.iter().partition(|it| matches!(it, Change::Gate(_)));
    for change in gates.into_iter().chain(rest.into_iter().rev()) {
        match change {
            Change::Cgroup(dir) => tally(&mut restored.cgroups, change, cgroupfs::dissolve(dir)),
            Change::Gate(dir) => tally(&mut restored.cgroups, change, throttle::dissolve(dir)),
            Change::Affinity(who, moved) => {
                let back = |process: &Process| affinity::undo(&procs, process.pid(), moved);
                tally(&mut restored.affinities, change, with(who, &back));
            }
            Change::Masks(_) => {}
            Change::Pen(_) => tally(&mut restored.cgroups, change, undo_setting(&procs, change)),
            _ => tally(&mut restored.settings, change, undo_setting(&procs, change)),
        }
    }
    // Last, since leaving a cpuset overwrites affinity.
    let masks = || {
        open.iter()
            .filter_map(|c| if let Change::Masks(masks) = c { Some((c, masks)) } else { None })
    };
    let recorded: Vec<i32> = masks().map(|(_, masks)| masks.who.pid).collect();
    for (change, masks) in masks() {
        tally(&mut restored.affinities, change, masks.put_back(&procs, &recorded));
    }
    if !failures.is_empty() {
        return Err(UndoError::Incomplete(path, failures.join("; ")));
    }
    if let Some(damage) = damage {
        return Err(UndoError::Damaged(path, damage, restored.resumed + restored.cgroups));
    }
    // Should these stay, on a read-only file system, the next restore finds nothing left to do.
    let _ = (fs::remove_file(path), fs::remove_file(lock.dir.join("pid")));
    Ok(restored)
}
