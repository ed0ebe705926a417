//! Makes and ends groups, and knows whose each one is.

use std::collections::BTreeSet;
use std::path::PathBuf;

use engine::{Event, GroupId, GroupSpec, SearchMode};
use host::{Root, Target};
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};

use super::access::is_owner;
use super::monitor::{Monitor, Qmp};
use super::progress::Progress;
use super::protect::permit;
use super::report::Pauses;
use super::slo::Listener;
use super::state::Daemon;
use crate::input::bad;
use crate::protocol::Registration;

const MOST_PIDS: usize = 1024;
const MOST_GROUPS: usize = 1024;
/// So that neither one user nor all of them can leave root without room.
const GROUPS_PER_USER: usize = 256;
const USERS_GROUPS: usize = 768;

#[derive(Default)]
pub struct Registered {
    pub spec: GroupSpec,
    pub progress: Option<Progress>,
    pub monitor: Option<Monitor>,
    pub listener: Option<Listener>,
    /// The ordinary user who registered it. `None` for an operator.
    pub by: Option<u32>,
    /// The name of the rule that made it.
    pub rule: Option<String>,
    /// It has processes that were named by PID, which no rule would find again.
    pub by_pid: bool,
    /// The latest warning about a rule's match, kept for `status`.
    pub warning: Option<String>,
    pub pauses: Pauses,
    pub suspect: bool,
    /// It is a suspect, and the engine has been told to treat it as one.
    pub penalised: bool,
    pub alerts: u64,
}

impl Registered {
    /// Whether this ordinary user, or without one an operator, may change it.
    pub fn obeys(&self, user: Option<u32>) -> bool {
        user.is_none() || user == self.by
    }

    /// Reads its progress from this file, if one is given.
    pub fn watch(&mut self, file: Option<PathBuf>) {
        let other = |file: &PathBuf| self.progress.as_ref().is_none_or(|now| now.path != *file);
        if let Some(file) = file.filter(other) {
            self.progress = Some(Progress::new(file, self.by));
        }
    }
}

/// What a new group is made of, or what an old one gains.
pub struct Enrolment {
    pub spec: GroupSpec,
    pub progress_file: Option<PathBuf>,
    pub targets: Vec<Target>,
    pub by: Option<u32>,
    /// A new group belongs to the owner of its first target, and not to whoever registers it.
    pub owned_by_target: bool,
}

impl Daemon {
    pub fn find(&self, name: &str) -> Option<GroupId> {
        self.groups.iter().find(|(_, group)| group.spec.name == name).map(|(id, _)| *id)
    }

    /// Refuses a name that is someone else's.
    pub fn check_name(&self, name: &str, user: Option<u32>) -> anyhow::Result<()> {
        let by_group = self.find(name).is_some_and(|id| self.groups[&id].by != user);
        let by_rule = self.rules.iter().any(|other| other.by != user && other.rule.covers(name));
        if by_group || by_rule || self.is_reserved(name, user) {
            return Err(bad(format!(
                "the name {name:?} is in use by someone else; choose another"
            )));
        }
        Ok(())
    }

