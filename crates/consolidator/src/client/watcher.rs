//! Keeps what the daemon knew when it knew most. By the end it has forgotten the groups.

use std::time::{Duration, Instant};

use engine::report::{Explanation, Matrix};
use serde::{Deserialize, Serialize};

use super::connection::Client;
use crate::protocol::messages::{Report, Request, Timeline};

const REFRESH_EVERY: Duration = Duration::from_millis(900);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Seen {
    pub status: Report,
    pub explanation: Explanation,
    pub matrix: Matrix,
    pub timeline: Timeline,
    /// The time from the first look to this one.
    pub after_s: f64,
}

#[derive(Default)]
pub struct Watcher {
    pub seen: Option<Seen>,
    first: Option<Instant>,
    best: Option<((u8, usize), Instant)>,
}

impl Watcher {
    pub fn observe(&mut self, client: &mut Client, status: &Report, ours: impl Fn(&str) -> bool) {
        let (first, worth) = (*self.first.get_or_insert_with(Instant::now), status.worth(ours));
        let stale = |(best, at): ((u8, usize), Instant)| {
            worth > best || worth == best && at.elapsed() >= REFRESH_EVERY
        };
        if !self.best.is_none_or(stale) {
            return;
        }
        let mut look = || {
            anyhow::Ok(Seen {
                status: status.clone(),
                explanation: client.ask(Request::Explain)?,
                matrix: client.ask(Request::Matrix)?,
                timeline: client.ask(Request::Timeline)?,
                after_s: first.elapsed().as_secs_f64(),
            })
        };
        // The caller's next request finds out if the daemon has gone.
        if let Ok(seen) = look() {
            (self.seen, self.best) = (Some(seen), Some((worth, Instant::now())));
        }
    }
}
