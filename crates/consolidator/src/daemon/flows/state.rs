//! Holds the daemon's parts, and makes the few changes that several of them must follow together.

use std::cell::{Ref, RefCell, RefMut};
use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use engine::{Event, GroupId, GroupSpec, Secure, Topology};
use host::{Host, Lock, Remit};
use tokio::sync::{Notify, mpsc};

use crate::base::input::bad;
use crate::base::paths::{proc_root, sys_root};
use crate::daemon::doors::exporter::Exporter;
use crate::daemon::parts::cluster::Cluster;
use crate::daemon::parts::decider::Decider;
use crate::daemon::parts::enforcer::Enforcer;
use crate::daemon::parts::hindsight::Hindsight;
use crate::daemon::parts::isolation::Isolation;
use crate::daemon::parts::lookout::{self, Lookout};
use crate::daemon::parts::registry::Registry;
use crate::daemon::parts::rulebook::Rulebook;
use crate::daemon::parts::sessions::Sessions;
use crate::daemon::readers::detection::Watch;
use crate::daemon::readers::instruments::Instruments;
use crate::daemon::readers::latency::{Heard, Listener};
use crate::daemon::readers::neighbours::Neighbours;
use crate::daemon::readers::policies::PolicyReader;
use crate::daemon::readers::progress::Progress;
use crate::daemon::readers::rights::Rights;
use crate::formats::config::Config;

/// What the daemon is configured to do.
pub struct Setup {
    pub config: Config,
    pub admin_gid: Option<u32>,
    /// Where the config has gangs looked for, if `auto` is on.
    pub remit: Remit,
    /// Why the last reload was refused, if it was.
    pub refused: Option<String>,
}

impl Setup {
    /// It may be slow, as users and their groups can be in a directory service.
    pub fn new(config: Config) -> anyhow::Result<Self> {
        let (admin_gid, remit) = (config.admin_gid().map_err(bad)?, config.remit().map_err(bad)?);
        Ok(Self { config, admin_gid, remit, refused: None })
    }
}

/// Whether a daemon is still wanted.
#[derive(Default)]
pub struct Life {
    /// A client started it, and it ends with its last group.
    pub on_demand: bool,
    pub has_had_work: bool,
    pub ending: bool,
    /// Its runtime directory has been taken away, so it must write nothing there.
    pub evicted: bool,
}

/// All that measures the machine as a whole.
pub struct Readers {
    pub instruments: Instruments,
    /// As the engine was last told.
    pub topology: Topology,
    pub policies: PolicyReader,
    pub detector: Option<Watch>,
    /// `None` if they are not asked for, and an error if they cannot be measured.
    pub neighbours: Option<Result<Neighbours, String>>,
    /// Where the services' latencies are sent.
    latencies: mpsc::Sender<Heard>,
}

pub struct Daemon {
    pub setup: Setup,
    pub life: Life,
    pub host: Host,
    pub readers: Readers,
    pub decider: Decider,
    pub enforcer: Enforcer,
    pub registry: Registry,
    pub rulebook: Rulebook,
    pub sessions: Sessions,
    pub lookout: Lookout,
    pub cluster: Cluster,
    pub isolation: Isolation,
    pub hindsight: Hindsight,
    pub exporter: Option<Exporter>,
    /// Why the groups could not be saved, if they could not.
    pub unsaved: Option<String>,
    /// Something may have changed since the plan was last applied.
    stale: bool,
}

