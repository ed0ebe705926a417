//! The one path for data: instruments and host give a sample, the engine gives a plan, the host
//! applies it, and what goes wrong there is the next event.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::Context;
use engine::report::Phase;
use engine::{CpuSet, Engine, Event, GroupId, Plan, Protection, Sample, Topology};
use host::{Finder, Gate, Host, Lock};
use tokio::sync::mpsc;

use super::exporter::Exporter;
use super::instruments::Instruments;
use super::monitor::Monitor;
use super::progress::Progress;
use super::registry::Registered;
use super::requests::Session;
use super::rules::Standing;
use super::socket::{Connection, Message};
use super::store::Store;
use crate::config::Config;
use crate::guardian::{Guardian, LOOSE, TIGHT};
use crate::input::bad;
use crate::trace::{Recorder, Step};
use crate::{proc_root, sys_root};

/// The wait after a guardian has failed to start.
const GUARDIAN_RETRY: Duration = Duration::from_secs(1);
/// The shim waits this much longer than the guardian, which can also undo everything else.
const LEASE_MARGIN: Duration = Duration::from_millis(200);
/// What any request or chore may take: a registration waits up to 4 s for Docker.
const LONGEST_WORK: Duration = Duration::from_secs(5);
const REMEMBERED_SWITCHES: usize = 1000;
/// Pauses that have held once are checked again in measured windows, about this many in each.
const MOST_RECHECKS: usize = 16;

pub struct Daemon {
    pub config: Config,
    /// Why the last reload was refused, if it was.
    pub refused_config: Option<String>,
    pub admin_gid: Option<u32>,
    pub engine: Engine,
    pub host: Host,
    pub instruments: Instruments,
    /// As the engine was last told.
    pub topology: Topology,
    pub guardian: Option<Guardian>,
    pub groups: BTreeMap<GroupId, Registered>,
    pub next_id: GroupId,
    pub sessions: BTreeMap<Connection, Session>,
    pub rules: Vec<Standing>,
    pub finder: Finder,
    /// Rules must look at every process, and not only at those that have begun a new program.
    pub rescan: bool,
    pub store: Option<Store>,
    /// Why the groups could not be saved, if they could not.
    pub unsaved: Option<String>,
    pub exporter: Option<Exporter>,
    pub inbox: mpsc::Sender<Message>,
    pub on_demand: bool,
    pub has_had_work: bool,
    pub ending: bool,
    pub lateness: VecDeque<Duration>,
    pub watch: Option<super::detection::Watch>,
    /// Or why there can be none.
    pub survey: Option<Result<super::exposure::Survey, String>>,
    /// The hand-overs that the engine has been told of, and their seconds.
    pub sanitised: (u64, f64),
    /// What the mark of isolation says, if that is known.
    pub marked: Option<String>,
    pub lost_isolation: Option<String>,
    /// The host's counts, when they were last looked at.
    pub handovers: host::Handovers,
    pub dir: PathBuf,
    epoch: Instant,
    next_guardian: Instant,
    recorder: Option<Recorder>,
    /// What the host has been told to pause.
    paused: BTreeSet<GroupId>,
    /// The groups that have been paused since this window began, with no break.
    waiting: BTreeSet<GroupId>,
    /// Those of them whose pause has not been checked yet.
    unconfirmed: BTreeSet<GroupId>,
}

pub fn check_gate(gate: Gate) -> anyhow::Result<()> {
    match gate {
        Gate::Freezer => host::controls(proc_root()).0.map_err(|error| {
            bad(format!("cannot use the freezer: {error}; run as root, or use --gate signal"))
        }),
        Gate::Shim => shim::Shim::open().map(drop).map_err(|error| {
            bad(format!(
                "cannot use the shim: {error}; load it and run as root, or use --gate auto"
            ))
        }),
        _ => Ok(()),
    }
}

impl Daemon {
    pub fn new(
        config: Config,
        dir: &Path,
        lock: &Lock,
        inbox: mpsc::Sender<Message>,
        on_demand: bool,
    ) -> anyhow::Result<Self> {
        check_gate(config.gate)?;
        let (store, admin_gid) = (Store::open(dir, on_demand)?, config.admin_gid().map_err(bad)?);
        let instruments = Instruments::open(&config)?;
        let (settings, machine) = (&config.scheduler, &instruments.machine);
        let record = |path: &PathBuf| Recorder::create(path, settings.clone(), machine.clone());
        let recorder = config.record.as_ref().map(record).transpose()?;
        let mut host = Host::new(proc_root(), lock, config.gate)?;
        host.set_sys_root(sys_root());
        let guardian = Guardian::spawn(dir).context("cannot start the guardian")?;
        host.set_guardian(guardian.pid() as i32);
        Ok(Self {
            engine: Engine::new(settings.clone(), machine.clone()),
            host,
            instruments,
            topology: Topology::default(),
            guardian: Some(guardian),
            groups: BTreeMap::new(),
            next_id: GroupId(1),
            sessions: BTreeMap::new(),
            rules: Vec::new(),
            finder: Finder::new(proc_root()),
            rescan: false,
            store,
            unsaved: None,
            exporter: None,
            inbox,
            on_demand,
            has_had_work: false,
            ending: false,
            refused_config: None,
            admin_gid,
            lateness: VecDeque::new(),
            watch: None,
            survey: None,
            sanitised: (0, 0.0),
            marked: None,
            handovers: host::Handovers::default(),
            lost_isolation: crate::runtime::lost_isolation(dir),
            dir: dir.into(),
            epoch: Instant::now(),
            next_guardian: Instant::now(),
            recorder,
            paused: BTreeSet::new(),
            waiting: BTreeSet::new(),
            unconfirmed: BTreeSet::new(),
            config,
        })
    }

