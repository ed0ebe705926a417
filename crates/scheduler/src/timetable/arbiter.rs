//! Has the last word on pauses. The search and the shuffler claim them. The operator, each group's
//! exemptions and its pause limit overrule a claim, in that order. The pauses that keep tenants
//! apart are added here too. No mistake elsewhere can lengthen a pause, or run two worlds at once.

use std::collections::BTreeSet;
use std::time::Duration;

use types::GroupId;

use super::table::SLIVER;
use super::tenants;
use crate::groups::group::Tenancy;
use crate::groups::snapshot::Snapshot;

pub(crate) struct Ruling {
    pub paused: BTreeSet<GroupId>,
    /// Those of them that are paused so that `world` runs alone.
    pub isolated: BTreeSet<GroupId>,
    pub world: Tenancy,
    /// When the first of those pauses must end.
    pub deadline: Duration,
    /// Some claim was refused.
    pub overruled: bool,
}

pub(crate) fn rule(
    now: Duration,
    snapshot: &Snapshot,
    enabled: bool,
    planned: Tenancy,
    claims: impl Iterator<Item = GroupId>,
) -> Ruling {
    let settings = &snapshot.settings;
    let (world, isolated, deadline) = tenants::rule(now, snapshot, planned);
    let overruled = world != planned;
    let mut ruling = Ruling { paused: isolated.clone(), isolated, world, deadline, overruled };
    let claims = claims.filter(|_| world.is_none());
    for (id, group) in claims.filter_map(|id| Some((id, snapshot.groups.get(&id)?))) {
        let deadline = snapshot.pause_deadline(now, group);
        if enabled
            && !settings.dry_run
            && group.exemption(now, settings).is_none()
            && deadline > now + SLIVER
        {
            ruling.paused.insert(id);
            ruling.deadline = ruling.deadline.min(deadline);
        } else {
            ruling.overruled = true;
        }
    }
    ruling
}
