//! The groups of the rota, divided into slots, and what is to be done with them.

use types::GroupId;

/// Slots of groups. Each slot is ascending, and the slots are ordered by their first group.
pub(crate) type Partition = Vec<Vec<GroupId>>;

pub(crate) fn tidy(mut slots: Partition) -> Partition {
    slots.retain(|slot| !slot.is_empty());
    slots.iter_mut().for_each(|slot| slot.sort());
    slots.sort();
    slots
}

/// What a planner wants to run in the next cycle.
#[derive(Clone, Debug)]
pub(crate) enum Next {
    Evaluate(Vec<GroupId>),
    /// Each slot in the way that is expected to be best.
    Try(Partition),
    /// All at once, and none calmed.
    TryLinux,
    Enforce,
}
