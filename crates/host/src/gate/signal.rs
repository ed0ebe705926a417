//! The signal gate: SIGSTOP and SIGCONT through pidfds, sent so that parents do not notice and
//! other people's stops are left in place.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::notices::Notices;
use super::shim::ShimGroup;
use super::{Context, Pause};
use crate::members::family::{Family, Member};
use crate::process::signals;
use crate::procfs::process::{Identity, Process, cpu_time};
use crate::procfs::procs::{Procs, Status};
use crate::undo::log::{Change, UndoLog};

/// How long one pause waits, in all, for parents to stop before their children do.
const PARENT_PATIENCE: Duration = Duration::from_millis(15);
/// A parent that has sat through a pause this long without stopping never will.
const PROOF: Duration = Duration::from_millis(20);
/// How long a resumed parent is given to act on a notice, before the switch goes on.
const FIRST_LOOK: Duration = Duration::from_millis(1);
/// How many wrappers above a stopped process are watched: `sudo su -c`, and one to spare.
const WRAPPERS: usize = 3;

/// One group's stops.
#[derive(Debug, Default)]
pub(crate) struct Stops {
    /// What the present pause has logged: wrappers, outermost first, then stops, parents first.
    changes: Vec<Change>,
    since: Option<Instant>,
    /// Parents known not to stop when a child does.
    calm: Vec<Identity>,
    /// The CPU time of each of the present pause's wrappers when it began.
    wrapper_cpu: BTreeMap<i32, Duration>,
    /// The parents that had halted before any child of theirs was stopped in it.
    unaware: BTreeSet<i32>,
    pub notices: Notices,
    /// Leaving a supervisor running has failed once, so every member is stopped.
    stop_supervisors: bool,
    /// The present pause is to keep tenants apart, so not even an idle parent is left running.
    pub strict: bool,
    /// If it is in the shim's session, the shim sends the signals.
    pub shim_group: Option<ShimGroup>,
    /// It sent those of the present pause.
    by_shim: bool,
    /// Those that were stopped later in it, which the shim would not resume.
    by_hand: BTreeSet<i32>,
}

/// Waits until it will run no more of its own code. Only a fatal signal wakes a `D` sleep.
fn halts_by(procs: &Procs, pid: i32, deadline: Instant) -> bool {
    while procs.status(pid).is_some_and(|status| matches!(status.state, 'R' | 'S')) {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(50));
    }
    true
}

fn wrapper_pids(changes: &[Change]) -> impl Iterator<Item = i32> {
    changes.iter().filter_map(|change| match change {
        Change::Echo(who) => Some(who.pid),
        _ => None,
    })
}

impl Stops {
    pub fn stops_all(&self) -> bool {
        self.stop_supervisors || self.strict
    }

    /// An idle parent that handles SIGCONT would act on each one: `mpirun` prints a line and
    /// passes it on. It uses no CPU, so it is left running, unless it is a job-control shell.
    fn spares(&self, member: &Member, status: &Status) -> bool {
        !self.stops_all()
            && member.idle
            && status.catches(Signal::CONT)
            && !status.ignores(Signal::TTOU)
    }

    /// Slurm's `srun` only passes its tasks' output on, however busy that keeps it, and prints a line at each SIGCONT.
    fn is_relay(&self, procs: &Procs, pid: i32) -> bool {
        !self.stops_all() && procs.file(pid, "comm").is_some_and(|name| name == "srun\n")
    }

    /// Stops the members that have come since the pause began.
    pub fn catch_up(
        &mut self,
        procs: &Procs,
        family: &Family,
        log: &mut UndoLog,
    ) -> io::Result<()> {
        for member in family.pausable() {
            let change = Change::Stop(member.identity);
            let runs = |status: Status| !status.is_stopped() && status.state != 'Z';
            if !self.changes.contains(&change)
                && procs.status(member.identity.pid).is_some_and(runs)
            {
                log.record(std::slice::from_ref(&change))?;
                self.changes.push(change);
                self.by_hand.insert(member.identity.pid);
                // A stop may be under way. A second would stay pending, and pass for someone else's.
                if self.by_shim {
                    member.process.signal(Signal::CONT)?;
                }
                member.process.signal(Signal::STOP)?;
            }
        }
        Ok(())
    }

