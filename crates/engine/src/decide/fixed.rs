//! The planner for `--schedule`: enforces the partition that the operator gave.

use types::GroupId;

use super::partition::{Next, Partition, tidy};
use crate::estimate::knowledge::Knowledge;
use crate::groups::scene::Scene;

/// The operator's slots, as far as their groups are in the rota.
pub(crate) fn partition(scene: &Scene, rota: &[GroupId]) -> Partition {
    let slot = |names: &Vec<String>| {
        rota.iter().filter(|id| names.contains(&scene.groups[id].spec.name)).copied().collect()
    };
    tidy(scene.settings.schedule.iter().map(slot).collect())
}

/// Groups run alone first only if their speeds are to be measured.
pub(crate) fn next(known: &Knowledge, rota: &[GroupId]) -> Next {
    match known.unevaluated(rota) {
        pending if known.scene.settings.measure && !pending.is_empty() => Next::Evaluate(pending),
        _ => Next::Enforce,
    }
}