    /// Takes up the last daemon's groups, and the config's rules. A `managed` daemon does without
    /// metrics for the time being, since any user could keep it from starting by taking the port.
    pub fn begin(&mut self, managed: bool) -> anyhow::Result<()> {
        match Exporter::start(self.config.metrics.address(), &self.inbox) {
            Err(error) if managed => tracing::warn!("{error}"),
            started => self.exporter = started?,
        }
        self.lost_isolation.iter().for_each(|loss| tracing::error!("{loss}"));
        self.follow_machine(true);
        if self.config.protect != Protection::default() {
            self.step(Event::Protection(self.config.protect.clone().into()));
        }
        self.take_up()?;
        self.configure_rules()?;
        self.do_chores();
        Ok(())
    }

    pub fn due(&self) -> Instant {
        self.epoch + self.engine.plan().until
    }

    pub fn is_unwanted(&self) -> bool {
        self.on_demand
            && self.groups.is_empty()
            && self.rules.is_empty()
            && self.sessions.is_empty()
    }

    /// Tells the engine, and does not act on its plan yet.
    pub fn step(&mut self, event: Event) {
        let at = self.epoch.elapsed();
        let copy = self.recorder.as_ref().map(|_| event.clone());
        let plan = self.engine.step(at, event);
        if let Some((recorder, event)) = self.recorder.as_mut().zip(copy)
            && let Err(error) = recorder.write(&Step { at, event, plan: plan.clone() })
        {
            tracing::warn!("the trace ends here: {error}");
            self.recorder = None;
        }
    }

    /// Resumes every group until the next [`Self::enforce`], ahead of work that may take long. Those that
    /// are paused for trust's sake stay so.
    pub fn relax(&mut self) {
        let mut plan = self.engine.plan().clone();
        plan.paused.clone_from(&plan.isolated);
        if !plan.paused.is_empty() && !self.beat(LONGEST_WORK) {
            plan = Plan::default();
        }
        self.apply(&plan);
        if plan.paused.is_empty() {
            self.beat(LOOSE);
        }
    }

    /// Applies the plan. Nothing is paused unless a guardian has taken the heartbeat.
    pub fn enforce(&mut self) {
        let plan = self.engine.plan().clone();
        let left = self.due().saturating_duration_since(Instant::now());
        // A daemon that is only slow is spared for as long as no group's limit is passed.
        let room = plan.paused.iter().map(|id| self.pause_left(*id)).min();
        let promise = room.map_or(left + LOOSE, |room| room.min(LOOSE).max(left) + TIGHT);
        // Until they have been resumed, the limits of the groups whose turn it is count too.
        let waiting = self.paused.difference(&plan.paused).map(|id| self.pause_left(*id) + TIGHT);
        let meanwhile = waiting.fold(promise, Duration::min);
        if !self.beat(meanwhile) {
            return self.apply(&Plan::default());
        }
        self.host.set_lease(promise + LEASE_MARGIN);
        self.apply(&plan);
        if room.is_some() && self.paused.is_empty() {
            self.beat(left + LOOSE);
        } else if meanwhile < promise {
            self.beat(promise);
        }
    }

    fn pause_left(&self, id: GroupId) -> Duration {
        let both = self.engine.pause_limit(id).zip(self.groups.get(&id));
        both.map_or(Duration::ZERO, |(limit, group)| limit.saturating_sub(group.pauses.so_far()))
    }

    fn apply(&mut self, plan: &Plan) {
        self.host.follow_forks();
        let faults = self.host.apply(plan);
        let owned = plan.shares.values().flat_map(|share| &share.own_cpus);
        host::keep_off(&owned.flat_map(CpuSet::iter).collect());
        self.unconfirmed.extend(plan.paused.difference(&self.paused));
        for id in plan.paused.symmetric_difference(&self.paused) {
            self.groups.entry(*id).and_modify(|group| group.pauses.note(plan.paused.contains(id)));
        }
        self.paused.clone_from(&plan.paused);
        for (id, reason) in faults {
            if let Some(group) = self.groups.get_mut(&id) {
                group.pauses.note(false);
                tracing::warn!("{} is not pausable: {reason}", group.spec.name);
            }
            self.paused.remove(&id);
            self.step(Event::Unpausable(id, reason));
        }
        self.waiting.retain(|id| self.paused.contains(id));
        self.unconfirmed.retain(|id| self.paused.contains(id));
    }

