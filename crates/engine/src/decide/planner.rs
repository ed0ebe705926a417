//! Decides which groups are in the rota, and asks the planner in charge for their next cycle.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{Cpus, GroupId};

use super::partition::Next;
use super::study::Study;
use super::survey::Survey;
use super::{fairness, fixed, layout, order, trial, urgency};
use crate::estimate::knowledge::Knowledge;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::scene::Scene;
use crate::input::settings::{Order, SearchMode};
use crate::timetable::table::{Purpose, Timetable, Way, Window};

#[derive(Debug, Default)]
pub(crate) struct Planner {
    /// The groups that contend and could be paused. In a dry run they never join the rota.
    pub contending: Vec<GroupId>,
    /// The groups that wait for an urgent one. They are no part of the rota meanwhile.
    pub giving_way: BTreeSet<GroupId>,
    /// It holds the rota and the enforced partition, whichever planner is in charge.
    pub study: Study,
    pub survey: Survey,
}

impl Planner {
    /// Works out which groups belong in the rota now, and says whether that has changed. Unless
    /// turns are `allowed`, none does.
    pub fn regroup(&mut self, now: Duration, known: &mut Knowledge, allowed: bool) -> bool {
        let giving_way = allowed.then(|| urgency::giving_way(now, &known.scene));
        self.giving_way = giving_way.unwrap_or_default();
        self.contending = self.contenders(now, &known.scene);
        if self.contending.len() < 2 {
            (self.contending, self.survey) = Default::default();
        }
        let rota = if allowed { self.contending.clone() } else { Vec::new() };
        if rota == self.study.rota {
            return false;
        }
        // While a group was out of the rota, nothing checked that it still behaves as it did.
        let back = rota.iter().filter(|id| !self.study.has(**id));
        known.recheck(&back.copied().collect::<Vec<_>>());
        self.study.reshape(now, known, rota);
        fairness::weigh(&mut known.scene, &self.study.rota);
        if !known.scene.settings.schedule.is_empty() {
            self.study.incumbent = fixed::partition(&known.scene, &self.study.rota);
        }
        true
    }

    fn contenders(&self, now: Duration, scene: &Scene) -> Vec<GroupId> {
        let wants = |id: &GroupId, group: &Group| {
            let alone = group.solo.cpus().filter(|_| self.study.has(*id));
            Cpus(group.demand.unwrap_or_default().0.max(alone.unwrap_or_default().0))
        };
        let sharing = scene.groups.iter().filter(|(_, g)| !g.apart && g.world.is_none());
        let sharing = sharing.filter(|(id, g)| !self.giving_way.contains(id) && g.turn.is_none());
        let demands = sharing.map(|(id, group)| (&group.allowed, wants(id, group)));
        let contended = Demand::new(&scene.machine, demands).contended(!self.contending.is_empty());
        // A group that has room enough on other CPUs is left to move there.
        let captive = |id: &GroupId, group: &Group| {
            let shared = group.allowed.shared(&contended);
            shared > 0 && wants(id, group).0 > (group.allowed.len() - shared) as f64
        };
        let joins = |id: &GroupId, group: &Group| match &scene.settings.schedule[..] {
            _ if group.exemption(now, &scene.settings).is_some() || group.world.is_some() => false,
            _ if self.giving_way.contains(id) || group.turn.is_some() => false,
            [] => self.survey.is_on() || captive(id, group),
            slots => slots.iter().flatten().any(|name| *name == group.spec.name),
        };
        scene.groups.iter().filter(|(id, group)| joins(id, group)).map(|(id, _)| *id).collect()
    }

    /// Whether the order alone makes the partition. Among several users it does not, since what is fair
    /// to each must be measured.
    pub fn is_fifo(scene: &Scene, rota: &[GroupId]) -> bool {
        let settings = &scene.settings;
        settings.order == Order::Fifo
            && settings.search == SearchMode::Auto
            && settings.schedule.is_empty()
            && order::is_one_users(scene, rota)
    }

    /// The rota's next cycle. The rota must not be empty.
    pub fn next_cycle(&mut self, now: Duration, known: &mut Knowledge) -> Timetable {
        let is_fixed = !known.scene.settings.schedule.is_empty();
        let alone = self.survey.is_on()
            || is_fixed
            || known.scene.settings.search == SearchMode::Exhaustive;
        let study = &mut self.study;
        let (next, fair) = match self.survey.next(known, &study.rota) {
            Some(round) => (round, None),
            None if is_fixed => (fixed::next(known, &study.rota), None),
            None if Self::is_fifo(&known.scene, &study.rota) => {
                known.introduce(&study.rota);
                (study.incumbent, study.open) =
                    (order::first_fit(&known.scene, &study.rota), false);
                (Next::Enforce, study.standing(known).map(|(ours, _)| ours.shares))
            }
            None => {
                let (next, fair) = study.next(now, known);
                (next, Some(fair))
            }
        };
        let shares = layout::shares(known, &study.incumbent, fair);
        let enforced = || layout::enforce(now, known, &study.incumbent, &shares);
        let mut trial = layout::trial_windows(known, &next, &study.rota, alone);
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
        let Study { incumbent, pace, .. } = &self.study;
        let is_whole = window.running.iter().all(|id| known.scene.groups.contains_key(id));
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
