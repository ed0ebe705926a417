//! Decides which groups are in the rota, and asks the planner in charge for their next cycle.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{Cpus, GroupId};

use super::study::{Next, Study};
use super::survey::Survey;
use super::{fairness, fixed, layout, urgency};
use crate::estimate::knowledge::Knowledge;
use crate::groups::contention::Demand;
use crate::groups::group::Group;
use crate::groups::scene::Scene;
use crate::input::settings::SearchMode;
use crate::timetable::table::{Purpose, Timetable, Window};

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
        let sharing = sharing.filter(|(id, _)| !self.giving_way.contains(id));
        let demands = sharing.map(|(id, group)| (&group.allowed, wants(id, group)));
        let contended = Demand::new(&scene.machine, demands).contended(!self.contending.is_empty());
        // A group that has room enough on other CPUs is left to move there.
        let captive = |id: &GroupId, group: &Group| {
            let shared = group.allowed.shared(&contended);
            shared > 0 && wants(id, group).0 > (group.allowed.len() - shared) as f64
        };
        let joins = |id: &GroupId, group: &Group| match &scene.settings.schedule[..] {
            _ if group.exemption(now, &scene.settings).is_some() || group.world.is_some() => false,
            _ if self.giving_way.contains(id) => false,
            [] => self.survey.is_on() || captive(id, group),
            slots => slots.iter().flatten().any(|name| *name == group.spec.name),
        };
        scene.groups.iter().filter(|(id, group)| joins(id, group)).map(|(id, _)| *id).collect()
    }

    /// The rota's next cycle. The rota must not be empty.
    pub fn next_cycle(&mut self, now: Duration, known: &mut Knowledge) -> Timetable {
        let is_fixed = !known.scene.settings.schedule.is_empty();
        let alone = self.survey.is_on()
            || is_fixed
            || known.scene.settings.search == SearchMode::Exhaustive;
        let next = match self.survey.next(known, &self.study.rota) {
            Some(round) => round,
            None if is_fixed => fixed::next(known, &self.study.rota),
            None => self.study.next(now, known),
        };
        let exploration = match next {
            Next::Evaluate(groups) => layout::evaluate(known, &self.study, &groups, alone),
            Next::Try(slots) => layout::trial(known, slots),
            Next::Enforce => return layout::enforce(now, known, &self.study),
        };
        layout::among_users(known, exploration)
    }

    /// Whether a window is paid for out of the budget for exploration. The slots that a candidate
    /// shares with the incumbent would have run anyway.
    pub fn explores_in(&self, window: &Window) -> bool {
        match window.purpose {
            Purpose::Try => !self.study.incumbent.contains(&window.running),
            purpose => purpose == Purpose::Evaluate,
        }
    }
}
