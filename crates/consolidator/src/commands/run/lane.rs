//! A lane: a keeper, its group in the daemon, and the job that it runs.
//!
//! To start a keeper and register it costs several times what a trivial job does. So in a long batch a
//! lane whose job was brief takes the next job too, in the same group. If that one turns out to last,
//! the lane is *settled*: it is registered again under that job's name, and ends with it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use super::appetite::Appetite;
use super::jobs::Job;
use super::liaison::Liaison;
use super::share::Share;
use crate::base::paths::proc_root;
use crate::formats::results::Cut;
use crate::helpers::keeper::handle::Keeper;

/// A job that ends within this time is brief.
pub const BRIEF: Duration = Duration::from_millis(100);
/// A job that we end gets SIGTERM, and SIGKILL after this long.
const TIME_TO_SAVE: Duration = Duration::from_secs(5);

pub struct Lane {
    pub keeper: Keeper,
    /// Its name in the daemon, if that has taken it.
    pub group: Option<String>,
    /// The cgroup that pauses it, if one does.
    pub freezer: Option<PathBuf>,
    /// The job's place in the list.
    pub job: usize,
    pub shift: Shift,
}

/// What a lane knows of its present job.
pub struct Shift {
    pub began: Instant,
    pub started: bool,
    pub settled: bool,
    pub appetite: Appetite,
    pub share: Option<Share>,
    /// How long the user has had it suspended, and the daemon paused.
    pub suspended: Duration,
    pub paused: Duration,
    pub cut: Option<Cut>,
    pub kill_at: Option<Instant>,
}

impl Default for Shift {
    fn default() -> Self {
        let (started, settled, appetite, share, suspended, paused, cut, kill_at) =
            Default::default();
        Self {
            began: Instant::now(),
            started,
            settled,
            appetite,
            share,
            suspended,
            paused,
            cut,
            kill_at,
        }
    }
}

impl Lane {
    pub fn open(keeper: Keeper, index: usize, job: &Job, liaison: &mut Liaison) -> Self {
        let mut lane =
            Self { keeper, group: None, freezer: None, job: index, shift: Shift::default() };
        lane.register(job, liaison);
        lane
    }

    fn register(&mut self, job: &Job, liaison: &mut Liaison) {
        self.group = liaison.register(job, self.keeper.pid()).then(|| job.name().to_owned());
        self.freezer = host::freezer_of(proc_root(), self.keeper.pid());
    }

    pub fn settle(&mut self, job: &Job, liaison: &mut Liaison) {
        self.shift.settled = true;
        if let Some(earlier) = self.group.take_if(|name| name != job.name()) {
            liaison.unregister(earlier);
            self.register(job, liaison);
        }
        if self.group.is_some() && liaison.stops && self.freezer.is_none() {
            self.keeper.anchor();
        }
    }

    /// Passes on a signal that is meant to end the job.
    pub fn cut(&mut self, signal: Signal, cut: Cut) {
        self.keeper.signal(signal, Some(*self.shift.cut.get_or_insert(cut)));
    }

    /// Ends the job, by force if it comes to that.
    pub fn end(&mut self, cut: Cut) {
        self.cut(Signal::SIGTERM, cut);
        self.shift.kill_at.get_or_insert(Instant::now() + TIME_TO_SAVE);
    }

    /// When the job will have run for `limit`, unless it is paused again or we are ending it already.
    pub fn deadline(&self, limit: Duration) -> Option<Instant> {
        let Shift { began, suspended, paused, kill_at, .. } = &self.shift;
        began.checked_add(limit.saturating_add(*suspended + *paused)).filter(|_| kill_at.is_none())
    }
}
