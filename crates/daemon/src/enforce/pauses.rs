//! One group's pauses, as they were really made.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use api::protocol::TIMELINE_SPAN;

const MOST_PAUSES: usize = 512;
/// When a group's latest pauses began and ended.
#[derive(Default)]
pub struct Pauses(VecDeque<(Instant, Option<Instant>)>);

impl Pauses {
    /// How long the present pause has lasted, if there is one.
    pub fn so_far(&self) -> Duration {
        let present = self.0.back().filter(|(_, end)| end.is_none());
        present.map_or(Duration::ZERO, |(began, _)| began.elapsed())
    }

    /// How many milliseconds before `now` each began and ended. One under way ends at 0.
    pub fn ms_ago(&self, now: Instant) -> Vec<(u64, u64)> {
        let ago = |then: Instant| (now - then).as_millis() as u64;
        self.0.iter().map(|(from, to)| (ago(*from), to.map_or(0, ago))).collect()
    }

    pub fn note(&mut self, paused: bool) {
        match self.0.back_mut() {
            Some((_, end @ None)) => *end = (!paused).then(Instant::now),
            _ if paused => self.0.push_back((Instant::now(), None)),
            _ => {}
        }
        let old = |end: Instant| end.elapsed() > TIMELINE_SPAN;
        if self.0.len() > MOST_PAUSES || self.0.front().and_then(|pause| pause.1).is_some_and(old) {
            self.0.pop_front();
        }
    }
}