impl Daemon {
    pub fn new(
        config: Config,
        dir: &Path,
        lock: &Lock,
        latencies: mpsc::Sender<Heard>,
        on_demand: bool,
        trace: Option<File>,
    ) -> anyhow::Result<Self> {
        let setup = Setup::new(config)?;
        let config = &setup.config;
        let instruments = Instruments::open(config)?.check(config.scheduler.meter)?;
        let trace = config.record.as_deref().zip(trace);
        let decider = Decider::new(&config.scheduler, &instruments.machine, trace);
        let mut host = Host::new(proc_root(), lock, config.gate)?;
        host.set_sys_root(sys_root());
        host.set_exclusive(config.protect.exclusive);
        host.defer_leftovers();
        let (topology, policies, detector, neighbours) = Default::default();
        Ok(Self {
            enforcer: Enforcer::start(dir, &mut host)?,
            setup,
            life: Life { on_demand, ..Life::default() },
            host,
            readers: Readers { instruments, topology, policies, detector, neighbours, latencies },
            decider,
            registry: Registry::default(),
            rulebook: Rulebook::default(),
            sessions: Sessions::default(),
            lookout: Lookout::default(),
            cluster: Cluster::default(),
            isolation: Isolation::open(dir),
            hindsight: Hindsight::new(on_demand.then_some(dir)),
            exporter: None,
            unsaved: None,
            stale: true,
        })
    }

    /// Has the plan applied again, and so the guardian checked, when the pass ends.
    pub fn doubt(&mut self) {
        self.stale = true;
    }

    /// Tells the engine. Its plan is applied when the pass ends.
    pub fn tell(&mut self, event: Event) {
        self.stale |= event != Event::Think;
        self.decider.tell(event);
    }

    /// Applies the plan if anything has changed, and tells the engine what came of that.
    pub fn end_pass(&mut self) {
        if !std::mem::take(&mut self.stale) || self.life.ending {
            return;
        }
        let (engine, due) = (self.decider.engine(), self.decider.due());
        let outcome =
            self.enforcer.enforce(&mut self.host, engine.plan(), due, |id| engine.pause_limit(id));
        for (id, reason) in &outcome.faults {
            let name = self.registry.groups.get(id).map_or("a group", |group| &group.spec.name);
            tracing::warn!("{name} is not pausable: {reason}");
        }
        // These bring the engine's plan into line with what is in force. But if a tenant could not be held,
        // the new plan has a secure group wait, and cannot wait itself.
        self.stale = outcome.faults.iter().any(|(id, _)| engine.plan().isolated.contains(id));
        outcome.events().for_each(|event| self.decider.tell(event));
        self.end_pass();
    }

    /// Tells the engine of any change in the cluster's turns, or in the clock.
    pub fn follow_cluster(&mut self) {
        self.cluster.follow_turns(&self.registry).into_iter().for_each(|event| self.tell(event));
        let clock = self.cluster.follow_clock(&self.registry, self.setup.config.trust_clock);
        clock.into_iter().for_each(|event| self.tell(event));
    }

    /// Every group's processes.
    pub fn members(&self) -> BTreeMap<GroupId, Vec<i32>> {
        self.registry.groups.keys().map(|id| (*id, self.host.pids(*id))).collect()
    }

    /// Tells the engine of a group, which it then measures anew.
    pub fn announce(&mut self, id: GroupId) {
        // Its gangs have the options that it had.
        self.registry.gangs_of(id).into_iter().for_each(|gang| self.remove(gang));
        self.tell(Event::Arrive(id, self.registry.groups[&id].spec.clone()));
        self.listen_to(id);
        self.mark_isolation();
    }

    /// Has a group's progress read from this file, if one is given.
    pub fn watch_progress(&mut self, id: GroupId, file: Option<PathBuf>) {
        let Some((group, file)) = self.registry.groups.get_mut(&id).zip(file) else { return };
        if group.progress.as_ref().is_none_or(|now| now.path != file) {
            let pids =
                self.host.roots(id).into_iter().map(|root| root.pid).chain(self.host.pids(id));
            group.progress = Some(Progress::new(file, group.by.map(|uid| Rights::of(uid, pids))));
        }
    }

    /// Starts, keeps or ends the reading of a group's latency, as its options say.
    pub fn listen_to(&mut self, id: GroupId) {
        if let Some(group) = self.registry.groups.get_mut(&id) {
            let (poll, inbox) = (self.setup.config.protect.poll, &self.readers.latencies);
            group.listener = Listener::renew(group.listener.take(), id, &group.spec, poll, inbox);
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
            self.hindsight.note(self.decider.engine(), &self.registry, group.spec.user, leaves);
        }
    }

