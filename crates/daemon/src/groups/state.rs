//! The groups with all that measures and schedules them, and the changes that several of those must follow.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use api::base::{bad, proc_root, sys_root};
use api::config::Config;
use host::{Host, Lock, ScanScope};
use scheduler::{Event, GroupSpec, Secure};
use tokio::sync::{Notify, mpsc};
use types::GroupId;

use super::cluster::Cluster;
use super::decider::Decider;
use super::gang;
use super::isolation::Isolation;
use super::last_explanation::LastExplanation;
use super::registry::Registry;
use super::sessions::Sessions;
use crate::enforce::Enforcer;
use crate::sensors::Sensors;
use crate::sensors::instruments::Instruments;
use crate::sensors::latency::{LatencyPoller, LatencyReading};
use crate::sensors::progress::Progress;
use crate::sensors::rights::Rights;

/// What the daemon is configured to do.
pub struct Setup {
    pub config: Config,
    pub admin_gid: Option<u32>,
    /// Where the config has gangs looked for, if `auto` is on.
    pub scope: ScanScope,
    /// Why the last reload was refused, if it was.
    pub refused: Option<String>,
}

impl Setup {
    /// It may be slow, as users and their groups can be in a directory service.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let (admin_gid, scope) = (config.admin_gid().map_err(bad)?, config.scope().map_err(bad)?);
        Ok(Self { config, admin_gid, scope, refused: None })
    }
}

/// Whether a daemon is still wanted.
#[derive(Default)]
pub struct Lifecycle {
    /// A client started it, and it ends with its last group.
    pub on_demand: bool,
    pub has_had_work: bool,
    pub ending: bool,
    /// Its runtime directory has been taken away, so it must write nothing there.
    pub evicted: bool,
}

pub struct State {
    pub setup: Setup,
    pub lifecycle: Lifecycle,
    pub host: Host,
    pub sensors: Sensors,
    pub decider: Decider,
    pub enforcer: Enforcer,
    pub registry: Registry,
    pub sessions: Sessions,
    pub cluster: Cluster,
    pub isolation: Isolation,
    pub last_explanation: LastExplanation,
    pub serves_metrics: bool,
    /// Why the groups could not be saved, if they could not.
    pub unsaved: Option<String>,
    /// Something may have changed since the plan was last applied.
    stale: bool,
}

impl State {
    pub fn new(
        config: Config,
        dir: &Path,
        lock: &Lock,
        latencies: mpsc::Sender<LatencyReading>,
        on_demand: bool,
        trace: Option<File>,
    ) -> anyhow::Result<Self> {
        let setup = Setup::new(config)?;
        let config = &setup.config;
        let instruments = Instruments::open(config)?.check(config.scheduler.meter)?;
        let trace = config.record.as_deref().zip(trace);
        let decider = Decider::new(&config.scheduler, &instruments.machine, trace);
        let mut host = Host::new(proc_root(), sys_root(), lock, config.gate)?;
        host.shares.outer.exclusive = config.protect.exclusive;
        let (topology, policies, detector, neighbours) = Default::default();
        Ok(Self {
            enforcer: Enforcer::start(dir, &mut host)?,
            setup,
            lifecycle: Lifecycle { on_demand, ..Lifecycle::default() },
            host,
            sensors: Sensors { instruments, topology, policies, detector, neighbours, latencies },
            decider,
            registry: Registry::default(),
            sessions: Sessions::default(),
            cluster: Cluster::default(),
            isolation: Isolation::open(dir),
            last_explanation: LastExplanation::new(on_demand.then_some(dir)),
            serves_metrics: false,
            unsaved: None,
            stale: true,
        })
    }

    /// Has the plan applied again, and so the guardian checked, when the pass ends.
    pub fn reapply(&mut self) {
        self.stale = true;
    }

    /// Tells the scheduler. Its plan is applied when the pass ends.
    pub fn tell(&mut self, event: Event) {
        self.stale |= event != Event::Think;
        self.decider.tell(event);
    }

    /// Applies the plan if anything has changed, and tells the scheduler what came of that.
    pub fn end_pass(&mut self) {
        while std::mem::take(&mut self.stale) && !self.lifecycle.ending {
            let (scheduler, due) = (self.decider.scheduler(), self.decider.due());
            let outcome = self
                .enforcer
                .enforce(&mut self.host, scheduler.plan(), due, |id| scheduler.pause_limit(id));
            for (id, reason) in &outcome.faults {
                let name = self.registry.groups.get(id).map_or("a group", |group| &group.spec.name);
                tracing::warn!("{name} is not pausable: {reason}");
            }
            // These bring the scheduler's plan into line with what is in force. But if a tenant could not be held,
            // the new plan has a secure group wait, and cannot wait itself.
            self.stale =
                outcome.faults.iter().any(|(id, _)| scheduler.plan().isolated.contains(id));
            outcome.events().for_each(|event| self.decider.tell(event));
        }
    }

    /// Tells the scheduler of any change in the cluster's turns, or in the clock.
    pub fn follow_cluster(&mut self) {
        self.cluster.follow_turns(&self.registry).into_iter().for_each(|event| self.tell(event));
        let clock = self.cluster.follow_clock(&self.registry, self.setup.config.trust_clock);
        clock.into_iter().for_each(|event| self.tell(event));
    }

    /// Every group's processes.
    pub fn members(&self) -> BTreeMap<GroupId, Vec<i32>> {
        self.registry.groups.keys().map(|id| (*id, self.host.groups.pids(*id))).collect()
    }

