//! Parents that act on the notice of a child's stop without asking whether it still holds.
//!
//! The signal gate stops a parent before its child and resumes it after, so `waitpid` shows it
//! nothing. But the SIGCHLD stays queued. Most parents pass over it. A few, such as `script`, read
//! "stopped" in it and stop themselves, and while it is queued they can also miss the child's exit.
//! A group that has such a parent is not paused by signals.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::members::family::Family;
use crate::read::process::Identity;
use crate::read::procs::{Procs, Status};
use crate::undo::log::{Change, UndoLog};
use crate::write::signals;

/// A busy parent that has taken its notice, and still runs this long after, has passed over it.
const PROOF: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub(crate) struct Notices {
    /// Parents that were resumed with a notice, and when. Each has an open echo in the undo log.
    watched: Vec<(Identity, Instant)>,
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

    /// Call before a member is resumed.
    pub fn watch(&mut self, procs: &Procs, log: &mut UndoLog, who: Identity) {
        self.watched.iter_mut().filter(|(old, _)| *old == who).for_each(|w| w.1 = Instant::now());
        let is_new = !self.known.contains(&(who, false)) && self.watched.iter().all(|w| w.0 != who);
        if is_new && signals::has_notice(procs, who.pid) {
            // It must be resumed and watched even if this cannot be recorded.
            let _ = log.record(&[Change::Echo(who)]);
            self.watched.push((who, Instant::now()));
        }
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
        for (who, since) in std::mem::take(&mut self.watched) {
            let left = patience.saturating_sub(began.elapsed());
            let member = family.members.get(&who.pid);
            match member.map(|member| signals::lift_late_echo(procs, &member.process, left)) {
                Some(Ok(None))
                    if since.elapsed() < PROOF || signals::has_notice(procs, who.pid) =>
                {
                    self.watched.push((who, since));
                    continue;
                }
                Some(Ok(stops)) => self.known.push((who, stops == Some(true))),
                Some(Err(_)) => log.failures += 1,
                None => {}
            }
            log.settle(&[Change::Echo(who)]);
        }
        self.known.retain(|(who, _)| family.members.contains_key(&who.pid));
    }

    /// Call when the group is let go.
    pub fn forget(&mut self, log: &mut UndoLog) {
        self.watched.drain(..).for_each(|(who, _)| log.settle(&[Change::Echo(who)]));
    }
}