    /// Ends a gang, and tells those who watch for it. `why` is `None` if its processes have ended.
    pub fn let_go(&mut self, id: GroupId, why: Option<&str>) {
        if let Some(gang) = self.registry.groups.get(&id)
            && let Some(found) = &gang.found
        {
            let name = &gang.spec.name;
            let line = why
                .map_or_else(|| format!("{name} has ended"), |why| format!("let {name} go: {why}"));
            self.lookout.announce(&found.watches, &line);
        }
        self.remove(id);
    }

    /// Puts the config's `auto` in force, and its lists for every watch.
    pub fn renew_watches(&mut self) {
        self.set_watch(None, self.setup.config.auto.then(|| self.setup.remit.clone()));
        let asked = self.lookout.watches().filter(|(watch, _)| watch.is_some());
        for (watch, old) in asked.map(|(watch, old)| (watch, old.clone())).collect::<Vec<_>>() {
            let mut remit = self.setup.remit.clone();
            (remit.user, remit.below, remit.gate) = (old.user, old.below, old.gate);
            self.set_watch(watch, Some(remit));
        }
    }

    /// Begins, changes or ends a watch. The gangs that only its old remit covered are let go.
    pub fn set_watch(&mut self, watch: lookout::Watch, remit: Option<Remit>) {
        if !self.lookout.set(watch, remit) {
            return;
        }
        for id in self.registry.gangs().map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(found) =
                self.registry.groups.get_mut(&id).and_then(|gang| gang.found.as_mut())
            else {
                continue;
            };
            match found.watches == [watch] {
                true => self.let_go(id, Some("it is no longer looked after")),
                false => found.watches.retain(|other| *other != watch),
            }
        }
    }

    pub fn remove(&mut self, id: GroupId) {
        self.registry.gangs_of(id).into_iter().for_each(|gang| self.remove(gang));
        // A short job may have come and gone between two chores.
        self.watch_isolation();
        self.look_back(id, true);
        if self.registry.groups.get(&id).is_some_and(|group| group.found.is_some()) {
            let last = self.host.read(id, false, false).map(|reading| reading.cpu);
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
        let (host, groups, now) = (&self.host, &self.registry.groups, self.host.handovers());
        // What has kept a fully secure group from being sanitised, or from its own cores and ways.
        let full_fault = |id: &GroupId, before: &host::Handovers| {
            let unsanitised = now.unsanitised.as_deref().filter(|_| now.failed > before.failed);
            let has_ways = self.decider.plan().shares.get(id).is_some_and(|s| s.ways.is_some());
            let intruder = groups.keys().find_map(|other| host.limit_faults(*other)[0]);
            let shared = host.limit_faults(*id)[2].or(intruder).filter(|_| has_ways);
            unsanitised
                .map(|cause| format!("a hand-over was not sanitised: {cause}"))
                .or(shared.map(Into::into))
        };
        self.isolation.watch(now, |before| {
            let mut full = groups.iter().filter(|(_, group)| group.spec.secure == Secure::Full);
            match self.decider.engine().view(None).breaches().into_iter().next() {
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

/// The daemon, as the loop and the desk share it. Both run on one thread, and neither keeps hold of
/// it while it waits.
pub struct Shared {
    daemon: RefCell<Daemon>,
    /// Wakes the loop, whose next pass applies the plan.
    pub changed: Notify,
    /// Wakes the search for gangs, as new ones are likely.
    pub stirred: Notify,
}

impl Shared {
    pub fn new(daemon: Daemon) -> Self {
        Self { daemon: RefCell::new(daemon), changed: Notify::new(), stirred: Notify::new() }
    }

    pub fn read(&self) -> Ref<'_, Daemon> {
        self.daemon.borrow()
    }

    /// For the desk. The loop makes a pass as soon as the desk waits for anything.
    pub fn edit<T>(&self, change: impl FnOnce(&mut Daemon) -> T) -> T {
        let mut daemon = self.daemon.borrow_mut();
        daemon.stale = true;
        self.changed.notify_one();
        change(&mut daemon)
    }

    /// For the loop, which ends each pass itself.
    pub fn pass(&self) -> RefMut<'_, Daemon> {
        self.daemon.borrow_mut()
    }
}
