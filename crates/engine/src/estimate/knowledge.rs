//! All that is known about the groups, and the answer to "how would this slot run?".

use std::time::Duration;

use partitioner::{Member, SlotTerms};
use types::{Cpus, GroupId, Speed, Watts};

use super::account::Account;
use super::average::Average;
use super::forecast::Forecast;
use super::ledger::Ledger;
use super::lessons::Lessons;
use super::outside::Outside;
use crate::groups::scene::Scene;
use crate::groups::solo::{Solo, Steadiness};
use crate::input::settings::{Meter, Objective};
use crate::input::tuning::{NOISE, PRIOR_SPIN, SURE};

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
}

#[derive(Debug)]
pub(crate) struct Knowledge {
    pub scene: Scene,
    pub ledger: Ledger,
    pub forecast: Forecast,
    pub outside: Outside,
    pub account: Account,
    pub lessons: Lessons,
    /// Something known has stopped being true. The study clears this.
    pub changed: bool,
    /// Measured windows that were not fit to learn from.
    pub discarded: u64,
}

impl Knowledge {
    pub fn new(scene: Scene) -> Self {
        let (forecast, (ledger, outside, account, lessons)) =
            (Forecast::new(&scene.machine), Default::default());
        Self { scene, ledger, forecast, outside, account, lessons, changed: false, discarded: 0 }
    }

    /// Forgets how a group ran in company.
    pub fn forget(&mut self, id: GroupId) {
        self.ledger.forget(id);
        self.forecast.model.forget(id);
        self.changed = true;
    }

    /// Forgets how a group ran at all.
    pub fn reset(&mut self, id: GroupId) {
        self.forget(id);
        if let Some(group) = self.scene.groups.get_mut(&id) {
            group.solo = Solo::default();
        }
    }

    pub fn forget_all(&mut self) {
        self.scene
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
        self.scene.groups.values_mut().for_each(|group| group.solo = Solo::default());
    }

    /// Takes in that a group has ended, and keeps what it taught about its program.
    pub fn part_with(&mut self, now: Duration, id: GroupId) {
        self.forget(id);
        let Some(group) = self.scene.groups.remove(&id) else { return };
        match (self.account.lesson(&id, &group), group.program) {
            (Some(lesson), _) => self.lessons.add(lesson),
            (None, Some(program)) => self.lessons.doubt(group.spec.user, program, group.cpus().0),
            (None, None) => {}
        }
        self.account.leave(now, id);
    }

    pub fn unevaluated(&self, groups: &[GroupId]) -> Vec<GroupId> {
        groups.iter().filter(|id| !self.scene.groups[id].is_evaluated()).copied().collect()
    }

    /// Whether even company that leaves it CPUs enough shows in its score.
    pub fn feels_company(&self, id: &GroupId) -> bool {
        self.sees_caches(id)
            || self.has_energy() && self.scene.settings.objective == Objective::Efficiency
    }

    /// Whether its speed can be told only against its own behaviour alone. One thread cannot wait
    /// for itself, so unless its meter sees caches, its CPU time says all that can be known.
    pub fn needs_reference(&self, id: &GroupId) -> bool {
        let group = &self.scene.groups[id];
        group.is_wide() || group.solo.cpus().is_some() || self.feels_company(id)
    }

    pub fn lacks_reference(&self, id: &GroupId) -> bool {
        self.needs_reference(id) && !self.scene.groups[id].is_evaluated()
    }

    /// Whether no meter can tell its work from its waiting.
    pub fn is_blind_to(&self, id: &GroupId) -> bool {
        let (group, Scene { settings, machine, .. }) = (&self.scene.groups[id], &self.scene);
        match group.solo.cpus() {
            Some(_) => group.meter(settings) == Meter::Proc,
            None => !machine.profiles && settings.meter != Meter::Cpu && !group.counts(),
        }
    }

    /// The spin that earlier groups of its program showed at its width.
    pub fn remembered(&self, id: &GroupId) -> Option<f64> {
        let group = &self.scene.groups[id];
        self.lessons.spin(group.spec.user, group.program?, group.cpus().0)
    }

    /// How badly a group is expected to share CPUs. Where no trial could correct a wrong guess, only
    /// one that fills its CPUs is taken to spin, since its turns waste nothing.
    pub fn spin(&self, id: &GroupId) -> f64 {
        let group = &self.scene.groups[id];
        match self.is_blind_to(id) {
            _ if !group.is_wide() || group.solo.steadiness == Steadiness::Tied => 0.0,
            true if group.fills_its_cpus(&self.scene.machine) => PRIOR_SPIN,
            true => 0.0,
            false => self.account.spin(id).or_else(|| self.remembered(id)).unwrap_or(PRIOR_SPIN),
        }
    }

