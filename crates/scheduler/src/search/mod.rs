//! Chooses who shares a slot, and for how long. Each planner has a file of its own.

pub(crate) mod auto;
pub(crate) mod evaluation;
pub(crate) mod exhaustive;
pub(crate) mod fairness;
pub(crate) mod fixed;
pub(crate) mod layout;
pub(crate) mod order;
pub(crate) mod planner;
pub(crate) mod proposer;
pub(crate) mod survey;
pub(crate) mod trial;
pub(crate) mod urgency;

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