    /// The running ancestors of `pid` that may stop when it does, outermost first.
    fn wrappers(&self, procs: &Procs, family: &Family, pid: i32, parent: i32) -> Vec<Change> {
        let is_calm = |pid: i32| {
            family.members.get(&pid).is_some_and(|member| member.keeper)
                || self.calm.iter().any(|calm| calm.pid == pid)
        };
        if is_calm(parent) {
            return Vec::new();
        }
        let above = procs.ancestors(pid).take_while(|stat| stat.state != 'T' && !is_calm(stat.pid));
        let echo = |stat: procfs::process::Stat| {
            Change::Echo(Identity { pid: stat.pid, start: stat.starttime })
        };
        let mut echoes: Vec<Change> = above.take(WRAPPERS).map(echo).collect();
        echoes.reverse();
        echoes
    }

    /// Call before anything of a paused group is resumed, by us or by the shim.
    pub fn watch_parents(&mut self, procs: &Procs, family: &Family, log: &mut UndoLog) {
        let parents: BTreeSet<i32> = family.members.values().map(|member| member.parent).collect();
        for change in &self.changes {
            if let Change::Stop(who) = change
                && parents.contains(&who.pid)
            {
                self.notices.watch(procs, log, *who, !self.unaware.contains(&who.pid));
            }
        }
    }
}

impl Pause for Stops {
    fn pause(&mut self, context: &mut Context) -> io::Result<()> {
        let (procs, family, log) = (context.procs, context.family, &mut *context.log);
        let jobs = family.pausable().filter(|member| !member.process.has_ended());
        let mut targets: BTreeMap<i32, Status> = BTreeMap::new();
        for pid in jobs.map(|member| member.identity.pid) {
            targets.extend(procs.status(pid).map(|status| (pid, status)));
        }
        if let Some((pid, _)) = targets.iter().find(|(_, status)| status.traced) {
            return Err(io::Error::other(format!("a debugger is attached to process {pid}")));
        }
        let anothers = |(pid, status): &(&i32, &Status)| {
            family
                .user
                .is_some_and(|uid| uid != status.real_uid && !procs.is_in_namespace_of(**pid, uid))
        };
        if let Some((pid, _)) = targets.iter().find(anothers) {
            return Err(io::Error::other(format!("process {pid} now belongs to another user")));
        }
        if !self.strict {
            self.notices.check(procs, &targets)?;
        }
        let parents: BTreeSet<i32> = targets.values().map(|status| status.parent).collect();
        targets.retain(|pid, status| {
            !(status.is_stopped()
                || self.is_relay(procs, *pid)
                || parents.contains(pid) && self.spares(&family.members[pid], status))
        });
        let depth = |pid: &i32| {
            let up = |pid: &i32| Some(targets.get(pid)?.parent);
            std::iter::successors(Some(*pid), up).take(targets.len() + 1).count()
        };
        let mut order: Vec<i32> = targets.keys().copied().collect();
        order.sort_by_cached_key(depth);

        let tops = order.iter().filter(|pid| !targets.contains_key(&targets[pid].parent));
        let mut changes: Vec<Change> = Vec::new();
        for top in tops {
            let echoes = self.wrappers(procs, family, *top, targets[top].parent);
            let new: Vec<Change> = echoes.into_iter().filter(|c| !changes.contains(c)).collect();
            changes.extend(new);
        }
        self.wrapper_cpu =
            wrapper_pids(&changes).filter_map(|pid| Some((pid, cpu_time(pid)?))).collect();
        self.unaware.clear();
        changes.extend(order.iter().map(|pid| Change::Stop(family.members[pid].identity)));
        log.record(&changes)?;
        (self.changes, self.since) = (changes, Some(Instant::now()));
        if let Some(shim_group) = self.shim_group.as_ref().filter(|shim_group| shim_group.in_step) {
            shim_group.pause(
                family.members.keys().copied().filter(|p| !targets.contains_key(p)).collect(),
            );
            self.by_shim = true;
            return Ok(());
        }

        // A parent that is still running when its child stops may see that, and act on it later.
        let (deadline, mut awaited) = (Instant::now() + PARENT_PATIENCE, BTreeSet::new());
        for pid in order {
            let parent = targets[&pid].parent;
            if targets.contains_key(&parent)
                && awaited.insert(parent)
                && halts_by(procs, parent, deadline)
            {
                self.unaware.insert(parent);
            }
            family.members[&pid].process.signal(Signal::STOP).map_err(|error| {
                io::Error::new(error.kind(), format!("cannot signal process {pid}: {error}"))
            })?;
        }
        Ok(())
    }

