//! Makes a group of a gang that the scanner has found, and says which gangs stand in a registration's way.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use types::GroupId;

use super::found::{FoundGang, Held, ScanRequest, Strays};
use super::route::GateChoice;
use crate::cgroup::{self, cgroupfs};
use crate::discover::target::Target;
use crate::gate::freezer::Freezer;
use crate::gate::gates::Gate;
use crate::gate::scope;
use crate::groups::group::Group;
use crate::groups::table::{GroupTable, watch};
use crate::host::Host;
use crate::procfs::process::{Identity, Process};
use crate::procfs::procs::Procs;

/// A gang on its way into a group, by the same three steps as [`NewMembers`](crate::NewMembers).
#[derive(Debug)]
#[must_use]
pub struct NewGang {
    job: Option<GroupId>,
    gate: Gate,
    members: Vec<Identity>,
    /// The cgroups that are planned, and the processes for each. The other gates need none.
    freezers: Vec<(Freezer, Vec<i32>)>,
    outcome: io::Result<()>,
}

impl FoundGang {
    /// Has systemd move it to where a cgroup can be made for it, if that is needed. It is slow.
    pub fn make_way(&self, proc_root: &Path) -> io::Result<()> {
        let mut moved = self.pids.iter().filter(|_| self.route == Ok(GateChoice::Scope));
        moved.try_for_each(|pid| scope::enter_scope(proc_root, *pid))
    }
}

impl Strays {
    /// Moves each back to where its parent came from. It is slow.
    pub fn evict(self) {
        for (pid, dir) in self.0.into_iter().filter(|(pid, dir)| cgroup::listed(dir).contains(pid))
        {
            // One that has just exited cannot be moved, and need not be.
            let _ = dir.parent().map(|home| cgroupfs::write(home, "cgroup.procs", pid));
        }
    }
}

fn find(procs: &Procs, who: Identity) -> io::Result<Process> {
    Process::find(procs, who)?
        .filter(|process| !process.has_ended())
        .ok_or(io::ErrorKind::NotFound.into())
}

impl NewGang {
    /// It changes nothing but the undo log. One that is `never_paused` needs no cgroup.
    pub fn admit(table: &mut GroupTable, seen: &FoundGang, never_paused: bool) -> Self {
        let (job, members) = (seen.job, seen.members.clone());
        let mut capture =
            Self { job, gate: seen.gate, members, freezers: Vec::new(), outcome: Ok(()) };
        capture.outcome = match (&seen.route, table.holder(&seen.pids, job)) {
            (Err(objection), _) => Err(io::Error::other(objection.clone())),
            (_, Some((_, group))) => {
                Err(io::Error::other(format!("it is in group {}", group.name)))
            }
            (Ok(GateChoice::Freezer | GateChoice::Scope), None)
                if !never_paused && seen.gate.stops() =>
            {
                capture.plan(table)
            }
            _ => Ok(()),
        };
        capture
    }

    fn plan(&mut self, table: &mut GroupTable) -> io::Result<()> {
        let mut homes: BTreeMap<Option<PathBuf>, Vec<Identity>> = BTreeMap::new();
        for who in &self.members {
            homes.entry(table.procs.cgroup(who.pid, "")).or_default().push(*who);
        }
        for together in homes.into_values() {
            let first = find(&table.procs, together[0])?;
            let freezer = Freezer::plan(&table.procs, &mut table.log, first, false)?;
            self.freezers.push((freezer, together.iter().map(|who| who.pid).collect()));
        }
        Ok(())
    }

    /// Moves its processes into their cgroups, if the freezer is to pause them.
    pub fn enclose(mut self) -> Self {
        if self.outcome.is_ok() {
            self.outcome =
                self.freezers.iter().try_for_each(|(freezer, pids)| freezer.fill_with(pids));
        }
        self
    }

    /// `NotFound` says that the gang, or its job, has ended. A gang is released like any group, and before its job.
    pub fn join(self, table: &mut GroupTable, id: GroupId, name: &str) -> io::Result<()> {
        let mut group = Group::new(name);
        group.choose_gate(&table.procs, self.gate, self.members[0].pid);
        group.freezers = self.freezers.into_iter().map(|(freezer, _)| freezer).collect();
        (group.job, group.gang, group.family.is_gang) = (self.job, self.members, true);
        if let Err(error) = self.outcome.and_then(|()| take_hold(table, &mut group)) {
            group.release(&table.procs, &mut table.log, &mut table.stale);
            return Err(error);
        }
        // What it has done so far is no part of the present window's work.
        group.read(&table.procs, &table.scanner, true, true);
        group.freezers.iter().for_each(|freezer| watch(&table.exits, &freezer.root, id));
        table.groups.insert(id, group);
        table.search(id);
        Ok(())
    }
}

fn take_hold(table: &mut GroupTable, gang: &mut Group) -> io::Result<()> {
    let GroupTable { groups, procs, log, scanner, .. } = table;
    for who in &gang.gang {
        find(procs, *who)?;
        if gang.freezers.is_empty() {
            gang.family.adopt(procs, who.pid, false)?;
        }
    }
    let Some(job) = gang.job else { return Ok(()) };
    let job = groups.get_mut(&job).ok_or(io::ErrorKind::NotFound)?;
    gang.family.user = job.family.user;
    // From now on the job is not paused as a whole, and the time of this gang is not its own.
    job.resume(procs, log)?;
    job.read(procs, scanner, true, false);
    job.family.lent.extend(gang.gang.iter().map(|who| who.pid));
    Ok(())
}

impl ScanRequest {
    /// One that names the gangs that are held, and as yet no place to look.
    pub fn of(host: &Host) -> Self {
        let gates = host.groups.groups.iter().map(|(id, group)| (*id, group.chosen)).collect();
        Self { gate: host.gates.choice, gates, gangs: held(&host.groups), ..Self::default() }
    }
}

fn held(table: &GroupTable) -> BTreeMap<GroupId, Held> {
    let describe = |group: &Group| Held {
        job: group.job,
        members: group.gang.clone(),
        cgroups: group.freezers.iter().map(|freezer| freezer.dir.clone()).collect(),
    };
    let gangs = table.groups.iter().filter(|(_, group)| group.family.is_gang);
    gangs.map(|(id, group)| (*id, describe(group))).collect()
}

/// The gangs outside jobs that hold a part of these targets.
pub fn gangs_in_the_way(table: &GroupTable, targets: &[Target]) -> Vec<GroupId> {
    let procs = &table.procs;
    let overlaps = |gang: &Group, target: &Target| {
        let mut pids = gang.all_pids().into_iter();
        match target {
            Target::Process(root) => {
                pids.any(|pid| pid == root.pid || procs.ancestors(pid).any(|up| up.pid == root.pid))
            }
            Target::Cgroup { dir, .. } => {
                pids.any(|pid| procs.cgroup(pid, "").is_some_and(|home| home.starts_with(dir)))
            }
        }
    };
    let gangs =
        table.groups.iter().filter(|(_, group)| group.family.is_gang && group.job.is_none());
    gangs
        .filter(|(_, gang)| targets.iter().any(|target| overlaps(gang, target)))
        .map(|(id, _)| *id)
        .collect()
}
