//! Does all that may take long, one task at a time: registrations, rules, reloads, saving and housekeeping.
//! Whenever it waits, the loop goes on switching slots.

use std::rc::Rc;

use api::client::Client;
use api::config::flags::DaemonOptions;
use scheduler::{Event, Protection};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use crate::auto::gangs;
use crate::auto::scan::Scanned;
use crate::daemon::Daemon;
use crate::groups::state::State;
use crate::groups::{cgroups, machine, register};
use crate::restart::history::HistoryFile;
use crate::restart::store::Store;
use crate::server::exporter::MetricsServer;
use crate::server::requests::{Pending, SlowRequest};
use crate::{blocking, reload, restart};

/// Among more groups than this, a launched job is saved with the next housekeeping. Saving them all for
/// each would make a large batch slow to start.
const CROWD: usize = 32;

pub enum Task {
    Request(Pending),
    Reload,
    /// The permit keeps more of these from piling up behind a slow task.
    Housekeeping(OwnedSemaphorePermit),
    /// A group has ended, and may have left a cgroup behind.
    Exit,
    Gangs(Box<Scanned>),
}

pub struct WorkQueue {
    daemon: Rc<Daemon>,
    store: Store,
    history: HistoryFile,
    /// The flags, which a reload applies again.
    options: DaemonOptions,
    metrics: MetricsServer,
}

fn until_a_restart(error: anyhow::Error) -> anyhow::Error {
    error.context("that is done, but only until a restart")
}

impl WorkQueue {
    pub fn new(
        daemon: Rc<Daemon>,
        store: Store,
        options: DaemonOptions,
        metrics: MetricsServer,
    ) -> Self {
        let history = HistoryFile::find(daemon.state.read().lifecycle.on_demand);
        Self { daemon, store, history, options, metrics }
    }

    /// Takes up the last daemon's groups, and the config's rules. A `managed` daemon does without
    /// metrics for the time being, since any user could keep it from starting by taking the port.
    pub async fn begin(&mut self, managed: bool) -> anyhow::Result<()> {
        match self.serve_metrics() {
            Err(error) if managed => tracing::warn!("{error}"),
            started => started?,
        }
        let shared = &self.daemon.state;
        machine::follow(shared, true).await;
        let protection = shared.read().setup.config.protect.clone();
        if protection != Protection::default() {
            shared.edit(|state| state.tell(Event::Protection(protection.into())));
        }
        if shared.read().setup.config.remember {
            let programs = self.history.read().await;
            shared.edit(|state| state.tell(Event::Recall(programs)));
        }
        restart::take_up(&self.daemon, &mut self.store).await?;
        shared.edit(|state| self.daemon.rules.configure(state))?;
        self.follow_config().await;
        Ok(())
    }

    /// Works until the daemon is ending, and then saves what the next one will need.
    pub async fn serve(mut self, mut tasks: mpsc::UnboundedReceiver<Task>) -> anyhow::Result<()> {
        let daemon = self.daemon.clone();
        let shared = &daemon.state;
        while let Some(task) = tasks.recv().await.filter(|_| !shared.read().lifecycle.ending) {
            match task {
                Task::Request(Pending { request, user, answer }) => {
                    let outcome = self.run(request, user).await;
                    cgroups::remove_stale(shared).await;
                    cgroups::review(shared, false).await;
                    // The reply promises that the change has been made.
                    shared.edit(State::end_pass);
                    let _ = answer.send(outcome.into());
                }
                Task::Reload => {
                    reload::reload(&daemon, &self.options, &mut self.metrics).await;
                    self.follow_config().await;
                }
                Task::Housekeeping(_permit) => self.housekeep().await,
                Task::Gangs(scanned) => {
                    let Scanned { result, subscribers, failures } = *scanned;
                    let _ = failures
                        .send(gangs::follow(shared, &daemon.auto, result, subscribers).await);
                }
                Task::Exit => {
                    cgroups::remove_stale(shared).await;
                    self.save_history().await;
                }
            }
            tokio::task::yield_now().await;
        }
        shared.edit(restart::refresh_roots);
        let groups = restart::save_groups(shared, &mut self.store).await;
        let rules = restart::save_rules(&daemon, &mut self.store).await;
        self.save_history().await;
        rules.and(groups)
    }

