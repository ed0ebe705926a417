//! Keeps the explanation of jobs that have ended: the one from when most of them were there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use api::formats::explained::Explained;
use scheduler::Scheduler;
use scheduler::report::Phase;

use super::registry::Registry;

struct Best {
    explained: Explained,
    /// Whether anything was being decided, and for how many groups.
    worth: (bool, usize),
}

pub struct LastExplanation {
    /// The runtime directory of a daemon that ends with its last group, and so must save this.
    dir: Option<PathBuf>,
    /// For each ordinary user who has had a group, and for the operator.
    kept: BTreeMap<Option<u32>, Best>,
}

fn count(registry: &Registry, user: Option<u32>) -> usize {
    registry.groups.values().filter(|group| group.is_seen_by(user)).count()
}

impl LastExplanation {
    pub fn new(dir: Option<&Path>) -> Self {
        Self { dir: dir.map(Into::into), kept: BTreeMap::new() }
    }

    /// Call just before a group of this `owner` stops taking turns. With `leaves`, that is for good.
    pub fn note(&mut self, scheduler: &Scheduler, registry: &Registry, owner: u32, leaves: bool) {
        let is_deciding =
            matches!(scheduler.phase(), Phase::Evaluating | Phase::Trying | Phase::Enforcing);
        for user in [None, Some(owner)] {
            let (groups, kept) = (count(registry, user), self.kept.get(&user));
            let worth = (is_deciding, groups);
            if kept.is_none_or(|kept| {
                kept.explained.ended.is_some()
                    || kept.worth < worth
                    || leaves && kept.worth == worth
            }) {
                let explained = Explained::new(scheduler.view(user).explain(), groups);
                self.kept.insert(user, Best { explained, worth });
            }
            let Some(Best { explained, .. }) =
                self.kept.get_mut(&user).filter(|_| leaves && groups == 1)
            else {
                continue;
            };
            explained.ended = Some(SystemTime::now());
            explained.explanation.forget_holds();
            // No group is left, so no switch waits for this.
            if let Some(Err(error)) =
                self.dir.as_deref().filter(|_| user.is_none()).map(|dir| explained.save(dir))
            {
                tracing::info!("the explanation is not kept: {error}");
            }
        }
    }

    /// That of a user's present groups, or with none, of their last ones.
    pub fn explain(
        &self,
        scheduler: &Scheduler,
        registry: &Registry,
        user: Option<u32>,
    ) -> Explained {
        let groups = count(registry, user);
        let last = self.kept.get(&user).filter(|_| groups == 0).map(|kept| kept.explained.clone());
        last.unwrap_or_else(|| Explained::new(scheduler.view(user).explain(), groups))
    }
}
