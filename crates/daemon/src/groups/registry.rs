//! The groups by name: whose each one is, and how many there may be.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use api::base::bad;
use host::Root;
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};
use scheduler::{GroupSpec, SearchMode};
use types::{GroupId, Reading};

use super::gang::GangInfo;
use crate::sensors::latency::LatencyPoller;
use crate::sensors::monitor::Monitor;
use crate::sensors::progress::Progress;

const MOST_GROUPS: usize = 1024;
/// So that neither one user nor all of them can leave root without room.
const GROUPS_PER_USER: usize = 256;
const USERS_GROUPS: usize = 768;

/// Gangs are counted apart, so that they take no room from registrations.
const MOST_GANGS: usize = 512;
const GANGS_PER_USER: usize = 256;

/// Whether it is root, or the daemon's own user.
pub fn is_owner(uid: u32) -> bool {
    [0, rustix::process::geteuid().as_raw()].contains(&uid)
}

#[derive(Default)]
pub struct Registered {
    pub spec: GroupSpec,
    /// What `run` or `exec` was asked to run.
    pub command: Option<String>,
    pub progress: Option<Progress>,
    pub monitor: Option<Monitor>,
    pub latency: Option<LatencyPoller>,
    /// The ordinary user who registered it. `None` for an operator.
    pub by: Option<u32>,
    /// The gate that was asked for it, if one was.
    pub gate: Option<host::Gate>,
    /// The name of the rule that made it.
    pub rule: Option<String>,
    /// The processes to register again after a restart, if it has some that were named by PID.
    pub roots: Option<Vec<Root>>,
    /// The latest warning about a rule's match, kept for `status`.
    pub warning: Option<String>,
    /// A hash of the groups that were paused when it last ran.
    pub company: u64,
    /// The gangs inside it may take turns with each other.
    pub has_gangs: bool,
    /// For now they may not, since too much of the job was outside them.
    pub whole_until: Option<Instant>,
    /// CPU time of its gangs that has yet to be taken off its own.
    pub gangs_cpu: Duration,
    /// It is a gang, which nobody registered.
    pub found: Option<GangInfo>,

    pub suspect: bool,
    /// It is a suspect, and the scheduler has been told to treat it as one.
    pub penalised: bool,
    pub alerts: u64,
}

impl Registered {
    /// Whether this ordinary user, or without one an operator, may change it.
    pub fn obeys(&self, user: Option<u32>) -> bool {
        user.is_none() || user == self.by
    }

    /// Whether an ordinary user, or without one an operator, may see it.
    pub fn is_seen_by(&self, user: Option<u32>) -> bool {
        user.is_none_or(|uid| self.spec.user == uid)
    }

    /// Adds to a reading what its QMP monitor says of a migration, if it has a monitor.
    pub fn note_migration(&self, reading: &mut Reading) {
        let asked = self.monitor.as_ref().map(Monitor::may_be_migrating);
        reading.migrating = reading.migrating.max(asked);
    }

    /// Takes in which of its processes the detector suspects, if any. Returns whether it is to be
    /// treated as a suspect, if that has changed.
    pub fn note_suspect(&mut self, pid: Option<i32>, mitigate: bool) -> Option<bool> {
        let name = &self.spec.name;
        match (std::mem::replace(&mut self.suspect, pid.is_some()), pid) {
            (false, Some(pid)) => {
                self.alerts += 1;
                tracing::warn!(
                    "{name} is suspected of using a cache side channel, in process {pid}"
                );
            }
            (true, None) => tracing::info!("{name} is no longer suspected"),
            _ => {}
        }
        let penalised = self.suspect && mitigate;
        (std::mem::replace(&mut self.penalised, penalised) != penalised).then_some(penalised)
    }
}

#[derive(Default)]
pub struct Registry {
    pub groups: BTreeMap<GroupId, Registered>,
    last_id: u64,
}