    async fn save_history(&mut self) {
        let programs = self.daemon.state.read().decider.scheduler().programs();
        if self.daemon.state.read().setup.config.remember {
            self.history.write(programs).await;
        }
    }

    async fn run(&mut self, request: SlowRequest, user: Option<u32>) -> anyhow::Result<Value> {
        let (daemon, store) = (&*self.daemon, &mut self.store);
        let Daemon { state: shared, rules, auto } = daemon;
        let with = |warnings: Vec<String>, saved: anyhow::Result<()>| {
            warnings.into_iter().chain(saved.err().map(|error| format!("{error:#}"))).collect()
        };
        Ok(match request {
            SlowRequest::Reserve(connection, count) => Value::from(shared.edit(|state| {
                let table = rules.table.borrow();
                let groups = state.registry.groups.values().map(|group| &group.spec.name);
                let rules = table.of(None).map(|active| &active.rule.name);
                state.sessions.reserve(connection, count, &groups.chain(rules).collect())
            })?),
            SlowRequest::Register(registration, listing) => {
                let in_a_crowd =
                    registration.keepers && shared.read().registry.groups.len() > CROWD;
                let check_rules = |name: &str, by| rules.check_name(name, by);
                let warnings =
                    register::register(shared, *registration, listing, user, check_rules).await?;
                auto.wake.notify_one();
                let saved =
                    if in_a_crowd { Ok(()) } else { restart::save_groups(shared, store).await };
                with(warnings, saved)
            }
            SlowRequest::AddRule(rule) => {
                let warnings = rules.add(shared, *rule, user).await?;
                with(warnings, restart::save_rules(daemon, store).await)
            }
            SlowRequest::Unregister(name) => {
                let rules_before = rules.table.borrow().rules.len();
                let outcome = shared.edit(|state| rules.unregister(state, &name, user));
                // The next housekeeping tries again.
                let _ = restart::save_groups(shared, store).await;
                if rules.table.borrow().rules.len() < rules_before {
                    restart::save_rules(daemon, store).await.map_err(until_a_restart)?;
                }
                outcome?.into()
            }
            SlowRequest::StartShared => blocking::run(Client::start_beside_private).await?.into(),
            SlowRequest::SaveSwitch => {
                restart::save_rules(daemon, store).await.map_err(until_a_restart)?.into()
            }
        })
    }

    fn serve_metrics(&mut self) -> anyhow::Result<()> {
        let start =
            |state: &mut State| self.metrics.start(&state.setup.config, &mut state.serves_metrics);
        self.daemon.state.edit(start)
    }

    async fn follow_config(&mut self) {
        self.daemon.state.edit(|state| self.daemon.auto.follow_config(state));
        self.daemon.auto.wake.notify_one();
        if let Err(error) = restart::save_rules(&self.daemon, &mut self.store).await {
            tracing::warn!("{error:#}");
        }
        self.housekeep().await;
    }

    /// What need not be done in every window.
    async fn housekeep(&mut self) {
        let daemon = self.daemon.clone();
        let shared = &daemon.state;
        shared.edit(gangs::review);
        cgroups::remove_stale(shared).await;
        // `status` reports a failure of this, and of saving.
        let _ = self.serve_metrics();
        shared.edit(|state| {
            restart::refresh_roots(state);
            state.host.groups.untangle();
        });
        let _ = restart::save_groups(shared, &mut self.store).await;
        let has_shares = !shared.read().decider.plan().shares.is_empty();
        machine::follow(shared, has_shares).await;
        daemon.rules.apply(shared).await;
        cgroups::review(shared, false).await;
        shared.edit(|state| {
            state.mark_isolation();
            state.watch_isolation();
            machine::detect(state);
        });
    }
}
