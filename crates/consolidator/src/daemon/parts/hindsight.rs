//! Keeps the explanation of jobs that have ended: the one from when most of them were there.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use engine::Engine;

use super::registry::Registry;
use crate::formats::explained::Explained;

pub struct Hindsight {
    dir: PathBuf,
    /// For each ordinary user who has had a group, and for the operator.
    kept: BTreeMap<Option<u32>, Explained>,
}

fn count(registry: &Registry, user: Option<u32>) -> usize {
    registry.groups.values().filter(|group| group.is_seen_by(user)).count()
}

impl Hindsight {
    pub fn new(dir: &Path) -> Self {
        Self { dir: dir.into(), kept: BTreeMap::new() }
    }

    /// Call just before a group of this `owner` leaves. With `saves`, the runtime directory may be written.
    pub fn note_departure(
        &mut self,
        engine: &Engine,
        registry: &Registry,
        owner: u32,
        saves: bool,
    ) {
        for user in [None, Some(owner)] {
            let groups = count(registry, user);
            let has_more = |kept: &Explained| kept.ended.is_none() && kept.groups > Some(groups);
            if !self.kept.get(&user).is_some_and(has_more) {
                self.kept.insert(user, Explained::new(engine.view(user).explain(), groups));
            }
            let Some(kept) = self.kept.get_mut(&user).filter(|_| groups == 1) else { continue };
            kept.ended = Some(SystemTime::now());
            // No group is left, so no switch waits for this.
            if let Some(Err(error)) = (saves && user.is_none()).then(|| kept.save(&self.dir)) {
                tracing::info!("the explanation is not kept: {error}");
            }
        }
    }

    /// That of a user's present groups, or with none, of their last ones.
    pub fn explain(&self, engine: &Engine, registry: &Registry, user: Option<u32>) -> Explained {
        let groups = count(registry, user);
        let last = self.kept.get(&user).filter(|_| groups == 0).cloned();
        last.unwrap_or_else(|| Explained::new(engine.view(user).explain(), groups))
    }
}
