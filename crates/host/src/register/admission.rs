//! Decides whether a process or a cgroup may be registered, and which gate will pause it. It only
//! reads, so a refusal changes nothing. For an ordinary user it admits nothing that they could not
//! pause themselves.

use std::io;
use std::path::{Path, PathBuf};

use procfs::process::{Stat, StatFlags};
use rustix::process::Signal;
use types::GroupId;

use crate::cgroup;
use crate::discover::target::Root;
use crate::gate::freezer;
use crate::gate::gates::Gate;
use crate::groups::table::{GroupTable, descriptor_hint};
use crate::members::ownership::{self, Owned};
use crate::procfs::process::{Identity, Process, is_gone};
use crate::procfs::procs::Procs;

/// The ancestor that controls a process's group: the nearest one outside it, if that is in the
/// same session. A group without one is orphaned.
pub(crate) fn shell_of(procs: &Procs, stat: &Stat) -> Option<Stat> {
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

/// The daemons that hold any of these processes, an ancestor of the first, or any of these cgroups.
pub(crate) fn holders(procs: &Procs, pids: &[i32], dirs: &[PathBuf]) -> impl Iterator<Item = i32> {
    let first = pids.first().copied().unwrap_or_default();
    let stats = procs.ancestors(first).chain(pids.iter().filter_map(|&pid| procs.stat(pid)));
    let processes = stats.filter_map(|Stat { pid, starttime: start, .. }| {
        ownership::holder(Owned::Process(Identity { pid, start }), procs.status(pid)?.real_uid)
    });
    let members = pids.iter().filter_map(|&pid| {
        let who = Identity { pid, start: procs.stat(pid)?.starttime };
        ownership::holder(Owned::Member(who), procs.status(pid)?.real_uid)
    });
    let home = procs.cgroup(first, "").unwrap_or_default();
    let homes = home.ancestors().chain(dirs.iter().map(PathBuf::as_path)).filter_map(|dir| {
        ownership::holder(Owned::Cgroup(cgroup::inode(dir)?), cgroup::freezer_owner(dir)?)
    });
    let makers = pids.iter().filter_map(|&pid| {
        let maker = freezer::maker(procs.file(pid, "cgroup")?.trim().as_ref())?;
        Process::find(procs, maker).ok()?.filter(|maker| !maker.has_ended()).map(|m| m.pid())
    });
    processes.chain(members).chain(homes).chain(makers).collect::<Vec<_>>().into_iter()
}

/// The PID of the daemon that has this process in a group, if one has.
pub fn our_holder(proc_root: &Path) -> Option<i32> {
    holders(&Procs::new(proc_root), &[std::process::id() as i32], &[]).next()
}

pub(crate) struct Admitted {
    pub process: Process,
    pub root: Root,
    pub freezer: bool,
    /// What the user should know, should it be paused by signals.
    pub risk: Option<String>,
}

/// What a registration is judged by.
pub(crate) struct Admission<'a> {
    pub table: &'a GroupTable,
    /// The group that is made or added to.
    pub id: GroupId,
    pub gate: Gate,
    /// The ordinary user for whom it is made. `None` for root.
    pub user: Option<u32>,
}

