//! What lasts only as long as a client's connection: the names that it has reserved, the groups
//! that it holds, and the jobs that it has yet to start.

use std::collections::{BTreeMap, BTreeSet};

use api::base::bad;
use api::protocol::{MOST_JOBS, MOST_LISTED, Queue, Queued, shown};
use scheduler::Listing;
use types::GroupId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection(pub u64);

/// One connection.
#[derive(Default)]
struct Session {
    /// The ordinary user whose it is.
    user: Option<u32>,
    reserved: BTreeSet<String>,
    held: BTreeSet<GroupId>,
    queue: Queue,
}

#[derive(Default)]
pub struct Sessions(BTreeMap<Connection, Session>);

impl Sessions {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn open(&mut self, connection: Connection, user: Option<u32>) {
        self.0.entry(connection).or_default().user = user;
    }

    /// Returns the groups that it held.
    pub fn close(&mut self, connection: Connection) -> BTreeSet<GroupId> {
        self.0.remove(&connection).unwrap_or_default().held
    }

    pub fn hold(&mut self, connection: Connection, id: GroupId, held: bool) {
        let holds = &mut self.0.entry(connection).or_default().held;
        let _ = if held { holds.insert(id) } else { holds.remove(&id) };
    }

    pub fn set_queue(&mut self, connection: Connection, Queue { count, next, batches }: Queue) {
        let tamed = |job: &Queued| Queued { name: shown(&job.name), command: shown(&job.command) };
        let next = next.iter().take(MOST_LISTED).map(tamed).collect();
        let batches = Vec::from_iter(batches.first().copied());
        self.0.entry(connection).or_default().queue =
            Queue { count: count.min(MOST_JOBS), next, batches };
    }

    /// The waiting jobs that an ordinary user, or without one an operator, may see.
    pub fn waiting(&self, user: Option<u32>) -> Queue {
        let seen = self.0.values().filter(|session| user.is_none() || session.user == user);
        let next = seen.clone().flat_map(|session| &session.queue.next).take(MOST_LISTED);
        Queue {
            batches: seen.clone().flat_map(|session| &session.queue.batches).copied().collect(),
            count: seen.map(|session| session.queue.count).sum(),
            next: next.cloned().collect(),
        }
    }

    pub fn is_held(&self, id: GroupId) -> bool {
        self.0.values().any(|session| session.held.contains(&id))
    }

    pub fn forget(&mut self, id: GroupId) {
        self.0.values_mut().for_each(|session| _ = session.held.remove(&id));
    }

    /// What tells a connection's jobs from all others, also those that an earlier daemon saved.
    pub fn list(connection: Connection) -> u64 {
        u64::from(std::process::id()) << 32 ^ connection.0
    }

    /// A job's place in the list of the connection that reserved its name.
    pub fn listing(&self, connection: Connection, name: &str) -> Option<Listing> {
        let place =
            self.0.get(&connection)?.reserved.get(name)?.strip_prefix("job")?.parse().ok()?;
        Some(Listing { list: Self::list(connection), place })
    }

    /// Whether another user's `run` is about to use this name.
    pub fn is_reserved(&self, name: &str, user: Option<u32>) -> bool {
        self.0.values().any(|session| session.user != user && session.reserved.contains(name))
    }

    /// Keeps the first `count` names of the form `jobN` that are neither reserved nor `in_use`.
    pub fn reserve(
        &mut self,
        connection: Connection,
        count: usize,
        in_use: &BTreeSet<&String>,
    ) -> anyhow::Result<Vec<String>> {
        let user = self.0.get(&connection).and_then(|session| session.user);
        let counted = |(other, session): &(&Connection, &Session)| {
            **other == connection || user.is_some() && session.user == user
        };
        let had: usize = self.0.iter().filter(counted).map(|(_, s)| s.reserved.len()).sum();
        if count.saturating_add(had) > MOST_JOBS {
            return Err(bad(format!("one client, or one user, may name at most {MOST_JOBS} jobs")));
        }
        let reserved: BTreeSet<&String> = self.0.values().flat_map(|s| &s.reserved).collect();
        let names = (1..).map(|number| format!("job{number}"));
        let free = names.filter(|name| !reserved.contains(name) && !in_use.contains(name));
        let names: Vec<String> = free.take(count).collect();
        self.0.entry(connection).or_default().reserved.extend(names.iter().cloned());
        Ok(names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_holds_last_until_their_connection_closes() {
        let (mut sessions, [first, second]) = (Sessions::default(), [1, 2].map(Connection));
        sessions.open(first, Some(7));
        assert_eq!(sessions.reserve(first, 2, &[&"job2".into()].into()).unwrap(), ["job1", "job3"]);
        assert_eq!(sessions.reserve(second, 1, &[].into()).unwrap(), ["job2"]);
        assert_eq!([Some(7), None].map(|user| sessions.is_reserved("job1", user)), [false, true]);
        [first, second]
            .into_iter()
            .for_each(|connection| sessions.hold(connection, GroupId(1), true));
        assert_eq!(sessions.close(first), [GroupId(1)].into());
        assert!(sessions.is_held(GroupId(1)) && !sessions.is_reserved("job1", None));
    }
}
