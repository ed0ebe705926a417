//! Gives a job that we launch a systemd scope of its own, with `Delegate=`, so that a cgroup may
//! be made for it and so that it belongs to no unit of ours.

use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use nix::sys::signal::SigSet;
use rustix::process::Signal;

use super::priority;
use crate::cgroup::systemd::{self, Manager, Property};
use crate::cgroup::{self, PREFIX, name};
use crate::procfs::procs::{Procs, text};

const PATIENCE: Duration = Duration::from_secs(5);

/// Whether a job would escape a limit by leaving this cgroup.
fn has_limits(dir: &Path) -> bool {
    let files = ["cpu.max", "cpuset.cpus", "cpuset.mems", "io.max", "memory.high", "memory.max"];
    let mut values = files.iter().filter_map(|file| text(dir.join(file)));
    values.any(|value| value.split_whitespace().next().is_some_and(|first| first != "max"))
}

/// Whether this user's manager can give a process a scope in place of its login session's. That manager
/// ends at their last logout, and its scopes with it. So only a job that would not outlive its terminal may go.
/// Root can make a cgroup inside a session's, and takes no job from logind.
pub(crate) fn can_leave_session(procs: &Procs, pid: i32) -> bool {
    let us = rustix::process::geteuid();
    let manager = systemd::socket(Some(us.as_raw()));
    !us.is_root()
        && procs.stat(pid).is_some_and(|stat| stat.tpgid == stat.pgrp)
        && procs.status(pid).is_some_and(|status| !status.ignores(Signal::HUP))
        && procs
            .cgroup(pid, "")
            .is_some_and(|dir| name(&dir).starts_with("session-") && !has_limits(&dir))
        && Path::new(&manager).exists()
}

/// Gives a foreground job of this user's a scope in place of its login session's, if that is safe. Returns
/// whether it did.
pub fn leave_session(proc_root: &Path, pid: i32) -> bool {
    can_leave_session(&Procs::new(proc_root), pid) && enter_scope(proc_root, pid).is_ok()
}

/// Whether the priority gate can hold the jobs that this process starts, and if not, why.
pub fn priority_gate(proc_root: &Path) -> io::Result<()> {
    let (procs, uid) = (Procs::new(proc_root), rustix::process::geteuid().as_raw());
    let manager = procs.cgroup_dir("", &format!("/user.slice/user-{uid}.slice/user@{uid}.service"));
    let in_a_scope = manager.is_some_and(|manager| priority::check_home(&manager).is_ok());
    let own = procs.cpu_cgroup(std::process::id() as i32);
    let own = own.ok_or_else(|| io::Error::other("no cgroups are mounted"));
    if in_a_scope { Ok(()) } else { priority::check_home(&own?) }
}

fn start_scope(
    user: Option<u32>,
    scope: &str,
    pid: i32,
    slice: Option<String>,
    service: Option<String>,
) -> io::Result<()> {
    // This thread may outlast the wait for it, and must take no signal that a launcher is to pass on.
    SigSet::all().thread_block()?;
    let mut manager = Manager::connect(user)?;
    let mut properties = vec![
        ("Description", Property::Text("A job launched by consolidator".into())),
        ("PIDs", Property::Pids(vec![pid as u32])),
        // With no controllers: switching one on would change how the whole slice is shared.
        ("DelegateControllers", Property::Names(Vec::new())),
        ("TasksMax", Property::Number(u64::MAX)),
        ("CollectMode", Property::Text("inactive-or-failed".into())),
    ];
    properties.extend(slice.map(|slice| ("Slice", Property::Text(slice))));
    // Stopping the service that launched the job stops the job, if it would have done so before. cron's and
    // sshd's are spared.
    let kills_all = |service: &String| {
        let mode = manager.property(service, "Service", "KillMode");
        matches!(mode.as_deref(), Some("control-group" | "mixed"))
    };
    properties.extend(service.filter(kills_all).map(|it| ("PartOf", Property::Names(vec![it]))));
    manager.start(scope, &properties)
}

/// Moves a process of this user's into a new scope of this user's service manager, in the slice
/// that it is in. It stays where it is without systemd, in a delegated cgroup, and in a unit that
/// has limits of its own.
pub fn enter_scope(proc_root: &Path, pid: i32) -> io::Result<()> {
    let procs = Procs::new(proc_root);
    let Some((dir, stat)) = procs.cgroup(pid, "").zip(procs.stat(pid)) else { return Ok(()) };
    let Some(unit) = cgroup::unit_of(&dir) else { return Ok(()) };
    if cgroup::is_delegated(&dir) || has_limits(unit) {
        return Ok(());
    }
    // The units that belong to the manager that is asked: root's is the system's.
    let root = rustix::process::geteuid().is_root();
    let path: Vec<&str> = unit.iter().filter_map(|part| part.to_str()).collect();
    let user_manager = path.iter().position(|part| part.starts_with("user@"));
    let own = match (root, user_manager) {
        (true, at) => &path[..at.map_or(path.len(), |at| at + 1)],
        (false, Some(at)) => &path[at + 1..],
        (false, None) if name(unit).starts_with("session-") => &[],
        (false, None) => return Ok(()),
    };
    let user = (!root).then(|| rustix::process::geteuid().as_raw());
    let scope = format!("{PREFIX}job-{pid}-{}.scope", stat.starttime);
    let slice = own.iter().rfind(|part| part.ends_with(".slice")).map(|it| it.to_string());
    let service = own.last().filter(|part| part.ends_with(".service")).map(|it| it.to_string());
    // The connection has no time limit of its own.
    let ((sender, answer), new) = (mpsc::channel(), scope.clone());
    std::thread::Builder::new()
        .name("cons-systemd".into())
        .spawn(move || sender.send(start_scope(user, &new, pid, slice, service)))?;
    answer.recv_timeout(PATIENCE).map_err(|_| io::Error::other("systemd did not answer"))??;
    // The answer says only that the move is queued.
    let began = Instant::now();
    while procs.cgroup(pid, "").is_some_and(|dir| name(&dir) != scope) {
        if began.elapsed() > PATIENCE {
            return Err(io::Error::other(format!("systemd did not start {scope}")));
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    Ok(())
}