    /// Sends a heartbeat, to a new guardian if the old one has gone.
    fn beat(&mut self, within: Duration) -> bool {
        self.host.set_lease(within + LEASE_MARGIN);
        if self.guardian.as_mut().is_some_and(|guardian| guardian.beat(within)) {
            return true;
        }
        self.guardian.take().into_iter().for_each(Guardian::dismiss);
        if Instant::now() < self.next_guardian {
            return false;
        }
        match Guardian::spawn(&self.dir) {
            Ok(guardian) => {
                tracing::warn!("the guardian had gone, and has been replaced");
                self.host.set_guardian(guardian.pid() as i32);
                self.guardian.insert(guardian).beat(within)
            }
            Err(error) => {
                self.next_guardian = Instant::now() + GUARDIAN_RETRY;
                tracing::error!("pausing nothing, for want of a guardian: {error:#}");
                false
            }
        }
    }

    /// What need not be done in every window.
    pub fn do_chores(&mut self) {
        // `status` reports a failure of either.
        let _ = self.save_groups();
        if self.exporter.is_none() {
            self.exporter =
                Exporter::start(self.config.metrics.address(), &self.inbox).ok().flatten();
        }
        if !self.engine.plan().shares.is_empty() {
            self.follow_machine(true);
        }
        self.host.untangle();
        self.apply_rules();
        self.mark_isolation();
        self.watch_isolation();
        self.detect();
        self.enforce();
    }

    pub fn note_exits(&mut self) {
        self.host.follow_forks();
        for id in self.host.exited() {
            if !self.host.is_alive(id) {
                self.remove(id);
            }
        }
        self.enforce();
    }

    pub fn end_window(&mut self) {
        let (due, paused_before) = (self.due(), self.paused.clone());
        self.host.follow_forks();
        let sample = self.sample();
        let ran: Vec<GroupId> = sample.groups.keys().copied().collect();
        for id in ran {
            if !self.host.is_alive(id) {
                self.remove(id);
            }
        }
        self.follow_machine(false);
        self.step(Event::Sample(sample));
        self.enforce();
        if self.paused != paused_before {
            self.lateness.truncate(REMEMBERED_SWITCHES - 1);
            self.lateness.push_front(due.elapsed());
        }
        self.waiting.clone_from(&self.paused);
        self.read_switches();
        let measure = self.engine.plan().measure;
        let running = self.groups.keys().filter(|id| measure && !self.paused.contains(id));
        let sampled: Vec<GroupId> = running.copied().collect();
        self.instruments.begin(&self.host, &sampled, measure || self.paused.is_empty());
    }

    /// Paused groups do nothing, so only those that ran are read.
    fn sample(&mut self) -> Sample {
        let (plan, mut sample) = (self.engine.plan(), Sample::default());
        sample.window = plan.window;
        let plain = self.waiting.is_subset(&plan.isolated);
        let closely = match self.engine.phase() {
            // No other window would show how much each group wants.
            _ if self.config.protect.shuffle == engine::Shuffle::On => true,
            _ if plain && !plan.isolated.is_empty() => true,
            Phase::Enforcing => false,
            Phase::Evaluating => true,
            _ => plain || self.instruments.follows_threads(),
        };
        let stride = self.waiting.len().div_ceil(MOST_RECHECKS).max(1) as u64;
        for (&id, group) in &mut self.groups {
            let recheck = plan.measure && (id.0 + plan.window).is_multiple_of(stride);
            if !self.waiting.contains(&id) {
                let Some(mut reading) = self.host.read(id, plain, closely) else { continue };
                reading.progress = group.progress.as_mut().and_then(Progress::take);
                let asked = group.monitor.as_ref().map(Monitor::may_be_migrating);
                reading.migrating = reading.migrating.max(asked);
                sample.groups.insert(id, reading);
            } else if (recheck || self.unconfirmed.contains(&id))
                && let Some(held) = self.host.confirm(id)
            {
                self.unconfirmed.remove(&id);
                sample.pauses.insert(id, held);
            }
        }
        self.instruments.finish(&mut sample);
        self.read_for_policies(&mut sample);
        sample
    }

    /// Lets every group go, and hands back the guardian, which is needed until the log is clear.
    pub fn release_all(mut self) -> Option<Guardian> {
        self.apply(&Plan::default());
        self.beat(LOOSE);
        self.groups.keys().for_each(|&id| self.host.release(id));
        self.guardian
    }
}
