//! Parents that act on the notice of a child's stop without asking whether it still holds.
//!
//! The signal gate stops a parent before its child and resumes it after, so `waitpid` shows it
//! nothing. But the SIGCHLD stays queued. Most parents pass over it. A few, such as `script`, read
//! "stopped" in it and stop themselves, and while it is queued they can also miss the child's exit.
//! A group that has such a parent is not paused by signals.
//!
//! That order can fail: a parent may get no CPU to stop on in time, and the shim signals all members
//! at once. The parent is then a *witness*, since `waitpid` may have shown it the stop. One such as
//! `su` stops itself as soon as it is resumed, so it is watched in the same way.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::members::family::Family;
use crate::process::signals;
use crate::procfs::process::{Identity, cpu_time};
use crate::procfs::procs::{Procs, Status};
use crate::undo::log::{Change, UndoLog};

/// A busy parent that has taken its notice, and still runs this long after, has passed over it.
const PROOF: Duration = Duration::from_millis(100);
/// A witness that has used this much CPU time since it was resumed has had its chance to stop.
const WITNESS_PROOF: Duration = Duration::from_millis(20);

/// A parent that may be about to stop itself. Each has an open echo in the undo log.
#[derive(Debug)]
struct WatchedParent {
    who: Identity,
    /// When it was last resumed, and its CPU time then.
    since: Instant,
    cpu: Duration,
    /// It was resumed with a notice, so what it does shows what it always will.
    has_notice: bool,
    is_witness: bool,
}

impl WatchedParent {
    /// Whether it may yet act on a stop that it saw.
    fn is_due(&self) -> bool {
        self.is_witness && cpu_time(self.who.pid).is_some_and(|now| now < self.cpu + WITNESS_PROOF)
    }
}

#[derive(Debug, Default)]
pub(crate) struct Notices {
    watched: Vec<WatchedParent>,
    /// The parents that have shown what they do: true for those that stop themselves.
    known: Vec<(Identity, bool)>,
}

impl Notices {
    /// Refuses a pause of these members if one is the child of such a parent. Those that give their
    /// child a terminal and read SIGCHLD as data are known without a trial, which could harm them.
    pub fn check(&self, procs: &Procs, members: &BTreeMap<i32, Status>) -> io::Result<()> {
        let is_risky = |(pid, child): &(&i32, &Status)| {
            members.get(&child.parent).is_some_and(|parent| {
                self.known.iter().any(|(who, stops)| *stops && who.pid == child.parent)
                    || child.session == **pid
                        && parent.blocks(Signal::CHILD)
                        && procs.holds_terminal(child.parent)
            })
        };
        members.iter().find(is_risky).map_or(Ok(()), |(_, child)| {
            Err(io::Error::other(format!(
                "process {} stops itself whenever its child does; only the freezer can pause it",
                child.parent
            )))
        })
    }

    /// Call before a parent is resumed.
    pub fn watch(&mut self, procs: &Procs, log: &mut UndoLog, who: Identity, is_witness: bool) {
        let has_notice = !self.known.contains(&(who, false)) && signals::has_notice(procs, who.pid);
        let is_witness = is_witness && !signals::is_held_by_another(procs, who.pid);
        let old = self.watched.extract_if(.., |watch| watch.who == who).next();
        if old.is_none() {
            if !has_notice && !is_witness {
                return;
            }
            // It must be resumed and watched even if this cannot be recorded.
            let _ = log.record(&[Change::Echo(who)]);
        }
        self.watched.push(WatchedParent {
            who,
            since: Instant::now(),
            cpu: cpu_time(who.pid).unwrap_or_default(),
            has_notice: has_notice || old.as_ref().is_some_and(|old| old.has_notice),
            is_witness: is_witness || old.as_ref().is_some_and(WatchedParent::is_due),
        });
    }

    /// Call while the group is not paused. It waits for at most `patience` in all.
    pub fn follow_up(
        &mut self,
        procs: &Procs,
        family: &Family,
        log: &mut UndoLog,
        patience: Duration,
    ) {
        let began = Instant::now();
        for watch in std::mem::take(&mut self.watched) {
            let (who, left) = (watch.who, patience.saturating_sub(began.elapsed()));
            let member =
                family.members.get(&who.pid).filter(|_| watch.has_notice || watch.is_due());
            let is_unproven = || {
                watch.is_due()
                    || watch.since.elapsed() < PROOF
                    || signals::has_notice(procs, who.pid)
            };
            match member.map(|member| signals::lift_late_echo(procs, &member.process, left)) {
                Some(Ok(None)) if is_unproven() => {
                    self.watched.push(watch);
                    continue;
                }
                Some(Ok(stops)) if watch.has_notice => self.known.push((who, stops == Some(true))),
                Some(Err(_)) => log.failures += 1,
                _ => {}
            }
            log.settle(&[Change::Echo(who)]);
        }
        self.known.retain(|(who, _)| family.members.contains_key(&who.pid));
    }

    /// Call when the group is let go.
    pub fn forget(&mut self, log: &mut UndoLog) {
        self.watched.drain(..).for_each(|watch| log.settle(&[Change::Echo(watch.who)]));
    }
}
