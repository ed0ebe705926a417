//! The processes of a group that no cgroup encloses: who they are, and the CPU time they use.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

use procfs::process::Stat;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::procfs::process::{Identity, Process, is_gone};
use crate::procfs::procs::Procs;

#[derive(Debug)]
pub(crate) struct Member {
    pub process: Process,
    pub identity: Identity,
    pub parent: i32,
    /// It launched the job and collects its orphans. It is never paused.
    pub keeper: bool,
    /// It used next to no CPU time in its last window.
    pub idle: bool,
    /// Held by the members whose parent is not one. Others are found through their ancestors.
    pub ownership: Option<OwnedFd>,
    own: Duration,
    reaped: Duration,
    in_kernel: Duration,
}

/// A member stays one until it is reaped, whoever its parent becomes.
#[derive(Debug, Default)]
pub(crate) struct Family {
    pub members: BTreeMap<i32, Member>,
    /// The ordinary user who registered it, for whom nobody else's process may be stopped.
    pub user: Option<u32>,
    /// It was registered to stay in its own cgroups.
    pub in_place: bool,
    /// Descendants that have moved into another group's cgroup.
    pub ceded: BTreeSet<i32>,
    /// Members that a gang pauses. Their time is still counted here, as their parents will reap it.
    pub lent: BTreeSet<i32>,
    /// Members that the freezer pauses, to keep tenants apart.
    pub in_freezers: BTreeSet<i32>,
    /// It is a gang, so its members' children do not belong to it.
    pub is_gang: bool,
    /// Time that has been counted once, and will show again as a parent's reaped children's.
    owed: Duration,
    /// The time that its members have spent in the kernel, since this was last taken.
    pub in_kernel: Duration,
}

/// Kept free, since resuming a group and writing the undo log need some.
const SPARE_DESCRIPTORS: u64 = 16;
const IDLE: Duration = Duration::from_millis(5);

fn time(ticks: u64) -> Duration {
    Duration::from_millis(ticks * 1000 / procfs::ticks_per_second())
}

fn reaped(stat: &Stat) -> Duration {
    time((stat.cutime + stat.cstime).max(0) as u64)
}

impl Member {
    /// CPU time used since the family was last read.
    pub fn unread_cpu(&self) -> Duration {
        self.process.cpu_time().unwrap_or_default().saturating_sub(self.own)
    }
}

impl Family {
    /// Adds a process, unless it is a member or has gone. Returns whether it did.
    pub fn adopt(&mut self, procs: &Procs, pid: i32, keeper: bool) -> io::Result<bool> {
        if self.members.contains_key(&pid) || self.ceded.contains(&pid) {
            return Ok(false);
        }
        let process = match Process::open(pid) {
            Err(error) if is_gone(&error) => return Ok(false),
            opened => opened?,
        };
        // Descriptors are handed out lowest first, so its number says how many are in use.
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        if process.as_fd().as_raw_fd() as u64 + SPARE_DESCRIPTORS >= limit {
            return Err(Errno::MFILE.into());
        }
        let is_a_program = |stat: &Stat| stat.flags & libc::PF_KTHREAD as u32 == 0;
        let Some(stat) = procs.stat(pid).filter(is_a_program) else { return Ok(false) };
        let member = Member {
            process,
            identity: Identity { pid, start: stat.starttime },
            parent: stat.ppid,
            keeper,
            idle: false,
            ownership: None,
            own: Duration::ZERO,
            reaped: Duration::ZERO,
            in_kernel: Duration::ZERO,
        };
        self.members.insert(pid, member);
        Ok(true)
    }

    /// Adds the members' descendants, as procfs lists them now.
    pub fn search(&mut self, procs: &Procs, except: &[i32]) -> io::Result<()> {
        let mut parents = if self.is_gang { Vec::new() } else { self.live() };
        while let Some(parent) = parents.pop() {
            for child in procs.children(parent).into_iter().filter(|pid| !except.contains(pid)) {
                if self.adopt(procs, child, false)? {
                    parents.push(child);
                }
            }
        }
        Ok(())
    }

    /// The members whose parent is not one. The rest can be found through them.
    pub fn tops(&self) -> impl Iterator<Item = &Member> {
        self.members.values().filter(|member| !self.members.contains_key(&member.parent))
    }

    /// The members that are this family's to stop.
    pub fn pausable(&self) -> impl Iterator<Item = &Member> {
        let is_anothers = |pid: &i32| self.lent.contains(pid) || self.in_freezers.contains(pid);
        self.members
            .values()
            .filter(move |member| !member.keeper && !is_anothers(&member.identity.pid))
    }

    /// The members that have not ended, the keeper among them.
    pub fn live(&self) -> Vec<i32> {
        let live = self.members.iter().filter(|(_, member)| !member.process.has_ended());
        live.map(|(&pid, _)| pid).collect()
    }

    /// CPU time used since the last call. Children too short-lived to be seen are counted when
    /// a member reaps them. Also drops the members that have been reaped.
    pub fn take_cpu(&mut self, procs: &Procs) -> Duration {
        let [mut used, mut newly_reaped, mut debt] = [Duration::ZERO; 3];
        self.members.retain(|&pid, member| {
            let own = member.process.cpu_time().unwrap_or(member.own);
            let stat = procs.stat(pid);
            // An unreadable `stat` alone proves nothing: we may be out of descriptors.
            if stat.as_ref().map_or_else(
                || member.process.has_ended(),
                |s| s.starttime != member.identity.start,
            ) {
                debt += member.own + member.reaped;
                return false;
            }
            let Some(stat) = stat else { return true };
            member.idle = own.saturating_sub(member.own) < IDLE;
            used += own.saturating_sub(member.own);
            let before = std::mem::replace(&mut member.in_kernel, time(stat.stime));
            self.in_kernel += member.in_kernel.saturating_sub(before);
            if !self.is_gang {
                newly_reaped += reaped(&stat).saturating_sub(member.reaped);
            }
            (member.own, member.reaped, member.parent) = (own, reaped(&stat), stat.ppid);
            true
        });
        // A parent read just before it reaps pays next time. One that ignores SIGCHLD never does.
        let left = newly_reaped.saturating_sub(self.owed);
        self.owed = debt.saturating_sub(left);
        used + left.saturating_sub(debt)
    }
}
