//! Shows each user only their own groups.

use types::GroupId;

use crate::groups::group::Group;
use crate::scheduler::Scheduler;
use crate::search::Partition;

/// The scheduler's reports, as one user may see them.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    pub(super) scheduler: &'a Scheduler,
    /// An ordinary user, who sees only their own groups, and nothing that depends on energy.
    pub(super) user: Option<u32>,
}

impl View<'_> {
    pub(super) fn shows(&self, id: &GroupId) -> bool {
        self.user.is_none_or(|uid| self.scheduler.known.snapshot.groups[id].spec.user == uid)
    }

    pub(super) fn groups(&self) -> impl Iterator<Item = (&GroupId, &Group)> {
        self.scheduler.known.snapshot.groups.iter().filter(|(id, _)| self.shows(id))
    }

    pub(super) fn name(&self, id: &GroupId) -> Option<String> {
        self.shows(id).then(|| self.scheduler.known.snapshot.groups[id].spec.name.clone())
    }

    pub(super) fn names(&self, slots: &Partition) -> Vec<Vec<String>> {
        slots.iter().map(|slot| slot.iter().filter_map(|id| self.name(id)).collect()).collect()
    }
}
