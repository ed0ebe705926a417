//! Runs a timetable, one window at a time, whoever made it. It writes the plan's times, and its
//! pauses as the arbiter rules.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{GroupId, Plan};

use super::arbiter;
use super::table::{Timetable, Window};
use crate::groups::scene::Scene;

/// How much of a window is measured in full.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Measure {
    Nothing,
    /// The rest becomes a window of its own.
    First(Duration),
    Whole,
}

#[derive(Debug, Default)]
pub(crate) struct Dispatcher {
    pub plan: Plan,
    /// The window that is running.
    pub window: Window,
    /// It has not run as planned, so it teaches nothing.
    pub spoiled: bool,
    /// The windows that follow it in this cycle.
    ahead: Timetable,
}

impl Dispatcher {
    /// Whether the next window needs a new timetable.
    pub fn is_spent(&self) -> bool {
        self.ahead.is_empty()
    }

    /// Drops the windows that follow the present one.
    pub fn end_cycle(&mut self) {
        self.ahead.clear();
    }

    /// Drops the present window too.
    pub fn interrupt(&mut self, now: Duration) {
        self.end_cycle();
        (self.spoiled, self.plan.until) = (true, now);
    }

    /// Begins the next window: the first of `new`, if a new timetable is given.
    pub fn advance(
        &mut self,
        now: Duration,
        scene: &Scene,
        new: Option<Timetable>,
        measure: impl FnOnce(&Window) -> Measure,
    ) {
        // Each switch comes a little late. In a long cycle that would add up past the pause limits,
        // so the next window is shortened by as much.
        let overrun =
            if new.is_some() { Duration::ZERO } else { now.saturating_sub(self.plan.until) };
        new.into_iter().for_each(|new| self.ahead = new);
        self.window = self.ahead.pop_front().unwrap_or_default();
        let measure = measure(&self.window);
        if let Measure::First(part) = measure {
            let length = std::mem::replace(&mut self.window.length, part) - part;
            self.ahead.push_front(Window { length, ..self.window.clone() });
        }
        self.spoiled = false;
        self.plan.window += 1;
        self.plan.measure = measure != Measure::Nothing;
        self.plan.until = now + self.window.length - overrun.min(self.window.length / 2);
        // A newcomer runs beside every slot until its grace period ends, so that must not be missed.
        let graces = scene.groups.values().map(|group| group.grace_until);
        let graces = graces.filter(|_| self.window.beside.is_empty());
        if let Some(end) = graces.filter(|end| (now..self.plan.until).contains(end)).min() {
            self.plan.until = end.max(now + self.window.length.min(scene.settings.tau));
        }
    }

    /// Claims a pause for each group of the `rota` whose turn it is not, and for those that the
    /// shuffler has `benched`. What the arbiter makes of that becomes the plan.
    pub fn arbitrate(
        &mut self,
        now: Duration,
        scene: &mut Scene,
        enabled: bool,
        rota: &[GroupId],
        benched: &BTreeSet<GroupId>,
    ) {
        let waiting = rota.iter().filter(|id| self.window.running.binary_search(id).is_err());
        // A spoiled window may lift pauses, but starts none.
        let claims =
            waiting.chain(benched).filter(|id| !self.spoiled || self.plan.paused.contains(id));
        let ruling = arbiter::rule(now, scene, enabled, self.window.world, claims.copied());
        for (id, group) in &mut scene.groups {
            group.set_paused(now, ruling.paused.contains(id));
        }
        self.spoiled |= ruling.overruled;
        self.window.world = ruling.world;
        self.plan.until = self.plan.until.min(ruling.deadline);
        (self.plan.paused, self.plan.isolated) = (ruling.paused, ruling.isolated);
    }
}
