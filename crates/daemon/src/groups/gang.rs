//! What a gang has that other groups do not, and how those who asked for `auto` hear of it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Instant;

use types::GroupId;

/// The most lines that wait for one subscriber.
const MOST_LINES: usize = 1024;

pub struct GangInfo {
    /// The group that it is inside.
    pub job: Option<GroupId>,
    /// Outside a job, those whose scopes cover it.
    pub subscribers: Vec<Subscriber>,
    /// When it last had another to take turns with.
    pub needed: Instant,
}

/// One who has asked for gangs to be looked for, as the lines that it has yet to be told, newest first.
#[derive(Clone, Default)]
pub struct Subscriber(Rc<RefCell<VecDeque<String>>>);

impl PartialEq for Subscriber {
    fn eq(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }
}

impl Subscriber {
    /// Oldest first.
    pub fn take_news(&self) -> Vec<String> {
        self.0.take().into_iter().rev().collect()
    }
}

/// Logs a line, and keeps it for each of these.
pub fn announce(subscribers: &[Subscriber], line: &str) {
    if !subscribers.is_empty() {
        tracing::info!("{line}");
    }
    for mut lines in subscribers.iter().map(|subscriber| subscriber.0.borrow_mut()) {
        lines.truncate(MOST_LINES - 1);
        lines.push_front(line.into());
    }
}
