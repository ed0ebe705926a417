//! Decides whether a process may be registered, and which gate will pause it. It only reads, so a
//! refusal changes nothing.

use std::io;
use std::path::Path;

use procfs::process::{Stat, StatFlags};
use serde::{Deserialize, Serialize};

use crate::process::{Identity, Process, is_gone};
use crate::procs::Procs;
use crate::{claim, freezer};

/// How groups are paused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Gate {
    /// The freezer for jobs that we launch and for those that signals would upset, where it can
    /// be had; else signals.
    #[default]
    Auto,
    /// SIGSTOP and SIGCONT.
    Signal,
    /// The cgroup v2 freezer.
    Freezer,
}

/// A process to register, with its descendants.
#[derive(Clone, Copy, Debug)]
pub struct Root {
    /// Its PID.
    pub pid: i32,
    /// It is one of our keepers: the job is its child, and it is not itself signalled.
    pub keeper: bool,
}

/// Why a registration was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Refusal {
    #[error("there is no process {0}; give the PID of a running process, not of a thread")]
    Missing(i32),
    #[error("process {0} is {1}, which is never paused; register the job's own PID")]
    Protected(i32, &'static str),
    #[error("process {0} belongs to another user (uid {1}); register it as that user or as root")]
    NotYours(i32, u32),
    #[error("process {0} is already in group {1}; unregister that group first")]
    Grouped(i32, String),
    #[error(
        "process {0} is already held by another consolidator daemon (pid {1}); unregister it there"
    )]
    Held(i32, i32),
    #[error(
        "process {0} is a shell's foreground job, which SIGSTOP would send to the background, and \
         the freezer is not in use ({1}); start it with `consolidator exec`"
    )]
    Foreground(i32, String),
    #[error("cannot use the freezer for process {0}: {1}; run as root, or use --gate signal")]
    NoFreezer(i32, io::Error),
    #[error("cannot take hold of process {0}: {1}{hint}", hint = descriptor_hint(.1))]
    Io(i32, io::Error),
}

pub(crate) fn descriptor_hint(error: &io::Error) -> &'static str {
    match error.raw_os_error() {
        Some(libc::EMFILE) => {
            "; each process needs a descriptor, so raise the hard limit (ulimit -Hn)"
        }
        _ => "",
    }
}

/// The ancestor that controls a process's group: the nearest one outside it, if that is in the
/// same session. A group without one is orphaned.
fn shell_of(procs: &Procs, stat: &Stat) -> Option<Stat> {
    procs
        .ancestors(stat.pid)
        .find(|up| up.pgrp != stat.pgrp)
        .filter(|up| up.session == stat.session)
}

/// Whether no shell controls our own process group, as under cron or `ssh HOST COMMAND`.
pub fn is_orphaned(proc_root: &Path) -> bool {
    let procs = Procs::new(proc_root);
    procs.stat(std::process::id() as i32).is_some_and(|stat| shell_of(&procs, &stat).is_none())
}

pub(crate) struct Admitted {
    pub process: Process,
    pub root: Root,
    pub owner: u32,
    pub freezer: bool,
    /// What the user should know, should it be paused by signals.
    pub risk: Option<String>,
}

/// `protected` are our own processes. `rival` names the other group that a process is in, if any.
pub(crate) fn admit(
    procs: &Procs,
    gate: Gate,
    root: Root,
    protected: &[i32],
    rival: impl Fn(i32) -> Option<String>,
) -> Result<Admitted, Refusal> {
    let pid = root.pid;
    let process = Process::open(pid)
        .map_err(|e| if is_gone(&e) { Refusal::Missing(pid) } else { Refusal::Io(pid, e) })?;
    let found = procs.stat(pid).zip(procs.status(pid)).filter(|_| !process.has_ended());
    let (stat, status) = found.ok_or(Refusal::Missing(pid))?;
    let us = rustix::process::geteuid().as_raw();
    match pid {
        1 => return Err(Refusal::Protected(pid, "init")),
        _ if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 => {
            return Err(Refusal::Protected(pid, "a kernel thread"));
        }
        _ if protected.contains(&pid) => {
            return Err(Refusal::Protected(pid, "part of this daemon"));
        }
        _ if us != 0 && status.real_uid != us => {
            return Err(Refusal::NotYours(pid, status.real_uid));
        }
        _ => {}
    }
    let tree = procs.tree(pid, protected);
    if let Some((pid, name)) = tree.iter().find_map(|&pid| Some((pid, rival(pid)?))) {
        return Err(Refusal::Grouped(pid, name));
    }
    let above: Vec<Stat> = procs.ancestors(pid).collect();
    let below: Vec<Stat> = tree.iter().filter_map(|&pid| procs.stat(pid)).collect();
    let claims = above.iter().chain(&below).filter_map(|stat| {
        claim::holder(Identity { pid: stat.pid, start: stat.starttime }, status.real_uid)
    });
    let makers = tree.iter().filter_map(|&pid| {
        let maker = freezer::maker(procs.file(pid, "cgroup")?.trim().as_ref())?;
        Process::find(procs, maker).ok()?.filter(|maker| !maker.has_ended()).map(|m| m.pid())
    });
    if let Some(daemon) = claims.chain(makers).find(|daemon| !protected.contains(daemon)) {
        return Err(Refusal::Held(pid, daemon));
    }

    let shell = shell_of(procs, &stat).filter(|_| !root.keeper);
    let risk = shell.as_ref().map(|shell| {
        format!(
            "process {pid} is paused by signals: its shell (process {}) sees each stop, and if \
             that exits during one, the kernel hangs the job up. \
             Start it with `consolidator exec` or `setsid` to rule that out",
            shell.pid
        )
    });
    let wanted = gate == Gate::Freezer || (gate == Gate::Auto && (root.keeper || risk.is_some()));
    let freezer = match freezer::parent_for(procs, pid) {
        Err(error) if gate == Gate::Freezer => return Err(Refusal::NoFreezer(pid, error)),
        Ok(_) if wanted => Ok(()),
        Ok(_) => Err("--gate signal".to_owned()),
        Err(error) => Err(error.to_string()),
    };
    let foreground = shell.is_some_and(|shell| shell.pid == stat.ppid) && stat.tpgid == stat.pgrp;
    match freezer {
        Err(reason) if foreground => Err(Refusal::Foreground(pid, reason)),
        _ => Ok(Admitted { process, root, owner: status.real_uid, freezer: freezer.is_ok(), risk }),
    }
}
