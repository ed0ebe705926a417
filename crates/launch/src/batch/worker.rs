//! A worker: a keeper, its group in the daemon, and the job that it runs.
//!
//! To start a keeper and register it costs several times what a trivial job does. So in a long batch a
//! worker whose job was brief takes the next job too, in the same group. If that one turns out to last,
//! the worker is *settled*: it is registered again under that job's name, and ends with it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use api::base::proc_root;
use api::formats::results::Cut;
use nix::sys::signal::Signal;

use super::daemon_client::DaemonClient;
use super::demand::CpuDemand;
use super::share::JobShare;
use crate::jobs::Job;
use crate::keeper::handle::Keeper;
use crate::keeper::wire::TIME_TO_SAVE;

/// A job that ends within this time is brief.
pub const BRIEF: Duration = Duration::from_millis(100);

pub struct Worker {
    pub keeper: Keeper,
    /// Its name in the daemon, if that has taken it.
    pub group: Option<String>,
    /// The cgroup that pauses it, if one does.
    pub freezer: Option<PathBuf>,
    /// The job's place in the list.
    pub job: usize,
    pub current: CurrentJob,
}

/// What a worker knows of its present job.
pub struct CurrentJob {
    pub began: Instant,
    pub started: bool,
    pub settled: bool,
    pub demand: CpuDemand,
    pub share: Option<JobShare>,
    /// What `{%}` stands for. No other running job has the same.
    pub slot: usize,
    /// How long the user has had it suspended, and the daemon paused.
    pub suspended: Duration,
    pub paused: Duration,
    pub cut: Option<Cut>,
    pub kill_at: Option<Instant>,
}

impl Default for CurrentJob {
    fn default() -> Self {
        let (started, settled, demand, share, suspended, paused, cut, kill_at) = Default::default();
        Self {
            began: Instant::now(),
            started,
            settled,
            demand,
            share,
            slot: 0,
            suspended,
            paused,
            cut,
            kill_at,
        }
    }
}

impl Worker {
    pub fn open(keeper: Keeper, index: usize, job: &Job, daemon: &mut DaemonClient) -> Self {
        let mut worker =
            Self { keeper, group: None, freezer: None, job: index, current: CurrentJob::default() };
        worker.register(job, daemon);
        worker
    }

    fn register(&mut self, job: &Job, daemon: &mut DaemonClient) {
        self.group = daemon.register(job, self.keeper.pid()).then(|| job.name().to_owned());
        self.freezer = host::freezer_of(proc_root(), self.keeper.pid());
    }

    pub fn settle(&mut self, job: &Job, daemon: &mut DaemonClient) {
        self.current.settled = true;
        if let Some(earlier) = self.group.take_if(|name| name != job.name()) {
            daemon.unregister(earlier);
            self.register(job, daemon);
        }
        if self.group.is_some() && daemon.stops && self.freezer.is_none() {
            self.keeper.anchor();
        }
    }

    /// Passes on a signal that is meant to end the job.
    pub fn cut(&mut self, signal: Signal, cut: Cut) {
        self.keeper.signal(signal, Some(*self.current.cut.get_or_insert(cut)));
    }

    /// Ends the job, by force if it comes to that.
    pub fn end(&mut self, cut: Cut) {
        self.cut(Signal::SIGTERM, cut);
        self.current.kill_at.get_or_insert(Instant::now() + TIME_TO_SAVE);
    }

    /// When the job will have run for `limit`, unless it is paused again or we are ending it already.
    pub fn deadline(&self, limit: Duration) -> Option<Instant> {
        let CurrentJob { began, suspended, paused, kill_at, .. } = &self.current;
        began.checked_add(limit.saturating_add(*suspended + *paused)).filter(|_| kill_at.is_none())
    }
}
