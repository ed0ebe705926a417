//! The groups as they are now, with the machine and the settings: all that is needed to lay turns
//! out in time and to keep pause limits, and nothing of what trials have taught.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::{Cpus, GroupId, Machine};

use super::contention::Demand;
use super::group::Group;
use crate::input::settings::Settings;
use crate::input::turn::Clock;

#[derive(Debug)]
pub(crate) struct Snapshot {
    pub settings: Settings,
    /// The part of the machine that no group has to itself.
    pub machine: Machine,
    pub groups: BTreeMap<GroupId, Group>,
    /// The most that a switch has lately come after its time.
    pub lateness: Duration,
    /// All batch work is to be paused, as a test of whether it harms a service.
    pub hushed: bool,
    /// The last reading of the wall clock, and when it was taken.
    pub clock: Option<(Duration, Clock)>,
}

impl Snapshot {
    pub fn new(settings: Settings, machine: Machine) -> Self {
        Self {
            settings,
            machine,
            groups: BTreeMap::new(),
            lateness: Duration::ZERO,
            hushed: false,
            clock: None,
        }
    }

    /// What these groups use alone, in sum.
    pub fn cpus(&self, slot: &[GroupId]) -> Cpus {
        Cpus(slot.iter().map(|id| self.groups[id].cpus().0).sum())
    }

    /// How many times over these groups would fill the machine.
    pub fn load(&self, slot: &[GroupId]) -> f64 {
        self.cpus(slot).0 / self.machine.capacity.0
    }

    /// Whether each of these groups has the CPUs that it uses alone, while they all run.
    pub fn fits(&self, slot: &[GroupId]) -> bool {
        let demands = slot.iter().map(|id| (&self.groups[id].allowed, self.groups[id].cpus()));
        Demand::new(&self.machine, demands).contended(false).is_empty()
    }

    /// The CPUs that a group has when it is alone.
    pub fn room_for(&self, group: &Group) -> f64 {
        self.machine.capacity.0.min(group.allowed.len() as f64)
    }

    /// The longest that a pause of any of these groups may be planned for.
    pub fn pause_budget(&self, groups: &[GroupId]) -> Duration {
        let budget = |id| self.groups[id].pause_budget(&self.settings, self.lateness);
        groups.iter().map(budget).min().unwrap_or(Duration::MAX)
    }

    /// When a group must run again: its budget, counted from the start of its present pause, or if
    /// it is running, from now.
    pub fn pause_deadline(&self, now: Duration, group: &Group) -> Duration {
        group.paused_since.unwrap_or(now) + group.pause_budget(&self.settings, self.lateness)
    }

    /// Takes in which groups are paused from now on. A job counts as paused while some of its gangs are,
    /// and none of the others is busy.
    pub fn note_pauses(&mut self, now: Duration, paused: &BTreeSet<GroupId>) {
        let mut jobs: BTreeMap<GroupId, bool> = BTreeMap::new();
        for (id, gang) in &self.groups {
            let is_busy = gang.demand.unwrap_or_default().0 >= self.settings.min_cpus;
            if let Some(job) = gang.job.filter(|_| is_busy || paused.contains(id)) {
                *jobs.entry(job).or_insert(true) &= paused.contains(id);
            }
        }
        for (id, group) in &mut self.groups {
            group.set_paused(now, paused.contains(id) || jobs.get(id) == Some(&true));
        }
    }

    /// How soon a new group is looked at, while no groups contend.
    pub fn glance(&self) -> Duration {
        self.settings.tau * 2 / 3
    }

    /// Whether some tenant is being kept apart from the others.
    pub fn isolates(&self) -> bool {
        self.groups.values().any(|group| group.world.is_some())
    }
}
