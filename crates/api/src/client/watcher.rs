//! Keeps what the daemon knew when it knew most. By the end it has forgotten the groups.

use std::time::{Duration, Instant};

use scheduler::report::{Explanation, Matrix, Trial};
use serde::{Deserialize, Serialize};

use super::Client;
use crate::protocol::{Report, Request, Timeline};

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

impl Seen {
    /// The figures of the partition that was in force, if the daemon had measured them.
    pub fn scored(&self) -> Option<&Trial> {
        self.explanation.trials.iter().find(|trial| trial.chosen && trial.measured)
    }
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
            self.keep(seen);
            self.best = Some((worth, Instant::now()));
        }
    }

    /// When a group seems to change, the daemon drops what it has measured and begins again. A look
    /// that falls in that gap must not replace one that has the same schedule's score.
    fn keep(&mut self, new: Seen) {
        let knows_more = |old: &Seen| {
            old.status.status.schedule == new.status.status.schedule
                && old.scored().is_some()
                && new.scored().is_none()
        };
        if !self.seen.as_ref().is_some_and(knows_more) {
            self.seen = Some(new);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn look(after_s: f64, measured: bool) -> Seen {
        let trial = include_str!("../../../../tests/data/results-1/trials/m01-t0002-r0001.json");
        let trial: serde_json::Value = serde_json::from_str(trial).unwrap();
        let mut seen = Seen::deserialize(&trial["seen"]).unwrap();
        seen.explanation.trials.iter_mut().for_each(|trial| trial.measured = measured);
        Seen { after_s, ..seen }
    }

    #[test]
    fn a_score_is_kept_until_there_is_a_newer_one_or_another_schedule() {
        let mut other = look(6.0, false);
        other.status.status.schedule.push(vec!["late".into()]);
        let looks = [(1.0, false), (2.0, false), (3.0, true), (4.0, false), (5.0, true)];
        let mut watcher = Watcher::default();
        let looks = looks.into_iter().map(|(at, measured)| look(at, measured)).chain([other]);
        let kept = looks.map(|look| {
            watcher.keep(look);
            watcher.seen.as_ref().unwrap().after_s
        });
        assert_eq!(kept.collect::<Vec<_>>(), [1.0, 2.0, 3.0, 3.0, 5.0, 6.0]);
    }
}
