//! The desk does all that may take long, one job at a time: registrations, rules, reloads, saving
//! and chores. Whenever it waits, the loop goes on switching slots.

use std::rc::Rc;
use std::sync::{Arc, Mutex};

use engine::{Event, GroupId, Listing, Protection};
use host::{Finder, Findings, Sighting};
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};

use super::rules::{self, SharedFinder};
use super::state::{Daemon, Shared};
use super::{gangs, groups, machine, reload, restart};
use crate::base::paths::proc_root;
use crate::client::connection::Client;
use crate::daemon::aside;
use crate::daemon::doors::exporter::Exporter;
use crate::daemon::doors::socket::{Answer, Connection, Message};
use crate::daemon::parts::lookout::Watch;
use crate::daemon::parts::notebook::Notebook;
use crate::daemon::parts::registry::Registered;
use crate::daemon::parts::store::Store;
use crate::formats::flags::DaemonOptions;
use crate::protocol::messages::Registration;
use crate::protocol::rule::Rule;

/// Among more groups than this, a launched job is saved with the next chores. Saving them all for
/// each would make a large batch slow to start.
const CROWD: usize = 32;

/// What a client waits for.
pub enum Errand {
    Reserve(Connection, usize),
    Register(Box<Registration>, Option<Listing>),
    AddRule(Box<Rule>),
    Unregister(String),
    /// The daemon has been switched on or off.
    SaveSwitch,
    StartShared,
}

pub enum Job {
    /// With the ordinary user who asks.
    Errand(Errand, Option<u32>, Answer),
    Reload,
    /// The permit keeps more of these from piling up behind a slow job.
    Chores(OwnedSemaphorePermit),
    /// A group has ended, and may have left a cgroup behind.
    Tidy,
    /// What the scout has found for these watches. The answer has the gangs that could not be taken, and why.
    Gangs(Box<Findings>, Vec<Watch>, oneshot::Sender<Vec<(Sighting, String)>>),
}

pub struct Desk {
    shared: Rc<Shared>,
    store: Store,
    notebook: Notebook,
    finder: SharedFinder,
    /// The flags, which a reload applies again.
    options: DaemonOptions,
    /// Where an exporter sends its questions.
    inbox: mpsc::Sender<Message>,
}

fn until_a_restart(error: anyhow::Error) -> anyhow::Error {
    error.context("that is done, but only until a restart")
}

impl Desk {
    pub fn new(
        shared: Rc<Shared>,
        store: Store,
        options: DaemonOptions,
        inbox: mpsc::Sender<Message>,
    ) -> Self {
        let finder = Arc::new(Mutex::new(Finder::new(proc_root())));
        let notebook = Notebook::find(shared.read().life.on_demand);
        Self { shared, store, notebook, finder, options, inbox }
    }

    /// Takes up the last daemon's groups, and the config's rules. A `managed` daemon does without
    /// metrics for the time being, since any user could keep it from starting by taking the port.
    pub async fn begin(&mut self, managed: bool) -> anyhow::Result<()> {
        match self.shared.edit(|daemon| self.export(daemon)) {
            Err(error) if managed => tracing::warn!("{error}"),
            started => started?,
        }
        machine::follow(&self.shared, true).await;
        let protection = self.shared.read().setup.config.protect.clone();
        if protection != Protection::default() {
            self.shared.edit(|daemon| daemon.tell(Event::Protection(protection.into())));
        }
        if self.shared.read().setup.config.remember {
            let lessons = self.notebook.read().await;
            self.shared.edit(|daemon| daemon.tell(Event::Recall(lessons)));
        }
        restart::take_up(&self.shared, &mut self.store).await?;
        self.shared.edit(rules::configure)?;
        self.follow_config().await;
        Ok(())
    }

    /// Works until the daemon is ending, and then saves what the next one will need.
    pub async fn serve(mut self, mut jobs: mpsc::UnboundedReceiver<Job>) -> anyhow::Result<()> {
        while let Some(job) = jobs.recv().await.filter(|_| !self.shared.read().life.ending) {
            match job {
                Job::Errand(errand, user, answer) => {
                    let outcome = self.run(errand, user).await;
                    groups::tidy(&self.shared).await;
                    groups::follow_tenants(&self.shared).await;
                    // The reply promises that the change has been made.
                    self.shared.edit(Daemon::end_pass);
                    let _ = answer.send(outcome.into());
                }
                Job::Reload => {
                    reload::reload(&self.shared, &self.options, &self.inbox).await;
                    self.follow_config().await;
                }
                Job::Chores(_permit) => self.do_chores().await,
                Job::Gangs(findings, watches, done) => {
                    let _ = done.send(gangs::follow(&self.shared, *findings, watches).await);
                }
                Job::Tidy => {
                    groups::tidy(&self.shared).await;
                    self.save_lessons().await;
                }
            }
            tokio::task::yield_now().await;
        }
        self.shared.edit(restart::refresh_roots);
        let groups = restart::save_groups(&self.shared, &mut self.store).await;
        let rules = restart::save_rules(&self.shared, &mut self.store).await;
        self.save_lessons().await;
        rules.and(groups)
    }

