//! What the policies hold a group to, and why.

use serde::{Deserialize, Serialize};
use types::{Cpus, GroupId, Share};

use super::view::View;
use crate::input::spec::{Class, Secure};
use crate::protect::slo::Controller;
use crate::timetable::tenants;

/// How a service stands against its target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SloStatus {
    /// The target.
    pub target_s: f64,
    /// The last reading. `None` if there is none, or it had no requests.
    pub latency_s: Option<f64>,
    /// Requests a second, if the source says.
    pub load: Option<f64>,
    /// No reading has come for too long, so the service has all the protection there is.
    pub stale: bool,
    /// The steps taken against batch work. At 0 it has no core or way taken from it.
    pub level: u32,
    /// Readings that were over the target.
    pub misses: u64,
    /// Those of them that were not held against batch work.
    #[serde(default)]
    pub excused: u64,
    /// At level 0, the steps by which batch work's time is trimmed.
    #[serde(default)]
    pub trim: u32,
    /// Why the level last changed.
    pub reason: String,
}

/// One group's class, share and account.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Protected {
    /// Its class.
    pub class: Class,
    /// How far it is kept from other tenants.
    pub secure: Secure,
    /// The tenant that it was registered under.
    pub tenant: Option<String>,
    /// What it is held to. `None` if to nothing.
    pub share: Option<Share>,
    /// It is secure, and gets no turn because a group of another tenant's cannot be paused.
    pub waits_for_isolation: bool,
    /// `None` if it has no target.
    pub slo: Option<SloStatus>,
    /// The cap on its own and its offloaded work together.
    pub cpu_cap: Option<Cpus>,
    /// The CPU time of its own processes, since it was registered.
    pub own_cpu_s: f64,
    /// The CPU time that others have spent on its behalf, as far as that is looked for.
    pub offloaded_cpu_s: f64,
    /// Both together, over the last few seconds.
    pub charged_cpus: Cpus,
}

impl View<'_> {
    pub(super) fn protected(&self, id: GroupId) -> Protected {
        let (policies, spec) =
            (&self.scheduler.policies, &self.scheduler.known.snapshot.groups[&id].spec);
        let account = policies.accounts.get(&id).copied().unwrap_or_default();
        let slo = policies.controllers.get(&id).zip(spec.slo).map(|(controller, target)| {
            let signal = controller.last.map(|(_, signal)| signal).unwrap_or_default();
            SloStatus {
                target_s: target.as_secs_f64(),
                latency_s: signal.latency.map(|latency| latency.as_secs_f64()),
                load: signal.load,
                stale: controller.reason == Controller::STALE,
                level: controller.level,
                misses: controller.misses,
                excused: controller.excused,
                trim: if controller.level == 0 { controller.trim } else { 0 },
                reason: controller.reason.into(),
            }
        });
        let snapshot = &self.scheduler.known.snapshot;
        let world = snapshot.groups[&id].world;
        Protected {
            class: spec.class,
            secure: spec.secure,
            tenant: spec.tenant.clone(),
            share: policies.allotment.shares.get(&id).cloned(),
            waits_for_isolation: world.is_some()
                && tenants::blocked(self.scheduler.now, snapshot).contains_key(&world),
            slo,
            cpu_cap: spec.cpu_cap,
            own_cpu_s: account.own,
            offloaded_cpu_s: account.offloaded,
            charged_cpus: account.rate(),
        }
    }

    pub(super) fn protection_notes(&self) -> Vec<String> {
        let mut notes: Vec<String> = self
            .scheduler
            .policies
            .allotment
            .short
            .iter()
            .filter_map(|(id, what)| {
                Some(format!(
                    "{} has fewer {what} than it asked for: the machine has shrunk",
                    self.name(id)?
                ))
            })
            .collect();
        notes.extend(self.breaches());
        let (snapshot, now) = (&self.scheduler.known.snapshot, self.scheduler.now);
        let blocked = tenants::blocked(now, snapshot);
        for (_, group) in self.groups() {
            let Some(obstacle) = blocked.get(&group.world) else { continue };
            let who = self.name(obstacle).unwrap_or("another user's group".into());
            let cause = snapshot.groups[obstacle].escape(now).unwrap_or_default();
            notes.push(format!("{} waits, since {who} cannot be paused: {cause}", group.spec.name));
        }
        if self.scheduler.cramped {
            notes.push(
                "sanitising takes over 2% of the time, as pause limits keep the slots short".into(),
            );
        }
        notes
    }

    /// Each way in which a secure group is not being kept apart now.
    pub fn breaches(&self) -> Vec<String> {
        let (known, now, mut notes) = (&self.scheduler.known, self.scheduler.now, Vec::new());
        let is_secure = |(_, group): &(&GroupId, &crate::groups::group::Group)| {
            group.spec.secure != Secure::Off
        };
        for (_, secure) in self.groups().filter(is_secure) {
            let name = &secure.spec.name;
            if !self.scheduler.enabled || known.snapshot.settings.dry_run {
                notes.push(format!("{name} is not isolated: the daemon is off, or on a dry run"));
            }
            let strangers =
                known.snapshot.groups.iter().filter(|(_, other)| other.world != secure.world);
            for (id, _) in strangers.filter(|_| secure.world.is_some()) {
                let who = self.name(id).unwrap_or("another user's group".into());
                let cause = secure.escape(now);
                notes.extend(
                    cause.map(|cause| format!("{name} is not isolated from {who}: {cause}")),
                );
            }
        }
        notes
    }

    /// Adds the turns of the tenants that run alone to the slots of the commons, and their lengths.
    pub(super) fn add_worlds(&self, slots: &mut Vec<Vec<GroupId>>, lengths: &mut Vec<f64>) {
        let known = &self.scheduler.known;
        let mut worlds = tenants::worlds(&known.snapshot);
        match worlds.remove(&None) {
            Some(commons) if slots.len() == 1 => {
                lengths[0] = tenants::turn(&known.snapshot, &commons).as_secs_f64()
            }
            None if !worlds.is_empty() => (*slots, *lengths) = Default::default(),
            _ => {}
        }
        slots
            .iter_mut()
            .for_each(|slot| slot.retain(|id| known.snapshot.groups[id].world.is_none()));
        lengths.extend(
            worlds.values().map(|members| tenants::turn(&known.snapshot, members).as_secs_f64()),
        );
        slots.extend(worlds.into_values());
    }
}
