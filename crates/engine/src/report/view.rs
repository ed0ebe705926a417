//! Shows each user only their own groups.

use types::GroupId;

use crate::decide::partition::Partition;
use crate::groups::group::Group;
use crate::scheduler::Engine;

/// The engine's reports, as one user may see them.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) engine: &'a Engine,
    /// An ordinary user, who sees only their own groups, and nothing that depends on energy.
    pub(super) user: Option<u32>,
}

impl View<'_> {
    pub(super) fn shows(&self, id: &GroupId) -> bool {
        self.user.is_none_or(|uid| self.engine.known.scene.groups[id].spec.user == uid)
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.engine.known.scene.groups.iter().filter(|(id, _)| self.shows(id))
    }

    pub(super) fn name(&self, id: &GroupId) -> Option<String> {
        self.shows(id).then(|| self.engine.known.scene.groups[id].spec.name.clone())
    }

    pub(super) fn names(&self, slots: &Partition) -> Vec<Vec<String>> {
        slots.iter().map(|slot| slot.iter().filter_map(|id| self.name(id)).collect()).collect()
    }
}
