//! Has the last word on pauses. The rota claims them; the operator, each group's exemptions and
//! its pause limit overrule it, in that order. Trust adds pauses that only the operator overrules.
//! No mistake elsewhere can lengthen a pause, or have two worlds run at once.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::GroupId;
use crate::cycle::SHORTEST;
use crate::knowledge::Knowledge;
use crate::trust::{self, World};

pub(crate) struct Ruling {
    pub paused: BTreeSet<GroupId>,
    /// Those of them that are paused so that `world` runs alone.
    pub isolated: BTreeSet<GroupId>,
    pub world: World,
    /// When the first of those pauses must end.
    pub deadline: Duration,
    /// Some claim was refused.
    pub overruled: bool,
}

pub(crate) fn rule(
    now: Duration,
    known: &Knowledge,
    enabled: bool,
    planned: World,
    claims: impl Iterator<Item = GroupId>,
) -> Ruling {
    let settings = &known.settings;
    let (world, isolated, deadline) = trust::rule(now, known, planned);
    let overruled = world != planned;
    let mut ruling = Ruling { paused: isolated.clone(), isolated, world, deadline, overruled };
    let claims = claims.filter(|_| world.is_none());
    for (id, group) in claims.filter_map(|id| Some((id, known.groups.get(&id)?))) {
        let deadline =
            group.paused_since.unwrap_or(now) + group.pause_budget(settings, known.lateness);
        if enabled
            && !settings.dry_run
            && group.exemption(now, settings).is_none()
            && deadline > now + SHORTEST / 5
        {
            ruling.paused.insert(id);
            ruling.deadline = ruling.deadline.min(deadline);
        } else {
            ruling.overruled = true;
        }
    }
    ruling
}
