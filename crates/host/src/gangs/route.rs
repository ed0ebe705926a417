//! Chooses the gate by which a gang can be paused without its shell or its parents noticing.

use procfs::process::Stat;
use rustix::process::Signal;

use super::members::GangMembers;
use crate::gate::gates::Gate;
use crate::gate::{freezer, priority, scope};
use crate::procfs::procs::Procs;
use crate::register::admission::shell_of;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GateChoice {
    /// A cgroup is made for it, inside the one that it is in.
    Freezer,
    /// Its user's manager gives it a scope first, in which a cgroup can be made.
    Scope,
    /// It is followed process by process, for signals or the priority gate.
    Processes,
}

/// A shell with job control ignores this signal, so that it can take the terminal back.
fn controls_jobs(procs: &Procs, pid: i32) -> bool {
    procs
        .status(pid)
        .is_some_and(|status| status.ignores(Signal::TTOU) && !status.ignores(Signal::CHILD))
}

fn heeds_hang_up(procs: &Procs, pid: i32) -> bool {
    procs.status(pid).is_some_and(|status| !status.ignores(Signal::HUP))
}

/// What SIGSTOP would do to a process, if it would do harm. A job of ours is `anchored` against hang-ups.
fn harm(procs: &Procs, stat: &Stat, anchored: bool) -> Option<&'static str> {
    let shell = shell_of(procs, stat).filter(|shell| controls_jobs(procs, shell.pid));
    let is_in_front = stat.tpgid == stat.pgrp;
    match shell {
        Some(shell) if shell.pid == stat.ppid && is_in_front => {
            Some("it is a shell's foreground job, which a stop would send to the background")
        }
        Some(shell) if shell.pid == stat.ppid => {
            Some("it is a shell's background job, and the shell would see each stop")
        }
        // In the foreground it would be hung up with its shell anyway.
        Some(_) if !anchored && !is_in_front && heeds_hang_up(procs, stat.pid) => {
            Some("it would be hung up if its shell exited during a stop")
        }
        _ => (stat.session == stat.pid && procs.holds_terminal(stat.ppid))
            .then_some("its parent gives it a terminal, and may stop whenever it does"),
    }
}

/// The error says why no gate is safe.
pub(crate) fn choose(
    procs: &Procs,
    gate: Gate,
    members: &[&GangMembers],
    in_job: bool,
) -> Result<GateChoice, String> {
    let stats: Vec<Stat> =
        members.iter().filter_map(|gang_members| procs.stat(gang_members.who.pid)).collect();
    if !gate.stops() {
        // Inside a job it can still be given CPUs of its own.
        return match stats.iter().find_map(|stat| priority::home_of(procs, stat.pid).err()) {
            Some(_)
                if !in_job && stats.iter().all(|it| scope::can_leave_session(procs, it.pid)) =>
            {
                Ok(GateChoice::Scope)
            }
            Some(error) if !in_job => Err(priority::lacking(&error)),
            _ => Ok(GateChoice::Processes),
        };
    }
    let may_freeze = matches!(gate, Gate::Auto | Gate::Freezer);
    let can_nest = |stat: &Stat| {
        let home = freezer::parent_for(procs, stat.pid);
        // Inside a job that signals pause, a cgroup would be someone else's to make.
        home.is_ok_and(|dir| !in_job || freezer::maker(&dir).is_some())
    };
    if may_freeze && stats.iter().all(can_nest) {
        return Ok(GateChoice::Freezer);
    }
    let Some(harm) = stats.iter().find_map(|stat| harm(procs, stat, in_job)) else {
        return Ok(GateChoice::Processes);
    };
    let can_move = |stat: &Stat| scope::can_leave_session(procs, stat.pid);
    match may_freeze && !in_job && stats.iter().all(can_move) {
        true => Ok(GateChoice::Scope),
        false => Err(format!(
            "{harm}, and the freezer cannot be used for it; start it with `consolidator exec`"
        )),
    }
}
