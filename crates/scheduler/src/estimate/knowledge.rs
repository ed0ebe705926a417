//! All that is known about the groups, and the answer to "how would this slot run?".

use std::time::Duration;

use partitioner::{Member, SlotTerms};
use types::{Cpus, GroupId, Speed, Watts};

use super::Average;
use super::account::Account;
use super::forecast::Forecast;
use super::history::ProgramHistory;
use super::measurements::Measurements;
use super::outside::Outside;
use crate::groups::contention::Demand;
use crate::groups::snapshot::Snapshot;
use crate::groups::solo::{Solo, Steadiness};
use crate::input::event::ProgramRecord;
use crate::input::settings::{Meter, Objective, SearchMode};
use crate::input::tuning::{
    CALM_SPEED, LEAST_WINDOWS, NEARLY_ALL, NOISE, ONSET, OWN_SHARE, PRIOR_SPIN, SURE, SWING,
};
use crate::timetable::table::Way;

/// How a slot runs, as measured or else as predicted.
pub(crate) struct Estimate {
    pub speeds: Vec<Speed>,
    pub terms: SlotTerms,
    /// The standard error of `terms.useful`, as a part of it.
    pub noise: f64,
    /// Zero for a prediction.
    pub windows: u32,
    pub cpus: Option<Cpus>,
    pub power: Option<Watts>,
    pub assumed: bool,
    /// The part by which the slot may plausibly be better than it looks.
    pub hope: f64,
    /// The part by which it may be better or worse, since some member has never run alone.
    pub doubt: f64,
    pub way: Way,
}

#[derive(Debug)]
pub(crate) struct Knowledge {
    pub snapshot: Snapshot,
    pub measurements: Measurements,
    /// The same for slots that ran calmed. A calmed member's output is the CPU time of its own code.
    calmed: Measurements,
    pub forecast: Forecast,
    pub outside: Outside,
    pub account: Account,
    pub programs: ProgramHistory,
    /// Something known has stopped being true. The search clears this.
    pub changed: bool,
    /// Measured windows that were not fit to learn from.
    pub discarded: u64,
}

impl Knowledge {
    pub fn new(snapshot: Snapshot) -> Self {
        let (forecast, (measurements, calmed, outside, account, programs)) =
            (Forecast::new(&snapshot.machine), Default::default());
        Self {
            snapshot,
            measurements,
            calmed,
            forecast,
            outside,
            account,
            programs,
            changed: false,
            discarded: 0,
        }
    }

    pub fn records(&self, way: Way) -> &Measurements {
        if way == Way::Calm { &self.calmed } else { &self.measurements }
    }

    pub fn records_mut(&mut self, way: Way) -> &mut Measurements {
        if way == Way::Calm { &mut self.calmed } else { &mut self.measurements }
    }

    pub fn ledgers(&mut self) -> [&mut Measurements; 2] {
        [&mut self.measurements, &mut self.calmed]
    }

    /// Forgets how a group ran in company.
    pub fn forget(&mut self, id: GroupId) {
        self.calmed.forget(id);
        self.forget_speeds(id);
    }

    /// The same, but for what was measured with no reference.
    pub fn forget_speeds(&mut self, id: GroupId) {
        self.measurements.forget(id);
        self.forecast.model.forget(id);
        self.changed = true;
    }

    /// Forgets how a group ran at all.
    pub fn reset(&mut self, id: GroupId) {
        self.forget(id);
        if let Some(group) = self.snapshot.groups.get_mut(&id) {
            group.solo = Solo::default();
        }
    }

