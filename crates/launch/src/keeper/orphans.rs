//! Waits for the processes that outlive a job's command, and tells work from a service.
//!
//! `./work &` and a server that is started on purpose look alike at first. Work uses the CPU, so they
//! are waited for until they have been idle for a while. After a signal to end, those that heed it are
//! waited for however idle they are, since they may be saving.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;

use crate::tree::{Tree, busy_threads, ignores};

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// The user is told once they have kept the job from ending for this long.
const TELL_AFTER: Duration = Duration::from_secs(1);
/// They are idle if they wanted a CPU at fewer than one look in so many.
const IDLE: u32 = 10;

pub enum OrphanState {
    Wait,
    /// Wait, and say this.
    Tell(String),
    /// The job has ended. If something is left of it, say this.
    Ended(Option<String>),
}

pub struct OrphanWait {
    linger: Duration,
    began: Instant,
    pub due: Instant,
    pub told: bool,
    terminated: bool,
    /// Looks are counted and not the clock, which runs on while the job and its keeper are frozen.
    looks: u32,
    busy_looks: u32,
}

impl OrphanWait {
    pub fn begin(linger: Duration) -> Self {
        let (began, told, terminated) = (Instant::now(), false, false);
        Self { linger, began, due: began, told, terminated, looks: 0, busy_looks: 0 }
    }

    /// `ending` is the signal that the job was sent to end it, if any. The processes that `heard` it
    /// may have come to ignore it since, in order to save in peace.
    pub fn look(&mut self, keeper: i32, ending: Option<Signal>, heard: &[i32]) -> OrphanState {
        self.due = Instant::now() + LOOK_EVERY;
        let left = Tree::below(keeper);
        // A process that hands its child over to us just as it is read can hide that child once.
        if left.0.is_empty() && Tree::below(keeper).0.is_empty() {
            return OrphanState::Ended(None);
        }
        // A shell makes what it starts with `&` deaf to the keyboard, but Ctrl-C is meant for that too.
        let keys = [Signal::SIGINT, Signal::SIGQUIT];
        let is_deaf = |key| left.0.iter().all(|p| ignores(p, key) && !heard.contains(&p.pid));
        if !self.terminated && ending.is_some_and(|key| keys.contains(&key) && is_deaf(key)) {
            self.terminated = true;
            left.end_with(Signal::SIGTERM);
            return OrphanState::Wait;
        }
        let ending = if self.terminated { Some(Signal::SIGTERM) } else { ending };
        let (names, enough) = (left.names(), self.linger.div_duration_f64(LOOK_EVERY) as u32);
        let is_busy =
            left.0.iter().any(|process| process.state == 'T' || busy_threads(process) > 0);
        let is_ending = ending.is_some_and(|signal| !left.heeding(signal).0.is_empty());
        (self.looks, self.busy_looks) = (self.looks + 1, self.busy_looks + u32::from(is_busy));
        if is_ending || enough > 0 && self.busy_looks > enough / IDLE {
            (self.looks, self.busy_looks) = (0, 0);
        } else if self.looks > enough {
            return OrphanState::Ended(Some(format!("has left {names} running")));
        }
        if self.told || self.began.elapsed() < TELL_AFTER {
            return OrphanState::Wait;
        }
        self.told = true;
        let linger = humantime::format_duration(self.linger);
        OrphanState::Tell(match is_ending {
            true => format!("was told to end, and is waiting for {names}"),
            false => format!(
                "is waiting for {names}, which outlived its command. What stays idle for {linger} is left running; --linger 0s does not wait"
            ),
        })
    }
}