    async fn save_lessons(&mut self) {
        let lessons = self.shared.read().decider.engine().lessons();
        if self.shared.read().setup.config.remember {
            self.notebook.write(lessons).await;
        }
    }

    async fn run(&mut self, errand: Errand, user: Option<u32>) -> anyhow::Result<Value> {
        let (shared, store) = (&*self.shared, &mut self.store);
        let with = |warnings: Vec<String>, saved: anyhow::Result<()>| {
            warnings.into_iter().chain(saved.err().map(|error| format!("{error:#}"))).collect()
        };
        Ok(match errand {
            Errand::Reserve(connection, count) => Value::from(shared.edit(|daemon| {
                let groups = daemon.registry.groups.values().map(|group| &group.spec.name);
                let rules = daemon.rulebook.of(None).map(|standing| &standing.rule.name);
                daemon.sessions.reserve(connection, count, &groups.chain(rules).collect())
            })?),
            Errand::Register(registration, listing) => {
                let in_a_crowd =
                    registration.keepers && shared.read().registry.groups.len() > CROWD;
                let warnings = groups::register(shared, *registration, listing, user).await?;
                shared.stirred.notify_one();
                let saved =
                    if in_a_crowd { Ok(()) } else { restart::save_groups(shared, store).await };
                with(warnings, saved)
            }
            Errand::AddRule(rule) => {
                let warnings = rules::add(shared, &self.finder, *rule, user).await?;
                with(warnings, restart::save_rules(shared, store).await)
            }
            Errand::Unregister(name) => {
                let rules_before = shared.read().rulebook.rules.len();
                let outcome = shared.edit(|daemon| groups::unregister(daemon, &name, user));
                // The next chores try again.
                let _ = restart::save_groups(shared, store).await;
                if shared.read().rulebook.rules.len() < rules_before {
                    restart::save_rules(shared, store).await.map_err(until_a_restart)?;
                }
                outcome?.into()
            }
            Errand::StartShared => aside::run(Client::start_beside_private).await?.into(),
            Errand::SaveSwitch => {
                restart::save_rules(shared, store).await.map_err(until_a_restart)?.into()
            }
        })
    }

    fn export(&self, daemon: &mut Daemon) -> anyhow::Result<()> {
        if daemon.exporter.is_none() {
            daemon.exporter = Exporter::start(daemon.setup.config.metrics.address(), &self.inbox)?;
        }
        Ok(())
    }

    async fn follow_config(&mut self) {
        self.shared.edit(Daemon::renew_watches);
        self.shared.stirred.notify_one();
        if let Err(error) = restart::save_rules(&self.shared, &mut self.store).await {
            tracing::warn!("{error:#}");
        }
        self.do_chores().await;
    }

    /// What need not be done in every window.
    async fn do_chores(&mut self) {
        self.shared.edit(gangs::review);
        groups::tidy(&self.shared).await;
        self.shared.edit(|daemon| {
            // `status` reports a failure of this, and of saving.
            let _ = self.export(daemon);
            restart::refresh_roots(daemon);
            daemon.host.untangle();
        });
        let _ = restart::save_groups(&self.shared, &mut self.store).await;
        let has_shares = !self.shared.read().decider.plan().shares.is_empty();
        machine::follow(&self.shared, has_shares).await;
        rules::apply(&self.shared, &self.finder).await;
        groups::follow_tenants(&self.shared).await;
        self.shared.edit(|daemon| {
            daemon.mark_isolation();
            daemon.watch_isolation();
            detect(daemon);
        });
    }
}

/// Raises and clears the detector's alerts, and tells the engine.
fn detect(daemon: &mut Daemon) {
    let members = daemon.readers.detector.is_some().then(|| daemon.members());
    let (watch, settings) = (daemon.readers.detector.as_mut(), &daemon.setup.config.detector);
    let suspects = watch.zip(members).map(|(watch, members)| watch.suspects(members, settings));
    let suspects = suspects.unwrap_or_default();
    let change = |(id, group): (&GroupId, &mut Registered)| {
        Some(Event::Suspect(*id, group.note_suspect(suspects.get(id).copied(), settings.mitigate)?))
    };
    let events: Vec<Event> = daemon.registry.groups.iter_mut().filter_map(change).collect();
    events.into_iter().for_each(|event| daemon.tell(event));
}
