//! Runs a timetable, one window at a time, whoever made it. It writes the plan's times, and its
//! pauses as the arbiter rules.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{GroupId, Plan};

use super::arbiter;
use super::table::{Purpose, Timetable, Window};
use crate::groups::snapshot::Snapshot;
use crate::input::tuning::{BREATH, SETTLING, SHORTEST};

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
    /// Its pauses were not made.
    pub unapplied: bool,
    /// It is no part of the timetable, and the search claims no pause in it.
    interposed: bool,
    began: Duration,
    /// When its turn is over. The plan's `until` is earlier if the window is being cut short.
    ends: Duration,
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
        (self.spoiled, self.plan.until, self.ends) = (true, now, now);
    }

    /// The present window, and those that follow it in this cycle.
    pub fn windows(&self) -> impl Iterator<Item = &Window> {
        [&self.window].into_iter().chain(&self.ahead)
    }

    /// Whether this cycle was made for contenders.
    pub fn has_turns(&self) -> bool {
        self.windows().any(|window| !window.running.is_empty())
    }

    /// Follows a change of groups within a window. A newcomer has its first turn in the next cycle,
    /// so that no stream of them can keep this one from ending.
    pub fn amend(&mut self, now: Duration, snapshot: &Snapshot, contenders: &[GroupId]) {
        self.amend_ahead(snapshot, contenders);
        if !self.window.amend(snapshot, contenders) {
            (self.spoiled, self.plan.until, self.ends) = (true, now, now);
        } else if self.window.purpose == Purpose::Observe && self.plan.paused.is_empty() {
            // The next look would otherwise come just before the groups may be paused.
            let until = self.plan.until.min(now + snapshot.glance());
            let graces = snapshot.groups.values().map(|group| group.grace_until);
            let soon = graces.filter(|end| *end <= self.began + snapshot.glance() + SETTLING);
            self.plan.until = soon.fold(until, Duration::max);
        } else if !self.window.purpose.explores() {
            // It may have been cut for a group that has left again.
            self.plan.until = self.ends;
            self.mind_graces(snapshot);
        }
    }

    pub fn amend_ahead(&mut self, snapshot: &Snapshot, contenders: &[GroupId]) {
        self.ahead.retain_mut(|window| window.amend(snapshot, contenders));
    }

    /// Cuts the window where a grace period ends, since until then a newcomer runs beside every slot.
    /// It still lasts long enough to be read.
    pub fn mind_graces(&mut self, snapshot: &Snapshot) {
        let graces = snapshot.groups.values().map(|group| group.grace_until);
        let graces = graces.filter(|_| self.window.beside.is_empty());
        if let Some(end) = graces.filter(|end| (self.began..self.plan.until).contains(end)).min() {
            self.plan.until = end.max(self.began + self.window.length.min(snapshot.settings.tau));
        }
    }

    /// Call as a window ends. If it was a turn and has been cut short, the rest of it comes next, and so
    /// does the time that newcomers have `taken` from it.
    pub fn repay(&mut self, now: Duration, taken: Duration) {
        let is_turn = self.window.purpose == Purpose::Enforce && self.window.beside.is_empty();
        let owed = self.ends.saturating_sub(now) + if is_turn { taken } else { Duration::ZERO };
        if owed >= SHORTEST && !self.interposed && !self.plan.paused.is_empty() {
            self.ahead.push_front(Window { length: owed, ..self.window.clone() });
            // Lateness has been taken off already.
            self.plan.until = now;
        }
    }

    /// Takes in that nothing is paused after all. The window runs to its end, and teaches nothing.
    pub fn give_up_pauses(&mut self, now: Duration, snapshot: &mut Snapshot) {
        snapshot.note_pauses(now, &BTreeSet::new());
        self.plan.paused.clear();
        (self.spoiled, self.unapplied) = (true, true);
    }

    /// Begins the next window: the first of `new`, if a new timetable is given.
    pub fn advance(
        &mut self,
        now: Duration,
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
        (self.spoiled, self.unapplied, self.interposed) = (false, false, false);
        self.plan.window += 1;
        self.plan.measure = measure != Measure::Nothing;
        self.plan.until = now + self.window.length - overrun.min(self.window.length / 2);
        (self.began, self.ends) = (now, self.plan.until);
    }

    /// Call as a measured window begins, if its groups' leases have just changed. It begins again once they
    /// have settled.
    pub fn settle_first(&mut self, now: Duration) {
        self.ahead.push_front(self.window.clone());
        (self.window.length, self.plan.measure) = (SETTLING, false);
        self.plan.until = self.plan.until.min(now + SETTLING);
        self.ends = self.plan.until;
    }

    /// Has the timetable wait until then, while other groups have their turn on the wall clock.
    pub fn interpose(&mut self, now: Duration, until: Duration) {
        self.window =
            Window { length: until - now, purpose: Purpose::Enforce, ..Window::default() };
        (self.spoiled, self.unapplied, self.interposed) = (false, false, true);
        self.plan.window += 1;
        (self.plan.measure, self.plan.until, self.began, self.ends) = (false, until, now, until);
    }

    /// Claims a pause for each contender whose turn it is not, for those that the shuffler
    /// has `benched`, and for those `giving_way`. What the arbiter makes of that becomes the plan.
    pub fn arbitrate(
        &mut self,
        now: Duration,
        snapshot: &mut Snapshot,
        enabled: bool,
        contenders: &[GroupId],
        benched: &BTreeSet<GroupId>,
        giving_way: &BTreeSet<GroupId>,
    ) {
        let contenders = if self.interposed { &[] } else { contenders };
        let waiting = contenders.iter().filter(|id| self.window.running.binary_search(id).is_err());
        // A spoiled window may lift pauses, but starts none.
        let claims = waiting.chain(benched).chain(giving_way);
        let claims = claims.filter(|id| !self.spoiled || self.plan.paused.contains(id));
        let ruling = arbiter::rule(now, snapshot, enabled, self.window.world, claims.copied());
        snapshot.note_pauses(now, &ruling.paused);
        // One that gives way runs only because its pause limit says so, and so for just a moment.
        if !giving_way.is_subset(&ruling.paused) {
            self.plan.until = self.plan.until.min(now + BREATH);
        }
        self.spoiled |= ruling.overruled;
        self.window.world = ruling.world;
        // A turn that a pause limit cuts is not repaid: that would lengthen the pause.
        (self.plan.until, self.ends) =
            (self.plan.until.min(ruling.deadline), self.ends.min(ruling.deadline));
        self.plan.exclusive = !ruling.paused.is_empty() && self.window.needs_every_cpu(snapshot);
        (self.plan.paused, self.plan.isolated) = (ruling.paused, ruling.isolated);
    }
}
