//! The planner for `--schedule`: enforces the partition that the operator gave.

use types::GroupId;

use super::{Next, Partition, tidy};
use crate::estimate::knowledge::Knowledge;
use crate::groups::snapshot::Snapshot;

/// The operator's slots, as far as their groups are contenders.
pub(crate) fn partition(snapshot: &Snapshot, contenders: &[GroupId]) -> Partition {
    let slot = |names: &Vec<String>| {
        contenders
            .iter()
            .filter(|id| names.contains(&snapshot.groups[id].spec.name))
            .copied()
            .collect()
    };
    tidy(snapshot.settings.schedule.iter().map(slot).collect())
}

/// Groups run alone first only if their speeds are to be measured.
pub(crate) fn next(known: &Knowledge, contenders: &[GroupId]) -> Next {
    match known.unevaluated(contenders) {
        pending if known.snapshot.settings.measure && !pending.is_empty() => {
            Next::Evaluate(pending)
        }
        _ => Next::Enforce,
    }
}