    /// Whether some member is taken to spin, for want of a meter.
    pub fn assumes_spin(&self, slot: &[GroupId]) -> bool {
        slot.iter().any(|id| self.is_blind_to(id) && self.spin(id) > 0.0)
    }

    pub fn recheck(&mut self, groups: &[GroupId]) {
        for id in groups {
            if self.scene.groups[id].solo.steadiness == Steadiness::Tied {
                self.forget(*id);
            }
            self.scene.groups.entry(*id).and_modify(|group| group.solo.recheck());
        }
    }

    /// Brings the model's idea of these groups' sizes, CPUs and spins up to date.
    pub fn introduce(&mut self, groups: &[GroupId]) {
        for id in groups {
            let (group, spin) = (&self.scene.groups[id], self.spin(id));
            self.forecast.model.set_group(*id, group.cpus(), &group.allowed);
            self.forecast.model.expect_spin(*id, spin);
        }
    }

    pub fn speed(&self, id: &GroupId, output: f64) -> Speed {
        Speed(output / self.scene.groups[id].output_alone(&self.scene.settings))
    }

    pub fn member(&self, id: &GroupId, speed: Speed) -> Member {
        Member { solo: self.scene.groups[id].cpus(), speed, weight: self.scene.groups[id].stake }
    }

    pub fn terms(&self, slot: &[GroupId], speeds: &[Speed]) -> SlotTerms {
        let mut terms =
            SlotTerms::of(slot.iter().zip(speeds).map(|(id, &speed)| self.member(id, speed)));
        // The thesis values CPU time by the slots that it retires, and not against running alone.
        if self.scene.settings.meter == Meter::Retiring {
            // A group that stalls when alone has never been counted.
            let usual = || {
                let all: Vec<f64> =
                    self.scene.groups.values().filter_map(|g| g.solo.retiring()).collect();
                if all.is_empty() { 1.0 } else { all.iter().sum::<f64>() / all.len() as f64 }
            };
            let retired = |(id, speed): (&GroupId, &Speed)| {
                let group = &self.scene.groups[id];
                group.cpus().0 * speed.0 * group.solo.retiring().unwrap_or_else(usual)
            };
            terms.useful = Cpus(slot.iter().zip(speeds).map(retired).sum::<f64>().max(1e-3));
        }
        terms
    }

    /// Whether the meter sees what neighbours do to a group's caches.
    pub fn sees_caches(&self, id: &GroupId) -> bool {
        self.scene.groups[id].counts()
            || self.scene.machine.counters
                && matches!(self.scene.settings.meter, Meter::Auto | Meter::Retiring)
    }

    /// The merit that no partition can pass, where there is one: every CPU at solo efficiency.
    /// A job that counts its own work, or its retired slots, may have been evaluated in bad company
    /// and do better.
    pub fn ceiling(&self, rota: &[GroupId]) -> Option<f64> {
        let by_time = !self.has_energy() || self.scene.settings.objective == Objective::Throughput;
        (by_time
            && self.scene.settings.meter != Meter::Retiring
            && !rota.iter().any(|id| self.scene.groups[id].counts()))
        .then_some(self.scene.machine.capacity.0)
    }

    /// Cuts a hope down to what is possible. A wide job that fills the machine alone has nothing
    /// to gain from company, so that is not tried.
    fn hope(&self, slot: &[GroupId], terms: &SlotTerms, hope: f64) -> f64 {
        let most = self.ceiling(slot).map_or(f64::INFINITY, |most| most.min(terms.demand.0));
        hope.min(most / terms.useful.0 - 1.0).clamp(0.0, 1.0)
    }

    pub fn has_energy(&self) -> bool {
        self.forecast.power.weight > 0.0
    }

    /// `None` until every member has been introduced.
    pub fn estimate(&self, slot: &[GroupId]) -> Option<Estimate> {
        let typical = self.has_energy().then_some(Watts(self.forecast.power.mean));
        let Some(record) = self.ledger.get(slot) else {
            let speeds =
                self.forecast.model.predictor(slot)?.speeds(&(0..slot.len()).collect::<Vec<_>>());
            let (terms, noise) = (self.terms(slot, &speeds), self.forecast.error());
            let (windows, cpus, assumed) = (0, None, self.assumes_spin(slot));
            let (hope, power) = (self.hope(slot, &terms, noise * (SURE + 1.0)), typical);
            return Some(Estimate { speeds, terms, noise, windows, cpus, power, assumed, hope });
        };
        let speeds: Vec<Speed> =
            slot.iter().zip(&record.outputs).map(|(id, out)| self.speed(id, out.mean)).collect();
        let terms = self.terms(slot, &speeds);
        let least = NOISE * terms.useful.0 / (slot.len() as f64).sqrt();
        let noise = record.useful.error(least) / terms.useful.0.max(1e-3);
        Some(Estimate {
            noise,
            hope: self.hope(slot, &terms, noise * SURE),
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
