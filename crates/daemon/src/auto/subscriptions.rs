//! Who has asked for gangs to be looked for, and where, and what is being left alone.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use api::protocol::LeftAlone;
use host::ScanScope;
use tokio::sync::Notify;

use crate::groups::gang::Subscriber;
use crate::groups::sessions::Connection;
use crate::groups::state::State;

/// The most gangs that are listed as left alone.
const MOST_LEFT: usize = 256;
/// A gang stays on that list for this long after it was last seen, so that it is reported only once.
const LEFT_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Subscriptions {
    /// By client. The config's has none.
    all: RefCell<BTreeMap<Option<Connection>, (Subscriber, ScanScope)>>,
    /// By first process.
    left: RefCell<BTreeMap<i32, (LeftAlone, Instant)>>,
    /// Wakes the scan, as new gangs are likely.
    pub wake: Notify,
}

impl Subscriptions {
    /// Begins, changes or with `None` ends one. The gangs that only its old scope covered are let go.
    pub fn set(&self, state: &mut State, client: Option<Connection>, scope: Option<ScanScope>) {
        let mut all = self.all.borrow_mut();
        if all.get(&client).map(|(_, old)| old) == scope.as_ref() {
            return;
        }
        let old = all.remove(&client).map(|(subscriber, _)| subscriber);
        all.extend(scope.map(|scope| (client, (old.clone().unwrap_or_default(), scope))));
        let Some(old) = old else { return };
        old.take_news();
        for id in state.registry.gangs().map(|(id, _)| id).collect::<Vec<_>>() {
            let Some(gang) = state.registry.groups.get_mut(&id).and_then(|it| it.found.as_mut())
            else {
                continue;
            };
            match gang.subscribers == [old.clone()] {
                true => state.let_go(id, Some("it is no longer looked after")),
                false => gang.subscribers.retain(|other| *other != old),
            }
        }
    }

    /// Puts the config's `auto` in force, and its lists for every client.
    pub fn follow_config(&self, state: &mut State) {
        self.set(state, None, state.setup.config.auto.then(|| state.setup.scope.clone()));
        let all = self.all.borrow().clone();
        for (client, (_, old)) in all.into_iter().filter(|(client, _)| client.is_some()) {
            let mut scope = state.setup.scope.clone();
            (scope.user, scope.below, scope.gate) = (old.user, old.below, old.gate);
            self.set(state, client, Some(scope));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.all.borrow().is_empty()
    }

    pub fn list(&self) -> Vec<(Subscriber, ScanScope)> {
        self.all.borrow().values().cloned().collect()
    }

    pub fn has(&self, subscriber: &Subscriber) -> bool {
        self.all.borrow().values().any(|(other, _)| other == subscriber)
    }

    pub fn take_news(&self, client: Connection) -> Vec<String> {
        self.all.borrow().get(&Some(client)).map(|(it, _)| it.take_news()).unwrap_or_default()
    }

    /// Takes in that a gang is left alone. Returns whether that is news.
    pub fn leave(&self, gang: LeftAlone) -> bool {
        let (mut left, first) = (self.left.borrow_mut(), gang.pids[0]);
        left.retain(|_, (_, seen)| seen.elapsed() < LEFT_FOR);
        if left.len() >= MOST_LEFT && !left.contains_key(&first) {
            return false;
        }
        let reason = gang.reason.clone();
        left.insert(first, (gang, Instant::now())).is_none_or(|(old, _)| old.reason != reason)
    }

    pub fn forget_left(&self, first: i32) {
        self.left.borrow_mut().remove(&first);
    }

    /// Those that an ordinary user, or without one an operator, may see.
    pub fn left_alone(&self, user: Option<u32>) -> Vec<LeftAlone> {
        let left = self.left.borrow();
        let lately = left.values().filter(|(_, seen)| seen.elapsed() < LEFT_FOR);
        lately
            .map(|(gang, _)| gang.clone())
            .filter(|gang| user.is_none_or(|uid| uid == gang.user))
            .collect()
    }
}