    /// Resumes, children first. Whatever fails, the rest is resumed; an error says why this group
    /// should not be paused again.
    fn resume(&mut self, context: &mut Context) -> io::Result<()> {
        let (procs, family, log) = (context.procs, context.family, &mut *context.log);
        let proven = self.since.take().is_some_and(|since| since.elapsed() >= PROOF);
        // One that has waited for a CPU throughout has shown nothing.
        let is_starved = |(pid, cpu): &(i32, Duration)| {
            procs.is_runnable(*pid, *pid) && cpu_time(*pid) == Some(*cpu)
        };
        let starved: BTreeMap<i32, Duration> =
            std::mem::take(&mut self.wrapper_cpu).into_iter().filter(is_starved).collect();
        self.strict = false;
        self.watch_parents(procs, family, log);
        let (mut outcome, mut changes) = (Ok(()), std::mem::take(&mut self.changes));
        changes.reverse();
        let shim_group = self.shim_group.as_ref().filter(|_| std::mem::take(&mut self.by_shim));
        let resumed = shim_group.is_some_and(|shim_group| shim_group.resume().is_ok());
        let by_hand = std::mem::take(&mut self.by_hand);
        let (logged, mut supervisor_followed) = (changes.len(), false);
        changes.retain(|change| {
            let lifted = match change {
                Change::Stop(who) if resumed && !by_hand.contains(&who.pid) => Ok(false),
                Change::Stop(who) => match family.members.get(&who.pid) {
                    Some(member) => signals::lift(procs, &member.process).map(|_| false),
                    None => Ok(false),
                },
                Change::Echo(who) => match Process::find(procs, *who) {
                    Ok(Some(wrapper)) => signals::lift_echo(procs, &wrapper),
                    other => other.map(|_| false),
                },
                _ => Ok(false),
            };
            match (change, &lifted) {
                (Change::Echo(who), Ok(true)) if family.members.contains_key(&who.pid) => {
                    (self.stop_supervisors, supervisor_followed) = (true, true);
                }
                (Change::Echo(who), Ok(true)) if !supervisor_followed => {
                    let message =
                        format!("process {} stops itself whenever its child does", who.pid);
                    outcome = Err(io::Error::other(message));
                }
                (Change::Echo(who), Ok(false)) if proven && !starved.contains_key(&who.pid) => {
                    self.calm.push(*who)
                }
                _ => {}
            }
            lifted.map_err(|error| outcome = Err(error)).is_ok()
        });
        self.calm.retain(|who| family.members.values().any(|member| member.parent == who.pid));
        log.failures += (logged - changes.len()) as u64;
        log.settle(&changes);
        self.notices.follow_up(procs, family, log, FIRST_LOOK);
        outcome
    }

    /// Whether everything that we stopped has stayed so. A process needs a CPU to stop on, so in a
    /// crowd one may still be runnable; it has escaped only if it has gone on working.
    fn confirm(
        &mut self,
        Context { procs, family, .. }: &mut Context,
        _: Duration,
    ) -> Option<bool> {
        let escaped = |member: &Member| {
            procs.status(member.identity.pid).is_some_and(|status| match status.state {
                'S' => !status.is_pending(Signal::STOP),
                'R' => member.unread_cpu() > PROOF,
                _ => false,
            }) && !member.process.has_ended()
        };
        let held = !self.changes.iter().any(|change| match change {
            // One that has been put in a tenant's freezer since is the freezer's to hold.
            Change::Stop(who) if !family.in_freezers.contains(&who.pid) => {
                family.members.get(&who.pid).is_some_and(escaped)
            }
            _ => false,
        });
        self.stop_supervisors |= !held;
        Some(held)
    }
}
