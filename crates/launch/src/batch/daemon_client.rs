//! All that `run` says to the daemon. There may be none, or it may go and come back, and the jobs run
//! all the same.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::time::Duration;

use api::base::{BadInput, bad, warn};
use api::client::Client;
use api::config::Config;
use api::config::flags::DaemonOptions;
use api::protocol::{Queue, Registration, Report, Request};
use partitioner::{EXHAUSTIVE_LIMIT, EnumerateError};
use scheduler::SearchMode;
use scheduler::report::Gains;

use crate::jobs::Job;
use crate::jobs::list::Jobs;

/// How long a private daemon is given to end, and how long if it has a trace to complete.
const PATIENCE: Duration = Duration::from_secs(1);
const PATIENCE_FOR_TRACE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct DaemonClient {
    pub client: Option<Client>,
    /// Where the daemon was, if it has gone. A restarted one takes the groups up again.
    lost: Option<PathBuf>,
    /// For a private daemon, how long it is given to end.
    private: Option<Duration>,
    /// The waiting jobs, as the daemon has them.
    told: Queue,
    warned: HashSet<String>,
    /// Its gate stops jobs.
    pub stops: bool,
}

pub fn private_config(
    options: &DaemonOptions,
    jobs: &Jobs,
    at_once: usize,
) -> anyhow::Result<Config> {
    let mut config = Config::from_options(options)?;
    // It serves this run's jobs alone, and must end with them.
    config.rules.clear();
    config.auto = false;
    if config.scheduler.search == SearchMode::Exhaustive && at_once > EXHAUSTIVE_LIMIT {
        return Err(bad(EnumerateError::Size(at_once)));
    }
    let is_job = |name: &&String| jobs.iter().any(|job| job.name() == *name);
    match config.scheduler.schedule.iter().flatten().find(|name| !is_job(name)) {
        Some(name) => Err(bad(format!(
            "the schedule names {name:?}, but the jobs are job1 to job{}",
            jobs.len()
        ))),
        None => Ok(config),
    }
}

/// Gives the jobs that have not started free names, and none that an earlier job of this run had.
fn name(client: &mut Client, jobs: &mut Jobs) -> anyhow::Result<()> {
    let mut names: Vec<String> =
        client.ask(Request::Reserve { count: jobs.iter().count() + jobs.spare_names.len() })?;
    let (waiting, started): (Vec<_>, Vec<_>) = jobs.iter_mut().partition(|job| job.attempts == 0);
    let used: BTreeSet<&str> = started.iter().map(|job| job.name()).collect();
    names.retain(|name| !used.contains(name.as_str()));
    let mut names = names.into_iter();
    waiting.into_iter().zip(&mut names).for_each(|(job, name)| job.registration.name = name);
    jobs.spare_names.iter_mut().zip(names).for_each(|(spare, name)| *spare = name);
    Ok(())
}

impl DaemonClient {
    /// Joins the shared daemon, or with a config, starts a private one. The jobs get their names.
    pub fn open(private: Option<&Config>, jobs: &mut Jobs) -> anyhow::Result<Self> {
        let mut client = match private {
            Some(config) => Some(Client::private(config)?),
            None => Client::shared()
                .inspect_err(|error| {
                    warn(format!("{error:#}; the jobs will run under plain Linux"))
                })
                .ok(),
        };
        client.as_mut().map(|client| name(client, jobs)).transpose()?;
        let patience =
            |config: &Config| if config.record.is_some() { PATIENCE_FOR_TRACE } else { PATIENCE };
        let stops = client.as_mut().is_some_and(Client::stops);
        Ok(Self { client, stops, private: private.map(patience), ..Self::default() })
    }

    pub fn warn_once(&mut self, message: String) {
        if self.warned.insert(message.clone()) {
            warn(message);
        }
    }

    /// Returns whether the daemon has taken it.
    pub fn register(&mut self, job: &Job, keeper: i32) -> bool {
        let request =
            Request::Register(Registration { pids: vec![keeper], ..job.registration.clone() });
        match self.client.as_mut().map(|client| client.ask::<Vec<String>>(request)) {
            Some(Ok(warnings)) => {
                warnings.into_iter().for_each(|text| self.warn_once(text));
                return true;
            }
            // What keeps one job out often keeps thousands out, with only the numbers changed.
            Some(Err(error))
                if self.warned.insert(format!("{error:#}").replace(char::is_numeric, "")) =>
            {
                warn(format!("{} runs unscheduled, as may later jobs: {error:#}", job.name()));
            }
            _ => {}
        }
        false
    }

    /// A request that may fail without harm. A dead daemon is noticed by the next poll.
    fn tell(&mut self, request: Request) {
        let _ = self.client.as_mut().map(|client| client.ask::<()>(request));
    }

    pub fn unregister(&mut self, name: String) {
        self.tell(Request::Unregister { name });
    }

    /// Held groups are not paused. Lifting a hold begins their grace period anew.
    pub fn hold(&mut self, names: Vec<String>, held: bool) {
        if !names.is_empty() {
            self.tell(Request::Hold { names, held });
        }
    }

    pub fn show_queue(&mut self, queue: Queue) {
        if self.told != queue {
            self.told = queue.clone();
            self.tell(Request::Queue(queue));
        }
    }

    pub fn poll(&mut self, jobs: &mut Jobs) -> Option<Report> {
        if let Some(mut client) = self.lost.as_ref().and_then(|dir| Client::connect(dir).ok())
            && name(&mut client, jobs).is_ok()
        {
            (self.client, self.lost, self.told) = (Some(client), None, Queue::default());
        }
        match self.client.as_mut()?.ask::<Report>(Request::Status) {
            Ok(report) => {
                self.stops = report.gate.is_none_or(host::Gate::stops);
                return Some(report);
            }
            // It is there, but has had too many requests from this user.
            Err(error) if error.is::<BadInput>() => {}
            Err(error) => {
                self.warn_once(format!(
                    "{error:#}; the jobs go on under plain Linux until it is back"
                ));
                self.lost = self.client.as_ref().map(|client| client.dir.clone());
                self.client.take().into_iter().for_each(Client::clear_up);
            }
        }
        None
    }

    /// What the daemon makes of this run's jobs, if it knows the request.
    pub fn gains(&mut self) -> Option<Gains> {
        self.client.as_mut()?.ask(Request::Gains).ok()
    }

    /// A daemon that has died since the last poll may have left other jobs paused.
    pub fn close(mut self) {
        let is_gone =
            |client: &mut Client| client.ask::<Vec<String>>(Request::Reserve { count: 0 }).is_err();
        self.client.take_if(is_gone).into_iter().for_each(Client::clear_up);
        if let Some(Err(error)) =
            self.client.zip(self.private).map(|(client, patience)| client.dismiss(patience))
        {
            warn(format!("{error:#}"));
        }
    }
}