    pub fn forget_all(&mut self) {
        self.snapshot
            .groups
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.forget(id));
        self.outside.background = Average::default();
    }

    pub fn reset_all(&mut self) {
        self.forget_all();
        self.snapshot.groups.values_mut().for_each(|group| group.solo = Solo::default());
    }

    /// Takes in that a group has ended, and keeps what it taught about its program.
    pub fn part_with(&mut self, now: Duration, id: GroupId) {
        self.forget(id);
        let Some(group) = self.snapshot.groups.remove(&id) else { return };
        match (self.account.record(&id, &group), group.program) {
            (Some(record), _) => self.programs.add(record),
            (None, Some(program)) => self.programs.doubt(group.spec.user, program, group.cpus().0),
            (None, None) => {}
        }
        self.account.leave(now, id);
    }

    pub fn unevaluated(&self, groups: &[GroupId]) -> Vec<GroupId> {
        groups.iter().filter(|id| !self.snapshot.groups[id].is_evaluated()).copied().collect()
    }

    /// Whether even company that leaves it CPUs enough shows in its score.
    pub fn feels_company(&self, id: &GroupId) -> bool {
        self.sees_caches(id)
            || self.has_energy() && self.snapshot.settings.objective == Objective::Efficiency
    }

    /// Whether its speed can be told only against its own behaviour alone. One thread cannot wait
    /// for itself, so unless its meter sees caches, its CPU time says all that can be known.
    pub fn needs_reference(&self, id: &GroupId) -> bool {
        let group = &self.snapshot.groups[id];
        group.may_spin() || group.solo.cpus().is_some() || self.feels_company(id)
    }

    /// Whether the score of these groups is only their CPU time, which plain Linux wastes none of.
    pub fn shares_freely(&self, groups: &[GroupId]) -> bool {
        !self.has_energy() && !groups.iter().any(|id| self.needs_reference(id))
    }

    pub fn lacks_reference(&self, id: &GroupId) -> bool {
        self.needs_reference(id) && !self.snapshot.groups[id].is_evaluated()
    }

    /// Whether, in this way of waiting, its work is measured as the CPU time of its own code.
    pub fn shows_work(&self, id: &GroupId, way: Way) -> bool {
        let group = &self.snapshot.groups[id];
        way == Way::Calm && group.is_calmable() && !group.counts()
    }

    pub fn lacks_reference_in(&self, id: &GroupId, way: Way) -> bool {
        self.lacks_reference(id) && !self.shows_work(id, way)
    }

    /// Whether no meter can tell its work from its waiting.
    pub fn is_blind_to(&self, id: &GroupId) -> bool {
        let (group, Snapshot { settings, machine, .. }) =
            (&self.snapshot.groups[id], &self.snapshot);
        match group.solo.cpus() {
            Some(_) => group.meter(settings) == Meter::Proc,
            None => !machine.profiles && settings.meter != Meter::Cpu && !group.counts(),
        }
    }

    /// What earlier groups of its program showed at its width.
    pub fn record(&self, id: &GroupId) -> Option<&ProgramRecord> {
        let group = &self.snapshot.groups[id];
        self.programs.find(group.spec.user, group.program?, group.cpus().0)
    }

    /// How badly a group is expected to share CPUs. Where no trial could correct a wrong guess, only
    /// one that fills its CPUs is taken to spin, since its turns waste nothing. One that can be sampled
    /// and keeps changing its code must have been seen to wait.
    pub fn spin(&self, id: &GroupId) -> f64 {
        let group = &self.snapshot.groups[id];
        match self.is_blind_to(id) {
            _ if !group.may_spin() || group.solo.steadiness == Steadiness::Tied => 0.0,
            true if group.is_sampled() && !group.shows_waiting() => 0.0,
            true if group
                .fills_its_cpus(&self.snapshot.machine, Cpus(self.outside.background.mean)) =>
            {
                PRIOR_SPIN
            }
            true => 0.0,
            false => {
                self.account.spin(id).or_else(|| Some(self.record(id)?.spin)).unwrap_or(PRIOR_SPIN)
            }
        }
    }

    /// Whether it is taken to spin though nothing has shown that, and a window in a crowd could.
    pub fn is_guess(&self, id: &GroupId) -> bool {
        let is_shown = self.snapshot.groups[id].shows_waiting() || self.account.is_measured(id);
        !is_shown && !self.is_blind_to(id) && self.spin(id) > 0.0
    }

    /// Whether some member is taken to spin, for want of a meter.
    pub fn assumes_spin(&self, slot: &[GroupId]) -> bool {
        slot.iter().any(|id| self.is_blind_to(id) && self.spin(id) > 0.0)
    }

    pub fn recheck(&mut self, groups: &[GroupId]) {
        for id in groups {
            if self.snapshot.groups[id].solo.steadiness == Steadiness::Tied {
                self.forget(*id);
            }
            self.snapshot.groups.entry(*id).and_modify(|group| group.solo.recheck());
        }
    }

    /// Brings the model's idea of these groups' sizes, CPUs and spins up to date.
    pub fn introduce(&mut self, groups: &[GroupId]) {
        for id in groups {
            let (group, spin) = (&self.snapshot.groups[id], self.spin(id));
            self.forecast.model.set_group(*id, group.cpus(), &group.allowed);
            self.forecast.model.expect_spin(*id, spin);
        }
    }

    pub fn speed(&self, id: &GroupId, output: f64, way: Way) -> Speed {
        let group = &self.snapshot.groups[id];
        Speed(
            output
                / match self.shows_work(id, way) {
                    true => group.cpus().0 * group.own_share(),
                    false => group.output_alone(&self.snapshot.settings),
                },
        )
    }

    pub fn member(&self, id: &GroupId, speed: Speed) -> Member {
        Member {
            solo: self.snapshot.groups[id].cpus(),
            speed,
            weight: self.snapshot.groups[id].stake,
        }
    }

    pub fn terms(&self, slot: &[GroupId], speeds: &[Speed]) -> SlotTerms {
        let mut terms =
            SlotTerms::of(slot.iter().zip(speeds).map(|(id, &speed)| self.member(id, speed)));
        // The thesis values CPU time by the slots that it retires, and not against running alone.
        if self.snapshot.settings.meter == Meter::Retiring {
            // A group that stalls when alone has never been counted.
            let usual = || {
                let all: Vec<f64> =
                    self.snapshot.groups.values().filter_map(|g| g.solo.retiring()).collect();
                if all.is_empty() { 1.0 } else { all.iter().sum::<f64>() / all.len() as f64 }
            };
            let retired = |(id, speed): (&GroupId, &Speed)| {
                let group = &self.snapshot.groups[id];
                group.cpus().0 * speed.0 * group.solo.retiring().unwrap_or_else(usual)
            };
            terms.useful = Cpus(slot.iter().zip(speeds).map(retired).sum::<f64>().max(1e-3));
        }
        terms
    }

    /// Whether the meter sees what neighbours do to a group's caches.
    pub fn sees_caches(&self, id: &GroupId) -> bool {
        self.snapshot.groups[id].counts()
            || self.snapshot.machine.counters
                && matches!(self.snapshot.settings.meter, Meter::Auto | Meter::Retiring)
    }

    /// The merit that no partition can pass, where there is one: every CPU at solo efficiency.
    /// A job that counts its own work, or its retired slots, may have been evaluated in bad company
    /// and do better. So may one that is calmed, since it spins when alone.
    pub fn ceiling(&self, contenders: &[GroupId]) -> Option<f64> {
        let by_time =
            !self.has_energy() || self.snapshot.settings.objective == Objective::Throughput;
        (by_time
            && self.snapshot.settings.meter != Meter::Retiring
            && !contenders
                .iter()
                .map(|id| &self.snapshot.groups[id])
                .any(|it| it.counts() || it.is_calmable()))
        .then_some(self.snapshot.machine.capacity.0)
    }

    /// Whether these groups, calmed, have been seen to spend nearly all of the machine on their own code.
    /// Unless a meter sees more than waiting, no other partition of them could then be shown to be better.
    pub fn wastes_nothing(&self, slot: &[GroupId]) -> bool {
        let is_shown = |id| self.shows_work(id, Way::Calm) || !self.needs_reference(id);
        let record =
            self.calmed.get(slot).filter(|_| slot.iter().all(is_shown) && !self.has_energy());
        let own = record.map_or(0.0, |record| record.outputs.iter().map(|it| it.mean).sum());
        own >= NEARLY_ALL * self.snapshot.machine.capacity.0
            && !slot.iter().any(|id| self.sees_caches(id))
    }

    /// Cuts a hope down to what is possible. A wide job that fills the machine alone has nothing
    /// to gain from company, so that is not tried.
    fn hope(&self, slot: &[GroupId], way: Way, terms: &SlotTerms, hope: f64) -> f64 {
        let is_bound =
            way == Way::Plain && slot.iter().any(|id| self.snapshot.groups[id].is_calmable());
        let most = self.ceiling(slot).or(is_bound.then_some(self.snapshot.machine.capacity.0));
        let most = most.map_or(f64::INFINITY, |most| most.min(terms.demand.0));
        hope.min(most / terms.useful.0 - 1.0).clamp(0.0, 1.0)
    }

    pub fn has_energy(&self) -> bool {
        self.forecast.power.weight > 0.0
    }

    /// Whether calming would change anything for this slot. The thesis's search knows nothing of it.
    fn can_calm(&self, slot: &[GroupId]) -> bool {
        let Snapshot { groups, machine, settings, .. } = &self.snapshot;
        let is_crowded = || {
            let outside = self.outside.background.mean;
            self.snapshot.cpus(slot).0 + outside > machine.capacity.0 + 2.0 * ONSET
                || !self.snapshot.fits(slot)
        };
        settings.search == SearchMode::Auto
            && slot.iter().any(|id| groups[id].is_calmable())
            && is_crowded()
    }

    /// The way in which a slot is to run. A group that runs alone is its own reference, and is not compared.
    pub fn way(&self, slot: &[GroupId]) -> Way {
        let useful = |way| self.estimate_in(slot, way).map_or(0.0, |it| it.terms.useful.0);
        let is_worse =
            || useful(Way::Calm) * (1.0 + self.snapshot.settings.min_gain) < useful(Way::Plain);
        if self.can_calm(slot) && (slot.len() == 1 || !is_worse()) { Way::Calm } else { Way::Plain }
    }

    /// How a slot runs in its way. `None` until every member has been introduced.
    pub fn estimate(&self, slot: &[GroupId]) -> Option<Estimate> {
        self.estimate_in(slot, self.way(slot))
    }

    fn predict(&self, slot: &[GroupId], way: Way) -> Option<Vec<Speed>> {
        let mut speeds =
            self.forecast.model.predictor(slot)?.speeds(&Vec::from_iter(0..slot.len()));
        if way == Way::Calm {
            let groups = &self.snapshot.groups;
            let demands = slot.iter().map(|id| (&groups[id].allowed, groups[id].cpus()));
            let demand = Demand::new(&self.snapshot.machine, demands);
            for (id, speed) in
                slot.iter().zip(&mut speeds).filter(|(id, _)| groups[id].is_calmable())
            {
                let usual = self.record(id).and_then(|record| record.calm).unwrap_or(CALM_SPEED);
                *speed = Speed(usual / demand.load(&groups[id].allowed));
            }
        }
        Some(speeds)
    }

    pub fn estimate_in(&self, slot: &[GroupId], asked: Way) -> Option<Estimate> {
        let way = asked.in_company(slot);
        let typical = self.has_energy().then_some(Watts(self.forecast.power.mean));
        let Some(record) = self.records(way).get(slot) else {
            let speeds = self.predict(slot, way)?;
            let (terms, noise) = (self.terms(slot, &speeds), self.forecast.error());
            return Some(Estimate {
                hope: self.hope(slot, way, &terms, noise * (SURE + 1.0)),
                speeds,
                terms,
                noise,
                windows: 0,
                cpus: None,
                power: typical,
                assumed: way == Way::Plain && self.assumes_spin(slot),
                doubt: 0.0,
                way: asked,
            });
        };
        let outputs = slot.iter().zip(&record.outputs);
        let mut speeds = Vec::from_iter(outputs.map(|(id, out)| self.speed(id, out.mean, way)));
        // Teams are calmed as soon as they are seen, so the first window may show only how they start.
        let is_first = way == Way::Calm && record.useful.weight < LEAST_WINDOWS.into();
        let predicted = is_first.then(|| self.predict(slot, way)).flatten();
        for (speed, predicted) in speeds.iter_mut().zip(predicted.into_iter().flatten()) {
            speed.0 = speed.0.midpoint(predicted.0);
        }
        let terms = self.terms(slot, &speeds);
        let least = if is_first { SWING / SURE } else { NOISE / (slot.len() as f64).sqrt() };
        let least = least * terms.useful.0;
        let noise = record.useful.error(least) / terms.useful.0.max(1e-3);
        let is_guessed = |id: &&GroupId| {
            self.shows_work(id, way)
                && self.snapshot.machine.profiles
                && self.snapshot.groups[id].solo.cpus().is_none()
        };
        let guessed = self.snapshot.cpus(&Vec::from_iter(slot.iter().filter(is_guessed).copied()));
        Some(Estimate {
            noise,
            hope: self.hope(slot, way, &terms, noise * SURE),
            doubt: (1.0 / OWN_SHARE - 1.0) * guessed.0 / self.snapshot.cpus(slot).0,
            way: asked,
            speeds,
            terms,
            // The first window of its evaluation only set the reference, but it did run alone.
            windows: record.windows + u32::from(slot.len() == 1),
            cpus: Some(Cpus(record.cpus.mean)),
            power: (record.watts.weight > 0.0).then_some(Watts(record.watts.mean)).or(typical),
            assumed: record.assumed,
        })
    }
}