    /// Tells the scheduler of a group, which it then measures anew.
    pub fn announce(&mut self, id: GroupId) {
        // Its gangs have the options that it had.
        self.registry.gangs_of(id).into_iter().for_each(|gang| self.remove(gang));
        self.tell(Event::Arrive(id, self.registry.groups[&id].spec.clone()));
        self.poll_latency(id);
        self.mark_isolation();
    }

    /// Has a group's progress read from this file, if one is given.
    pub fn watch_progress(&mut self, id: GroupId, file: Option<PathBuf>) {
        let Some((group, file)) = self.registry.groups.get_mut(&id).zip(file) else { return };
        if group.progress.as_ref().is_none_or(|now| now.path != file) {
            let pids = self
                .host
                .groups
                .roots(id)
                .into_iter()
                .map(|root| root.pid)
                .chain(self.host.groups.pids(id));
            group.progress = Some(Progress::new(file, group.by.map(|uid| Rights::of(uid, pids))));
        }
    }

    /// Starts, keeps or ends the reading of a group's latency, as its options say.
    pub fn poll_latency(&mut self, id: GroupId) {
        if let Some(group) = self.registry.groups.get_mut(&id) {
            let (poll, inbox) = (self.setup.config.protect.poll, &self.sensors.latencies);
            group.latency =
                LatencyPoller::renew(group.latency.take(), id, &group.spec, poll, inbox);
        }
    }

    /// Gives groups other options. Returns what those that have changed had before.
    pub fn respecify(
        &mut self,
        specs: impl IntoIterator<Item = (GroupId, GroupSpec)>,
    ) -> Vec<(GroupId, GroupSpec)> {
        let mut before = Vec::new();
        for (id, spec) in specs {
            if let Some(group) =
                self.registry.groups.get_mut(&id).filter(|group| group.spec != spec)
            {
                before.push((id, std::mem::replace(&mut group.spec, spec)));
                self.announce(id);
            }
        }
        before
    }

    /// Call just before a group is held, or `leaves`.
    pub fn look_back(&mut self, id: GroupId, leaves: bool) {
        if let Some(group) = self.registry.groups.get(&id) {
            self.last_explanation.note(
                self.decider.scheduler(),
                &self.registry,
                group.spec.user,
                leaves,
            );
        }
    }

    /// Ends a gang, and tells its subscribers. `why` is `None` if its processes have ended.
    pub fn let_go(&mut self, id: GroupId, why: Option<&str>) {
        if let Some(gang) = self.registry.groups.get(&id)
            && let Some(found) = &gang.found
        {
            let name = &gang.spec.name;
            let line = why
                .map_or_else(|| format!("{name} has ended"), |why| format!("let {name} go: {why}"));
            gang::announce(&found.subscribers, &line);
        }
        self.remove(id);
    }

    pub fn remove(&mut self, id: GroupId) {
        self.registry.gangs_of(id).into_iter().for_each(|gang| self.remove(gang));
        // A short job may have come and gone between two rounds of housekeeping.
        self.watch_isolation();
        self.look_back(id, true);
        if self.registry.groups.get(&id).is_some_and(|group| group.found.is_some()) {
            let last = self.host.groups.read(id, false, false).map(|reading| reading.cpu);
            self.registry.charge_job(id, last.unwrap_or_default());
        }
        if let Some(group) = self.registry.groups.remove(&id) {
            if group.found.is_none() {
                tracing::info!("{} has left", group.spec.name);
            }
            self.host.release(id);
            self.enforcer.forget(id);
            self.sessions.forget(id);
            self.tell(Event::Leave(id));
            self.mark_isolation();
        }
    }

    pub fn mark_isolation(&mut self) {
        self.isolation.mark(self.registry.groups.values().map(|group| &group.spec));
    }

    /// Looks for a sign that a secure group has not been kept apart.
    pub fn watch_isolation(&mut self) {
        let (host, groups, now) = (&self.host, &self.registry.groups, &self.host.tenants.handovers);
        // What has kept a fully secure group from being sanitised, or from its own cores and ways.
        let full_fault = |id: &GroupId, before: &host::Handovers| {
            let unsanitised = now.unsanitised.as_deref().filter(|_| now.failed > before.failed);
            let has_ways = self.decider.plan().shares.get(id).is_some_and(|s| s.ways.is_some());
            let intruder =
                groups.keys().find_map(|other| host.shares.faults(&host.groups, *other)[0]);
            let shared = host.shares.faults(&host.groups, *id)[2].or(intruder).filter(|_| has_ways);
            unsanitised
                .map(|cause| format!("a hand-over was not sanitised: {cause}"))
                .or(shared.map(Into::into))
        };
        self.isolation.watch(now, |before| {
            let mut full = groups.iter().filter(|(_, group)| group.spec.secure == Secure::Full);
            match self.decider.scheduler().view(None).breaches().into_iter().next() {
                _ if self.enforcer.guardian_pid().is_none() => {
                    Some("nothing was paused, for want of a guardian".into())
                }
                None if now.breaches > before.breaches => {
                    Some("a group was on a CPU in another tenant's turn".into())
                }
                None => full.find_map(|(id, _)| full_fault(id, before)),
                cause => cause,
            }
        });
    }
}

/// The state, as the loop and the work queue share it. Both run on one thread, and neither keeps hold of
/// it while it waits.
pub struct Shared {
    state: RefCell<State>,
    /// Wakes the loop, whose next pass applies the plan.
    pub changed: Notify,
}

impl Shared {
    pub fn new(state: State) -> Self {
        Self { state: RefCell::new(state), changed: Notify::new() }
    }

    pub fn read(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// For the work queue. The loop makes a pass as soon as the work queue waits for anything.
    pub fn edit<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.borrow_mut();
        state.stale = true;
        self.changed.notify_one();
        change(&mut state)
    }

    /// For the loop, which ends each pass itself.
    pub fn pass(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }
}