impl Registry {
    pub fn find(&self, name: &str) -> Option<(GroupId, &Registered)> {
        self.groups
            .iter()
            .find(|(_, group)| group.spec.name == name)
            .map(|(id, group)| (*id, group))
    }

    /// The groups that the rules of this name have made.
    pub fn made_by(&self, rule: &str) -> Vec<GroupId> {
        let made = self.groups.iter().filter(|(_, group)| group.rule.as_deref() == Some(rule));
        made.map(|(id, _)| *id).collect()
    }

    pub fn gangs(&self) -> impl Iterator<Item = (GroupId, &GangInfo)> {
        self.groups.iter().filter_map(|(id, group)| Some((*id, group.found.as_ref()?)))
    }

    pub fn gangs_of(&self, job: GroupId) -> Vec<GroupId> {
        self.gangs().filter(|(_, found)| found.job == Some(job)).map(|(id, _)| id).collect()
    }

    /// If this group is a gang inside a job, notes that this much of the job's time was the gang's.
    pub fn charge_job(&mut self, id: GroupId, cpu: Duration) {
        if let Some(job) = self.groups.get(&id).and_then(|gang| gang.found.as_ref()?.job) {
            self.groups.entry(job).and_modify(|job| job.gangs_cpu += cpu);
        }
    }

    pub fn has_room_for_gang(&self, owner: u32) -> bool {
        let theirs = self.gangs().filter(|(id, _)| self.groups[id].spec.user == owner);
        self.gangs().count() < MOST_GANGS && theirs.count() < GANGS_PER_USER
    }

    pub fn enter_gang(&mut self, id: GroupId, spec: GroupSpec, found: GangInfo) {
        self.last_id = self.last_id.max(id.0);
        self.groups.insert(id, Registered { spec, found: Some(found), ..Registered::default() });
    }

    pub fn next_id(&self) -> GroupId {
        GroupId(self.last_id + 1)
    }

    /// Gives a group its options, and makes it if it is new.
    pub fn enter(&mut self, id: GroupId, spec: GroupSpec, by: Option<u32>) -> &mut Registered {
        self.last_id = self.last_id.max(id.0);
        let group = self.groups.entry(id).or_insert_with(|| {
            tracing::info!("{} is registered, for user {}", spec.name, spec.user);
            Registered { by, ..Registered::default() }
        });
        group.spec = spec;
        group
    }

    /// Refuses one more group of this owner's, if that would pass a limit.
    pub fn check_room(&self, owner: u32, search: SearchMode) -> anyhow::Result<()> {
        let registered = || self.groups.values().filter(|group| group.found.is_none());
        let count = registered().count() + 1;
        if search == SearchMode::Exhaustive && count > EXHAUSTIVE_LIMIT {
            return Err(bad(EnumerateError::Size(count)));
        }
        let owners = || registered().map(|group| group.spec.user);
        if !is_owner(owner) && owners().filter(|uid| *uid == owner).count() >= GROUPS_PER_USER {
            return Err(bad(format!("one user may have at most {GROUPS_PER_USER} groups")));
        }
        if !is_owner(owner) && owners().filter(|uid| !is_owner(*uid)).count() >= USERS_GROUPS {
            return Err(bad(format!("all users together may have at most {USERS_GROUPS} groups")));
        }
        if count > MOST_GROUPS {
            return Err(bad(format!("a daemon holds at most {MOST_GROUPS} groups")));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_cannot_leave_root_without_room_and_ids_are_not_reused() {
        let mut registry = Registry::default();
        let added = [70_001, 70_002, 70_003, 70_004, 0].map(|user| {
            let before = registry.groups.len();
            while registry.check_room(user, SearchMode::Auto).is_ok() {
                let spec = GroupSpec { user, ..GroupSpec::default() };
                registry.enter(registry.next_id(), spec, None);
            }
            registry.groups.len() - before
        });
        assert_eq!(added, [256, 256, 256, 0, 256]);
        registry.groups.clear();
        assert_eq!(registry.next_id(), GroupId(1025));
    }
}