    fn check_room(&self, owner: u32) -> anyhow::Result<()> {
        let count = self.groups.len() + 1;
        if self.config.scheduler.search == SearchMode::Exhaustive && count > EXHAUSTIVE_LIMIT {
            return Err(bad(EnumerateError::Size(count)));
        }
        let owners = || self.groups.values().map(|group| group.spec.user);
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

    /// Returns the group, and warnings. The caller tells the engine, if the group is to be
    /// measured anew, and then enforces.
    pub fn enrol(&mut self, enrolment: Enrolment) -> anyhow::Result<(GroupId, Vec<String>)> {
        let Enrolment { mut spec, progress_file, targets, by, owned_by_target } = enrolment;
        self.check_name(&spec.name, by)?;
        let existing = self.find(&spec.name);
        let owner = targets.first().filter(|_| owned_by_target).and_then(|t| self.host.owner(t));
        spec.user = match existing {
            Some(id) => self.groups[&id].spec.user,
            None => by.or(owner).unwrap_or(rustix::process::geteuid().as_raw()),
        };
        if existing.is_none() {
            self.check_room(spec.user)?;
        }
        let id = existing.unwrap_or(self.next_id);
        self.admit(id, &spec)?;
        // Moving processes between cgroups can take longer than a pause has left.
        self.relax();
        let warnings = self.host.register(id, &spec.name, &targets, by).map_err(bad)?;
        if existing.is_none() {
            tracing::info!("{} is registered, for user {}", spec.name, spec.user);
            self.next_id = GroupId(id.0 + 1);
        }
        let group = self.groups.entry(id).or_insert(Registered { by, ..Registered::default() });
        group.spec = spec;
        group.watch(progress_file);
        Ok((id, warnings))
    }

    pub fn announce(&mut self, id: GroupId) {
        self.step(Event::Arrive(id, self.groups[&id].spec.clone()));
        self.listen_to(id);
        self.mark_isolation();
    }

    /// Gives groups other options. Returns what those that have changed had before.
    pub fn respecify(
        &mut self,
        specs: impl IntoIterator<Item = (GroupId, GroupSpec)>,
    ) -> Vec<(GroupId, GroupSpec)> {
        let mut before = Vec::new();
        for (id, spec) in specs {
            if let Some(group) = self.groups.get_mut(&id).filter(|group| group.spec != spec) {
                before.push((id, std::mem::replace(&mut group.spec, spec)));
                self.announce(id);
            }
        }
        before
    }

    /// Enrols processes that were named by PID.
    pub fn enrol_by_pid(
        &mut self,
        enrolment: Enrolment,
        qmp: Option<Qmp>,
    ) -> anyhow::Result<Vec<String>> {
        // One more task of a cluster manager's job is no more news than a fork is. A job of short
        // steps would otherwise never leave its grace period.
        let is_task = |target: &Target| matches!(target, Target::Process(root) if root.in_place);
        let routine = enrolment.targets.iter().all(is_task)
            && self.groups.values().any(|group| group.spec == enrolment.spec);
        let (id, warnings) = self.enrol(enrolment)?;
        self.groups.entry(id).and_modify(|group| {
            group.by_pid = true;
            group.monitor = qmp.map(|qmp| Monitor::start(qmp, group.by)).or(group.monitor.take());
        });
        if !routine {
            self.announce(id);
        }
        Ok(warnings)
    }

    pub fn register(
        &mut self,
        registration: &Registration,
        user: Option<u32>,
    ) -> anyhow::Result<Vec<String>> {
        permit(&registration.options(), user)?;
        self.check_on(registration.secure)?;
        let existing = self.find(&registration.name).map(|id| &self.groups[&id]);
        let before = existing.map(|group| group.spec.clone());
        // An operator may add to a user's group. It stays that user's, and takes only what is theirs.
        let by = existing.filter(|group| group.obeys(user)).map_or(user, |group| group.by);
        let spec = registration.onto(before.clone().unwrap_or_default())?;
        // Neither gate would pause such a process, even for a secure group.
        if registration.keepers && registration.in_place {
            return Err(bad("keepers and in_place do not go together"));
        }
        if !(1..=MOST_PIDS).contains(&registration.pids.len()) {
            return Err(bad(format!(
                "a registration needs at least one PID, and at most {MOST_PIDS}"
            )));
        }
        let target = |&pid| {
            let mut root = Root::new(pid);
            (root.keeper, root.in_place) = (registration.keepers, registration.in_place);
            Target::Process(root)
        };
        let mut seen = BTreeSet::new();
        let targets =
            registration.pids.iter().filter(|pid| seen.insert(**pid)).map(target).collect();
        let progress_file = registration.progress_file.clone();
        let qmp = registration.qmp.clone().map(|socket| Qmp { socket, pid: registration.pids[0] });
        let enrolment = Enrolment { spec, progress_file, targets, by, owned_by_target: true };
        let mut warnings = self.enrol_by_pid(enrolment, qmp)?;
        if let Some(id) = self.find(&registration.name) {
            self.confirm_share(id, before)?;
            warnings.extend(self.protection_faults(id));
        }
        warnings.extend(self.instruments.blind.clone());
        warnings.extend(self.save_groups().err().map(|error| format!("{error:#}")));
        Ok(warnings)
    }

    pub fn remove(&mut self, id: GroupId) {
        // A short job may have come and gone between two chores.
        self.watch_isolation();
        if let Some(group) = self.groups.remove(&id) {
            tracing::info!("{} has left", group.spec.name);
            self.host.release(id);
            self.step(Event::Leave(id));
            self.mark_isolation();
        }
    }

    /// Ends the group or the rules of this name.
    pub fn unregister(&mut self, name: &str, user: Option<u32>) -> anyhow::Result<()> {
        let had_rules = self.remove_rules(name, user)?;
        let visible = |id: &GroupId| user.is_none_or(|uid| self.groups[id].spec.user == uid);
        match self.find(name).filter(visible).map(|id| (id, &self.groups[&id])) {
            None if had_rules => Ok(()),
            None => Err(bad(format!("there is no group {name:?}; `status` lists them"))),
            Some((_, group)) if !group.obeys(user) => {
                Err(bad(format!("{name} was registered by an operator, so only one can let it go")))
            }
            Some((_, Registered { rule: Some(rule), .. })) if !had_rules => {
                Err(bad(format!("the rule {rule} would match it again; unregister {rule} instead")))
            }
            Some((id, _)) => {
                // Emptying a cgroup can take longer than a pause has left.
                self.relax();
                self.remove(id);
                self.rescan = true;
                // The next chores try again, and `status` reports a failure.
                let _ = self.save_groups();
                Ok(())
            }
        }
    }
}