impl Admission<'_> {
    /// Refuses processes that another group or another daemon holds. `dirs` are cgroups of theirs.
    fn check_free(&self, pids: &[i32], dirs: &[PathBuf]) -> Result<(), Refusal> {
        let procs = &self.table.procs;
        if let Some((pid, group)) = self.table.holder(pids, Some(self.id)) {
            return Err(Refusal::Grouped(pid, group.name.clone()));
        }
        let Some(&first) = pids.first() else { return Ok(()) };
        let daemon = holders(procs, pids, dirs).find(|pid| !self.table.protected.contains(pid));
        daemon.map_or(Ok(()), |daemon| Err(Refusal::Held(first, daemon)))
    }

    /// Whether a cgroup may be made for this process. Asking for the freezer outright overrules
    /// systemd's wish to be the only writer. So does a shell's `foreground` job, which nothing else can pause.
    fn check_freezer(&self, pid: i32, foreground: bool) -> io::Result<()> {
        let dir = freezer::parent_for(&self.table.procs, pid)?;
        let procs = &self.table.procs;
        let is_theirs = |pid: &i32| {
            self.user.zip(procs.status(*pid)).is_none_or(|(uid, status)| uid == status.real_uid)
        };
        let fault = match self.user {
            _ if foreground && procs.tree(pid, &[]).iter().all(is_theirs) => return Ok(()),
            Some(uid) if cgroup::owner(&dir) != Some(uid) => "is not yours",
            _ if self.gate != Gate::Freezer && !cgroup::is_delegated(&dir) => "is systemd's",
            _ => return Ok(()),
        };
        Err(io::Error::other(format!("its cgroup {} {fault}", dir.display())))
    }

    pub fn admit(&self, root: Root) -> Result<Admitted, Refusal> {
        let (pid, procs, gate) = (root.pid, &self.table.procs, self.gate);
        let process = Process::open(pid)
            .map_err(|e| if is_gone(&e) { Refusal::Missing(pid) } else { Refusal::Io(pid, e) })?;
        let found = procs.stat(pid).filter(|stat| root.start.is_none_or(|at| at == stat.starttime));
        let found = found.zip(procs.status(pid)).filter(|_| !process.has_ended());
        let (stat, status) = found.ok_or(Refusal::Missing(pid))?;
        match pid {
            1 => return Err(Refusal::Protected(pid, "init")),
            _ if stat.flags & StatFlags::PF_KTHREAD.bits() != 0 => {
                return Err(Refusal::Protected(pid, "a kernel thread"));
            }
            _ if self.table.protected.contains(&pid) => {
                return Err(Refusal::Protected(pid, "part of this daemon"));
            }
            _ if self.user.is_some_and(|uid| uid != status.real_uid) => {
                return Err(Refusal::NotYours(pid, status.real_uid));
            }
            _ => {}
        }
        self.check_free(&procs.tree(pid, &self.table.protected), &[])?;

        if root.in_place || !gate.stops() {
            return Ok(Admitted { process, root, freezer: false, risk: None });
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
        let wanted =
            gate == Gate::Freezer || (gate == Gate::Auto && (root.keeper || risk.is_some()));
        let foreground =
            shell.is_some_and(|shell| shell.pid == stat.ppid) && stat.tpgid == stat.pgrp;
        let freezer = match self.check_freezer(pid, foreground) {
            Err(error) if gate == Gate::Freezer => return Err(Refusal::NoFreezer(pid, error)),
            Ok(()) if wanted => Ok(()),
            Ok(()) => Err(format!("--gate {gate:?}").to_lowercase()),
            Err(error) => Err(error.to_string()),
        };
        let unwarned = root.unasked && status.real_uid != rustix::process::geteuid().as_raw();
        match freezer {
            Err(reason) if foreground => Err(Refusal::Foreground(pid, reason)),
            Err(reason) if risk.is_some() && unwarned && !status.ignores(Signal::HUP) => {
                Err(Refusal::Unwarned(pid, reason))
            }
            _ => Ok(Admitted { process, root, freezer: freezer.is_ok(), risk }),
        }
    }

    /// Returns whether it is paused by the freezer.
    pub fn admit_cgroup(&self, dir: &Path, container: bool) -> Result<bool, Refusal> {
        let refuse = |cause: &str| Err(Refusal::Cgroup(dir.into(), cause.into()));
        let Some(owner) = cgroup::freezer_owner(dir) else {
            return refuse("it is the root, or has gone");
        };
        if self.user.is_some_and(|uid| uid != owner) {
            return refuse("it belongs to another user; register it as that user or as root");
        }
        let pids = cgroup::processes(dir);
        if pids.iter().any(|pid| *pid == 1 || self.table.protected.contains(pid)) {
            return refuse("init or this daemon is in it; name a cgroup further down");
        }
        self.check_free(&pids, &cgroup::walk(dir, |_| true))?;
        Ok(self.gate == Gate::Freezer || (self.gate == Gate::Auto && !container))
    }
}

/// Why a registration was refused.
#[derive(Debug, thiserror::Error)]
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
    #[error(
        "process {0} is a job of another user's shell, and would be hung up if that exited during \
         a pause, as the freezer is not in use ({1}); set gate to freezer, or have it started with \
         `consolidator exec` or `nohup`"
    )]
    Unwarned(i32, String),
    #[error("cannot register cgroup {}: {}", .0.display(), .1)]
    Cgroup(PathBuf, String),
    #[error("cannot use the freezer for process {0}: {1}; run as root, or use --gate signal")]
    NoFreezer(i32, io::Error),
    #[error("cannot take hold of process {0}: {1}{hint}", hint = descriptor_hint(.1))]
    Io(i32, io::Error),
}
