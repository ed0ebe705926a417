//! Has the last word on pauses. The rota claims them; the operator, each group's exemptions and
//! its pause limit overrule it, in that order. No mistake elsewhere can lengthen a pause.

use std::collections::BTreeSet;
use std::time::Duration;

use crate::GroupId;
use crate::cycle::SHORTEST;
use crate::knowledge::Knowledge;

pub(crate) struct Ruling {
    pub paused: BTreeSet<GroupId>,
    /// When the first of those pauses must end.
    pub deadline: Duration,
    /// Some claim was refused.
    pub overruled: bool,
}

pub(crate) fn rule(
    now: Duration,
    known: &Knowledge,
    enabled: bool,
    claims: impl Iterator<Item = GroupId>,
) -> Ruling {
    let settings = &known.settings;
    let mut ruling = Ruling { paused: BTreeSet::new(), deadline: Duration::MAX, overruled: false };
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
