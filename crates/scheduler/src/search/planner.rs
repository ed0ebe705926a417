//! Decides which groups are contenders, and asks the planner in charge for their next cycle.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{Cpus, GroupId};

use super::auto::Search;
use super::survey::Survey;
use super::{Next, fairness, fixed, layout, order, trial, urgency};
use crate::estimate::knowledge::Knowledge;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::settings::{Order, SearchMode};
use crate::timetable::table::{Purpose, Timetable, Way, Window};

#[derive(Debug, Default)]
pub(crate) struct Planner {
    /// The groups that contend and could be paused. They are the contenders, except in a dry run.
    pub contending: Vec<GroupId>,
    /// The groups that wait for an urgent one. They are no contenders meanwhile.
    pub giving_way: BTreeSet<GroupId>,
    /// It holds the contenders and the enforced partition, whichever planner is in charge.
    pub search: Search,
    pub survey: Survey,
}

impl Planner {
    /// Works out which groups are contenders now, and says whether that has changed. Unless
    /// turns are `allowed`, none is.
    pub fn regroup(&mut self, now: Duration, known: &mut Knowledge, allowed: bool) -> bool {
        let giving_way = allowed.then(|| urgency::giving_way(now, &known.snapshot));
        self.giving_way = giving_way.unwrap_or_default();
        self.contending = self.contenders(now, &known.snapshot);
        if self.contending.len() < 2 {
            (self.contending, self.survey) = Default::default();
        }
        let contenders = if allowed { self.contending.clone() } else { Vec::new() };
        if contenders == self.search.contenders {
            return false;
        }
        // While a group was no contender, nothing checked that it still behaves as it did.
        let back = contenders.iter().filter(|id| !self.search.has(**id));
        known.recheck(&back.copied().collect::<Vec<_>>());
        self.search.reshape(now, known, contenders);
        fairness::weigh(&mut known.snapshot, &self.search.contenders);
        if !known.snapshot.settings.schedule.is_empty() {
            self.search.incumbent = fixed::partition(&known.snapshot, &self.search.contenders);
        }
        true
    }

    fn contenders(&self, now: Duration, snapshot: &Snapshot) -> Vec<GroupId> {
        let wants = |id: &GroupId, group: &Group| {
            let alone = group.solo.cpus().filter(|_| self.search.has(*id));
            Cpus(group.demand.unwrap_or_default().0.max(alone.unwrap_or_default().0))
        };
        let sharing = snapshot.groups.iter().filter(|(_, g)| !g.apart && g.world.is_none());
        let sharing = sharing.filter(|(id, g)| !self.giving_way.contains(id) && g.turn.is_none());
        let demands = sharing.map(|(id, group)| (&group.allowed, wants(id, group)));
        let contended =
            Demand::new(&snapshot.machine, demands).contended(!self.contending.is_empty());
        // A group that has room enough on other CPUs is left to move there.
        let captive = |id: &GroupId, group: &Group| {
            let shared = group.allowed.shared(&contended);
            shared > 0 && wants(id, group).0 > (group.allowed.len() - shared) as f64
        };
        let joins = |id: &GroupId, group: &Group| match &snapshot.settings.schedule[..] {
            _ if group.exemption(now, &snapshot.settings).is_some() || group.world.is_some() => {
                false
            }
            _ if self.giving_way.contains(id) || group.turn.is_some() => false,
            [] => self.survey.is_on() || captive(id, group),
            slots => slots.iter().flatten().any(|name| *name == group.spec.name),
        };
        snapshot.groups.iter().filter(|(id, group)| joins(id, group)).map(|(id, _)| *id).collect()
    }

    /// Whether the order alone makes the partition. Among several users it does not, since what is fair
    /// to each must be measured.
    pub fn is_fifo(snapshot: &Snapshot, contenders: &[GroupId]) -> bool {
        let settings = &snapshot.settings;
        settings.order == Order::Fifo
            && settings.search == SearchMode::Auto
            && settings.schedule.is_empty()
            && order::is_one_users(snapshot, contenders)
    }

    /// The contenders' next cycle. There must be some.
    pub fn next_cycle(&mut self, now: Duration, known: &mut Knowledge) -> Timetable {
        let is_fixed = !known.snapshot.settings.schedule.is_empty();
        let alone = self.survey.is_on()
            || is_fixed
            || known.snapshot.settings.search == SearchMode::Exhaustive;
        let search = &mut self.search;
        let (next, fair) = match self.survey.next(known, &search.contenders) {
            Some(round) => (round, None),
            None if is_fixed => (fixed::next(known, &search.contenders), None),
            None if Self::is_fifo(&known.snapshot, &search.contenders) => {
                known.introduce(&search.contenders);
                (search.incumbent, search.open) =
                    (order::first_fit(&known.snapshot, &search.contenders), false);
                (Next::Enforce, search.standing(known).map(|(ours, _)| ours.shares))
            }
            None => {
                let (next, fair) = search.next(now, known);
                (next, Some(fair))
            }
        };
        let shares = layout::shares(known, &search.incumbent, fair);
        let enforced = || layout::enforce(now, known, &search.incumbent, &shares);
        let mut trial = layout::trial_windows(known, &next, &search.contenders, alone);
        // A survey shows what plain Linux does to each pair.
        trial.iter_mut().filter(|_| self.survey.is_on()).for_each(|window| window.way = Way::Plain);
        if trial.is_empty() {
            return enforced();
        }
        layout::among_users(known, layout::before(known, trial, enforced()))
    }

    /// The part of a window that was lost to a trial, or `None` if it was no trial. The slots that a
    /// candidate shares with the incumbent would have run anyway.
    pub fn lost_in(&self, known: &Knowledge, window: &Window) -> Option<f64> {
        let Search { incumbent, pace, .. } = &self.search;
        let is_whole = window.running.iter().all(|id| known.snapshot.groups.contains_key(id));
        let is_usual =
            || incumbent.contains(&window.running) && window.way == known.way(&window.running);
        let explores = match window.purpose {
            Purpose::Try => !is_whole || !is_usual(),
            purpose => purpose == Purpose::Evaluate,
        };
        explores.then(|| {
            let is_priced = is_whole && !window.running.is_empty() && !is_usual();
            let estimate =
                is_priced.then(|| known.estimate_in(&window.running, window.way)).flatten();
            estimate.map_or(0.0, |it| trial::loss(it.terms.useful, Cpus(*pace), 0.0))
        })
    }
}
