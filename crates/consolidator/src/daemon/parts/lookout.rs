//! Who has asked for gangs to be looked for, what each has yet to be told, and what is being left alone.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use host::Remit;

use crate::daemon::doors::socket::Connection;
use crate::protocol::messages::LeftAlone;

/// The most lines that wait for one client, and the most gangs that are listed as left alone.
const MOST_LINES: usize = 1024;
const MOST_LEFT: usize = 256;
/// A gang stays on that list for this long after it was last seen, so that it is reported only once.
const LEFT_FOR: Duration = Duration::from_secs(10);

/// One request to look for gangs: a client's, or with `None`, the config's.
pub type Watch = Option<Connection>;

#[derive(Default)]
pub struct Lookout {
    watches: BTreeMap<Watch, (Remit, VecDeque<String>)>,
    /// By first process.
    left: BTreeMap<i32, (LeftAlone, Instant)>,
}

impl Lookout {
    /// Begins, changes or with `None` ends a watch. Returns whether an earlier remit has ended.
    pub fn set(&mut self, watch: Watch, remit: Option<Remit>) -> bool {
        if self.watches.get(&watch).map(|(old, _)| old) == remit.as_ref() {
            return false;
        }
        let had = self.watches.remove(&watch).is_some();
        self.watches.extend(remit.map(|remit| (watch, (remit, VecDeque::new()))));
        had
    }

    pub fn watches(&self) -> impl Iterator<Item = (Watch, &Remit)> {
        self.watches.iter().map(|(watch, (remit, _))| (*watch, remit))
    }

    /// Logs a line, and keeps it for the clients of these watches.
    pub fn announce(&mut self, watches: &[Watch], line: &str) {
        if !watches.is_empty() {
            tracing::info!("{line}");
        }
        for (watch, (_, lines)) in &mut self.watches {
            if watch.is_some() && watches.contains(watch) {
                lines.truncate(MOST_LINES - 1);
                lines.push_front(line.into());
            }
        }
    }

    /// Oldest first.
    pub fn take_news(&mut self, connection: Connection) -> Vec<String> {
        let lines = self
            .watches
            .get_mut(&Some(connection))
            .map(|(_, lines)| lines.drain(..).rev().collect());
        lines.unwrap_or_default()
    }

    /// Takes in that a gang is left alone. Returns whether that is news.
    pub fn leave(&mut self, gang: LeftAlone) -> bool {
        self.left.retain(|_, (_, seen)| seen.elapsed() < LEFT_FOR);
        let first = gang.pids[0];
        if self.left.len() >= MOST_LEFT && !self.left.contains_key(&first) {
            return false;
        }
        let reason = gang.reason.clone();
        self.left.insert(first, (gang, Instant::now())).is_none_or(|(old, _)| old.reason != reason)
    }

    pub fn forget_left(&mut self, first: i32) {
        self.left.remove(&first);
    }

    /// Those that an ordinary user, or without one an operator, may see.
    pub fn left_alone(&self, user: Option<u32>) -> Vec<LeftAlone> {
        let lately = self.left.values().filter(|(_, seen)| seen.elapsed() < LEFT_FOR);
        lately
            .map(|(gang, _)| gang.clone())
            .filter(|gang| user.is_none_or(|uid| uid == gang.user))
            .collect()
    }
}
