//! A timetable: windows in order of time, in which every group has a turn before its pause limit.

use std::collections::VecDeque;
use std::time::Duration;

use types::GroupId;

use crate::groups::group::{Group, Tenancy};
use crate::groups::snapshot::Snapshot;
use crate::input::tuning::{NEARLY_ALL, SHORTEST};

/// A pause that has less than this left is over: the switch itself would take as long.
pub(crate) const SLIVER: Duration = Duration::from_millis(1);

/// What a window is run for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Purpose {
    #[default]
    Observe,
    Evaluate,
    Try,
    Enforce,
}

impl Purpose {
    pub fn explores(self) -> bool {
        matches!(self, Self::Evaluate | Self::Try)
    }
}

/// How the groups of a slot wait.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Way {
    /// As they like.
    #[default]
    Plain,
    /// Those that can be calmed are, on CPUs of their own.
    Calm,
}

impl Way {
    /// The way under which a slot is recorded. However a group waits when alone, that is its reference.
    pub fn in_company(self, slot: &[GroupId]) -> Self {
        if slot.len() > 1 { self } else { Self::Plain }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Window {
    /// The contenders that run, ascending. Other groups of its world always do.
    pub running: Vec<GroupId>,
    pub length: Duration,
    pub purpose: Purpose,
    pub way: Way,
    pub world: Tenancy,
    /// While tenants are kept apart, the other groups that run. Then they too have waited.
    pub beside: Vec<GroupId>,
}

impl Window {
    /// Whether its groups fill the machine or may turn out to, and rely on Linux to spread them over it. One
    /// team that can be calmed is spread by its lease.
    pub fn needs_every_cpu(&self, snapshot: &Snapshot) -> bool {
        let groups = || self.running.iter().filter_map(|id| snapshot.groups.get(id));
        let cpus: f64 = groups().map(Group::wants).sum();
        let is_leased = self.running.len() == 1 && groups().all(Group::is_calmable);
        let is_reference = self.purpose == Purpose::Evaluate;
        (is_reference || cpus >= NEARLY_ALL * snapshot.machine.capacity.0) && !is_leased
    }

    /// Drops the groups that have left, or are no longer `contenders`. Returns whether it is still somebody's turn.
    pub fn amend(&mut self, snapshot: &Snapshot, contenders: &[GroupId]) -> bool {
        let was_the_rotas = !self.running.is_empty();
        self.running.retain(|id| contenders.binary_search(id).is_ok());
        match was_the_rotas {
            true => !self.running.is_empty(),
            false => snapshot.groups.values().any(|group| group.world == self.world),
        }
    }
}

/// One cycle, or what is left of it.
pub(crate) type Timetable = VecDeque<Window>;

/// Puts the most urgent windows first, and shortens all alike until every pause limit is met.
///
/// A group waits twice. Before its window, it waits for all earlier ones, and that must fit in what
/// is left of its budget. After it, it waits for all other windows, if the cycle is repeated, and
/// that must fit in its whole budget. The tightest of these conditions sets the scale.
pub(crate) fn fit(now: Duration, snapshot: &Snapshot, mut cycle: Timetable) -> Timetable {
    let least = |window: &Window, left: &dyn Fn(&GroupId) -> Duration| {
        window.running.iter().chain(&window.beside).map(left).min().unwrap_or(Duration::MAX)
    };
    let budget = |id: &GroupId| snapshot.pause_budget(&[*id]);
    let left =
        |id: &GroupId| snapshot.pause_deadline(now, &snapshot.groups[id]).saturating_sub(now);
    cycle.make_contiguous().sort_by_cached_key(|window| least(window, &left));
    let total: Duration = cycle.iter().map(|window| window.length).sum();
    let (mut start, mut scale) = (Duration::ZERO, 1.0_f64);
    for window in &cycle {
        // A quotient of zeros is NaN, which `min` passes over.
        scale = scale.min(least(window, &left).div_duration_f64(start));
        scale = scale.min(least(window, &budget).div_duration_f64(total - window.length));
        start += window.length;
    }
    let mut excess = Duration::ZERO;
    for window in &mut cycle {
        let scaled = window.length.mul_f64(scale);
        window.length = scaled.max(SHORTEST);
        excess += window.length - scaled;
    }
    // What the short windows have gained would lengthen every pause.
    if let Some(longest) =
        cycle.iter_mut().max_by_key(|window| window.length).filter(|_| scale < 1.0)
    {
        longest.length = longest.length.saturating_sub(excess).max(SHORTEST);
    }
    cycle
}
