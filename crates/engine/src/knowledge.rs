//! Turns measured windows into knowledge (solo references, the ledger, the model), notices when
//! that knowledge stops being true, and answers "how would this slot run?".

use std::collections::BTreeMap;
use std::time::Duration;

use partitioner::{Member, Model, SlotTerms};

use crate::cycle::{Purpose, Window};
use crate::group::Group;
use crate::ledger::{Average, Ledger};
use crate::solo::{Solo, Trust};
use crate::{Cpus, GroupId, Machine, Meter, Objective, Sample, Settings, Speed, Watts};

/// Windows that a slot's averages remember.
const MEMORY: f64 = 16.0;
/// The model gets a slot's first few windows. More would crowd out the rarely seen slots.
const MODEL_WINDOWS: u32 = 4;
/// One window of one group is never taken to be more exact than this.
const LEAST_NOISE: f64 = 0.04;
/// How wrong the model is taken to be, before and however long after it has been checked.
const FIRST_MODEL_ERROR: f64 = 0.08;
const MOST_MODEL_ERROR: f64 = 0.15;
/// Standard errors by which a slot is hoped to beat its estimate.
const HOPE_UNTRIED: f64 = 3.0;
const HOPE_TRIED: f64 = 2.0;
/// The least of its CPU time that an unsteady job is assumed to use well in a crowd.
const UNSTEADY_WORK: f64 = 0.88;
/// The part of its time that a group may wait for a CPU, and still count as running alone.
const FITTING_WAIT: f64 = 0.25;
/// The part of the machine that is left after switches and the daemon.
const REACHABLE: f64 = 0.985;
/// A window is a surprise if a speed is off by this part, and by this many useful CPUs.
const SURPRISE: f64 = 0.35;
const SURPRISE_CPUS: f64 = 0.15;
/// Seconds, for each thread on a CPU, after which Linux has shared that CPU about evenly.
const FAIR_AFTER: f64 = 0.012;
/// Outside load has changed if it moved by this many CPUs, and by this part of the machine.
const DISTURBANCE_CPUS: f64 = 0.35;
const DISTURBANCE_SHARE: f64 = 0.05;
/// The kernel reports each CPU's idle time in steps of this many seconds.
const IDLE_TICK: f64 = 0.01;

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
    pub settings: Settings,
    pub machine: Machine,
    pub groups: BTreeMap<GroupId, Group>,
    pub ledger: Ledger,
    pub model: Model,
    /// CPU time of unregistered processes, and steal time.
    pub outside: Option<Cpus>,
    /// Something known has stopped being true. The study clears this.
    pub changed: bool,
    pub discarded: u64,
    /// The most that a switch has lately come after its time.
    pub lateness: Duration,
    /// What a slot that has never run is taken to draw.
    power: Average,
    /// The mean square of the model's errors on slots that it had not seen.
    model_error: f64,
    /// Mean squares of the error in one group's speed: in a new slot, and in a repeated one.
    misses: Average,
    noise: Average,
    /// The mean square of changes in outside load. Load that always swings is part of the machine.
    swing: f64,
    /// Load that no rota group could push aside even when alone.
    background: Average,
}

impl Knowledge {
    pub fn new(settings: Settings, machine: Machine) -> Self {
        let mut model = Model::new(machine.cpus.len());
        model.set_capacity(machine.cpus.len(), machine.capacity);
        Self {
            settings,
            machine,
            model,
            groups: BTreeMap::new(),
            ledger: Ledger::default(),
            outside: None,
            changed: false,
            discarded: 0,
            lateness: Duration::ZERO,
            power: Average::default(),
            model_error: FIRST_MODEL_ERROR.powi(2),
            swing: 0.0,
            misses: Average::default(),
            noise: Average::default(),
            background: Average::default(),
        }
    }

    /// Forgets how a group ran in company.
    pub fn forget(&mut self, id: GroupId) {
        self.ledger.forget(id);
        self.model.forget(id);
        self.changed = true;
    }

    /// Forgets how a group ran at all.
    pub fn reset(&mut self, id: GroupId) {
        self.forget(id);
        if let Some(group) = self.groups.get_mut(&id) {
            group.solo = Solo::default();
        }
    }

    fn forget_all(&mut self) {
        self.groups.keys().copied().collect::<Vec<_>>().into_iter().for_each(|id| self.forget(id));
        self.background = Average::default();
    }

    pub fn reset_all(&mut self) {
        self.forget_all();
        self.groups.values_mut().for_each(|group| group.solo = Solo::default());
    }

    pub fn unevaluated(&self, groups: &[GroupId]) -> Vec<GroupId> {
        groups.iter().filter(|id| !self.groups[id].is_evaluated()).copied().collect()
    }

    /// The longest that a pause of any of these groups may be planned for.
    pub fn pause_budget(&self, groups: &[GroupId]) -> Duration {
        let each =
            groups.iter().map(|id| self.groups[id].pause_budget(&self.settings, self.lateness));
        each.min().unwrap_or(Duration::MAX)
    }

    pub fn recheck(&mut self, groups: &[GroupId]) {
        for id in groups {
            if self.groups[id].solo.trust == Trust::Tied {
                self.forget(*id);
            }
            self.groups.entry(*id).and_modify(|group| group.solo.recheck());
        }
    }

    /// Learns from a window that ran as planned and was measured in full.
    pub fn absorb(&mut self, now: Duration, window: &Window, sample: &Sample) {
        let (slot, seconds) = (&window.running, sample.length.as_secs_f64());
        let complete = |id| {
            let reading = sample.groups.get(id);
            reading.is_some_and(|reading| reading.progress.is_some() || !self.groups[id].counts())
        };
        if !slot.iter().all(complete) {
            return;
        }
        let used: f64 = slot.iter().map(|id| sample.groups[id].cpu.as_secs_f64()).sum();
        let outside = sample.busy.map(|busy| (busy.as_secs_f64() - used).max(0.0) / seconds);
        if outside.is_some_and(|outside| self.disturbed(slot, outside, seconds)) {
            self.discarded += 1;
            return;
        }
        if window.purpose == Purpose::Evaluate && slot.len() > 1 && !self.did_fit(slot, sample) {
            self.discarded += 1;
            return;
        }
        let alone = window.purpose == Purpose::Evaluate || slot.len() == 1;
        // In a crowd of slots the pause limit makes turns too short to judge a job's phase by.
        let longest = self.settings.tau.min(self.pause_budget(slot));
        if alone && (window.purpose == Purpose::Evaluate || sample.length >= longest / 4) {
            self.background.add(outside.unwrap_or(0.0), MEMORY);
            let cpus = self.machine.cpus.len();
            let left = (cpus as f64 - self.background.mean).max(0.5);
            self.model.set_capacity(cpus, Cpus(left.min(self.machine.capacity.0)));
            let doubts = slot.iter().filter(|&&id| !self.learn_alone(id, window.purpose, sample));
            if doubts.count() > 0 {
                return;
            }
        }
        let Some((outputs, assumed)) = self.outputs(slot, sample, alone) else { return };
        let checking = !alone && window.purpose == Purpose::Enforce;
        if checking && self.all_had_turns(slot, seconds) && self.has_changed_phase(slot, &outputs) {
            return;
        }
        let speeds: Vec<Speed> =
            slot.iter().zip(&outputs).map(|(id, &output)| self.speed(id, output)).collect();
        let useful = self.terms(slot, &speeds).useful.0;
        self.teach_model(slot, &speeds, useful);

        let memory = if self.settings.measure { f64::INFINITY } else { MEMORY };
        let record = self.ledger.entry(slot);
        record.outputs.iter_mut().zip(outputs).for_each(|(mean, now)| mean.add(now, memory));
        record.cpus.add(used / seconds, memory);
        record.useful.add(useful, memory);
        record.outside.add(outside.unwrap_or(0.0), memory);
        if let Some(energy) = sample.energy.filter(|energy| energy.0 > 0.0) {
            record.watts.add(energy.0 / seconds, memory);
            self.power.add(energy.0 / seconds, MEMORY);
        }
        (record.assumed, record.measured_at) = (assumed, now);
        record.windows += 1;
    }

    /// Outside load depends on who runs, so it is compared with the same slot's earlier windows.
    /// One odd window is discarded. Two in a row mean that the machine has changed.
    fn disturbed(&mut self, slot: &[GroupId], outside: f64, seconds: f64) -> bool {
        let Some(usual) = self.ledger.get(slot).map(|record| record.outside) else { return false };
        let rounding = 2.0 * IDLE_TICK * (self.machine.cpus.len() as f64).sqrt() / seconds;
        let limit = DISTURBANCE_CPUS.max(DISTURBANCE_SHARE * self.machine.capacity.0).max(rounding);
        let change = outside - usual.mean;
        let odd = change.abs() > limit.max(2.0 * self.swing.sqrt());
        self.swing += (change * change - self.swing) / MEMORY;
        let again = std::mem::replace(&mut self.ledger.entry(slot).disturbed, odd);
        if odd && again {
            self.forget_all();
        }
        odd
    }

    /// Groups are packed by an estimate of their demand. If they then wait for CPUs, it was wrong.
    fn did_fit(&mut self, slot: &[GroupId], sample: &Sample) -> bool {
        let mut fitted = true;
        for id in slot {
            let reading = &sample.groups[id];
            if reading
                .wait
                .is_some_and(|wait| wait > reading.cpu.max(sample.length).mul_f64(FITTING_WAIT))
            {
                self.groups.entry(*id).and_modify(|group| group.solo.unpackable = true);
                fitted = false;
            }
        }
        fitted
    }

    /// Returns whether the window is fit to record.
    fn learn_alone(&mut self, id: GroupId, purpose: Purpose, sample: &Sample) -> bool {
        let (reading, seconds) = (&sample.groups[&id], sample.length.as_secs_f64());
        let Some(group) = self.groups.get_mut(&id) else { return false };
        if group.solo.trust == Trust::Tied {
            return true;
        }
        let agrees = group.solo.agrees(reading, seconds);
        let settled = group.solo.trust == Trust::Firm && purpose != Purpose::Evaluate;
        group.surprises = if agrees || !settled { 0 } else { group.surprises + 1 };
        if group.surprises == 1 {
            return false;
        }
        group.surprises = 0;
        let new_phase = group.solo.was_firm && !agrees;
        let mut holds = group.solo.learn(reading, seconds, agrees);
        let cpus = group.cpus();
        let stalled = cpus.0 < self.settings.min_cpus;
        if new_phase && !stalled {
            // Its figures under plain Linux belong to the phase that has just ended.
            (group.demand, group.usage) = (Some(cpus), Cpus(0.0));
        } else if group.is_evaluated() && (stalled || cpus.0 < group.usage.0 / 2.0) {
            // If it has merely gone idle, the next window of plain Linux will show that.
            group.solo = Solo::tied(group.demand.unwrap_or(group.usage));
            holds = false;
        }
        if !holds {
            self.forget(id);
        }
        holds
    }

    /// Each member's work per second, and whether any of those figures is assumed.
    fn outputs(&self, slot: &[GroupId], sample: &Sample, alone: bool) -> Option<(Vec<f64>, bool)> {
        let mut assumed = false;
        let output = |id| {
            let group = self.groups.get(id).filter(|group| group.is_evaluated())?;
            let meter = match group.meter(&self.settings) {
                // Alone, it waits no more than its reference does.
                Meter::Profile if alone => Meter::Cpu,
                meter => meter,
            };
            let suspect = meter == Meter::Proc && !alone && group.fills_its_cpus(&self.machine);
            assumed |= suspect;
            let output = group.solo.output_of(
                meter,
                self.settings.meter == Meter::Auto,
                &sample.groups[id],
                sample.length.as_secs_f64(),
            )?;
            // Without perf, a job that loses part of its CPU time is assumed to waste the same part
            // of the rest. One that perf finds merely unsteady is more likely a compile than a
            // barrier job, and takes turns only where that costs next to nothing.
            let least =
                if self.machine.profiles && !group.is_opaque() { UNSTEADY_WORK } else { 0.0 };
            Some(output * if suspect { (output / group.cpus().0).clamp(least, 1.0) } else { 1.0 })
        };
        let outputs = slot.iter().map(output).collect::<Option<_>>()?;
        Some((outputs, assumed))
    }

    /// Whether Linux went round all the slot's threads several times. If not, what each group got
    /// in the window is chance.
    fn all_had_turns(&self, slot: &[GroupId], seconds: f64) -> bool {
        let threads: f64 = slot.iter().map(|id| self.groups[id].demand.unwrap_or_default().0).sum();
        threads / self.machine.capacity.0 * FAIR_AFTER <= seconds
    }

    /// Whether this is the third window in a row that is unlike the slot's past. Fewer are
    /// recorded like any other: barrier jobs under plain Linux swing between good and bad spells.
    fn has_changed_phase(&mut self, slot: &[GroupId], outputs: &[f64]) -> bool {
        let Some(record) = self.ledger.get(slot) else { return false };
        let mut changed = Vec::new();
        for ((id, usual), output) in slot.iter().zip(&record.outputs).zip(outputs) {
            let Some(group) = self.groups.get_mut(id) else { continue };
            let one_cpu = group.solo.output(group.meter(&self.settings)) / group.cpus().0;
            let least = SURPRISE_CPUS * one_cpu * (2.0 / slot.len() as f64).min(1.0);
            // The run of surprises has itself widened the spread, so only its first must beat that.
            let spread = if group.surprises == 0 { 3.0 * usual.variance.sqrt() } else { 0.0 };
            let limit = (SURPRISE * usual.mean).max(spread).max(least);
            let odd = usual.weight >= 3.0 && (output - usual.mean).abs() > limit;
            group.surprises = if odd { group.surprises + 1 } else { 0 };
            if group.surprises >= 3 {
                group.surprises = 0;
                changed.push(*id);
            }
        }
        self.recheck(&changed);
        changed.iter().for_each(|&id| self.forget(id));
        !changed.is_empty()
    }

    fn teach_model(&mut self, slot: &[GroupId], speeds: &[Speed], useful: f64) {
        let windows = self.ledger.windows(slot);
        if windows >= MODEL_WINDOWS {
            return;
        }
        self.introduce(slot);
        // A crowded slot is erratic, and no guide to the errors in the others.
        if slot.len() > 1
            && let Some(expected) = self.estimate(slot)
            && expected.terms.demand.0 < 1.5 * self.machine.capacity.0
        {
            let errors = speeds.iter().zip(&expected.speeds).map(|(a, b)| (a.0 - b.0).powi(2));
            let square = errors.sum::<f64>() / slot.len() as f64;
            if windows == 0 {
                let error = (useful / expected.terms.useful.0).ln().abs().min(MOST_MODEL_ERROR);
                self.model_error += (error * error - self.model_error) / 8.0;
                self.misses.add(square, 2.0 * MEMORY);
            } else {
                self.noise.add(square * f64::from(windows) / f64::from(windows + 1), 2.0 * MEMORY);
            }
        }
        self.model.observe(&slot.iter().copied().zip(speeds.iter().copied()).collect::<Vec<_>>());
    }

    /// Brings the model's idea of these groups' sizes and CPUs up to date.
    pub fn introduce(&mut self, groups: &[GroupId]) {
        for id in groups {
            self.model.set_group(*id, self.groups[id].cpus(), &self.groups[id].allowed);
        }
    }

    fn speed(&self, id: &GroupId, output: f64) -> Speed {
        let group = &self.groups[id];
        Speed(output / group.solo.output(group.meter(&self.settings)))
    }

    pub fn member(&self, id: &GroupId, speed: Speed) -> Member {
        Member { solo: self.groups[id].cpus(), speed, weight: self.groups[id].claim }
    }

    fn terms(&self, slot: &[GroupId], speeds: &[Speed]) -> SlotTerms {
        let mut terms =
            SlotTerms::of(slot.iter().zip(speeds).map(|(id, &speed)| self.member(id, speed)));
        // The thesis values CPU time by the slots that it retires, and not against running alone.
        if self.settings.meter == Meter::Retiring {
            // A group that stalls when alone has never been counted.
            let usual = || {
                let all: Vec<f64> =
                    self.groups.values().filter_map(|g| g.solo.retiring()).collect();
                if all.is_empty() { 1.0 } else { all.iter().sum::<f64>() / all.len() as f64 }
            };
            let retired = |(id, speed): (&GroupId, &Speed)| {
                let group = &self.groups[id];
                group.cpus().0 * speed.0 * group.solo.retiring().unwrap_or_else(usual)
            };
            terms.useful = Cpus(slot.iter().zip(speeds).map(retired).sum::<f64>().max(1e-3));
        }
        terms
    }

    /// Whether the meter sees what neighbours do to a group's caches.
    pub fn sees_caches(&self, id: &GroupId) -> bool {
        self.groups[id].counts()
            || self.machine.counters && matches!(self.settings.meter, Meter::Auto | Meter::Retiring)
    }

    /// Whether groups' speeds in new company still surprise the model by more than noise would.
    pub fn has_more_to_learn(&self) -> bool {
        self.misses.mean > self.noise.mean.max(LEAST_NOISE * LEAST_NOISE)
    }

    /// What these groups use alone, in sum.
    pub fn cpus(&self, slot: &[GroupId]) -> Cpus {
        Cpus(slot.iter().map(|id| self.groups[id].cpus().0).sum())
    }

    /// The merit that no partition can pass, where there is one: every CPU at solo efficiency.
    /// A job that counts its own work, or its retired slots, may have been evaluated in bad company
    /// and do better.
    pub fn ceiling(&self, rota: &[GroupId]) -> Option<f64> {
        let by_time = !self.has_energy() || self.settings.objective == Objective::Throughput;
        (by_time
            && self.settings.meter != Meter::Retiring
            && !rota.iter().any(|id| self.groups[id].counts()))
        .then_some(REACHABLE * self.machine.capacity.0)
    }

    /// Cuts a hope down to what is possible. A wide job that fills the machine alone has nothing
    /// to gain from company, so that is not tried.
    fn hope(&self, slot: &[GroupId], terms: &SlotTerms, hope: f64) -> f64 {
        let most = self.ceiling(slot).map_or(f64::INFINITY, |most| most.min(terms.demand.0));
        hope.min(most / terms.useful.0 - 1.0).clamp(0.0, 1.0)
    }

    pub fn has_energy(&self) -> bool {
        self.power.weight > 0.0
    }

    /// `None` until every member has been evaluated.
    pub fn estimate(&self, slot: &[GroupId]) -> Option<Estimate> {
        let typical = self.has_energy().then_some(Watts(self.power.mean));
        let Some(record) = self.ledger.get(slot) else {
            let speeds = self.model.predictor(slot)?.speeds(&(0..slot.len()).collect::<Vec<_>>());
            let (terms, noise) = (self.terms(slot, &speeds), self.model_error.sqrt());
            let (windows, cpus, assumed) = (0, None, false);
            let (hope, power) = (self.hope(slot, &terms, noise * HOPE_UNTRIED), typical);
            return Some(Estimate { speeds, terms, noise, windows, cpus, power, assumed, hope });
        };
        let speeds: Vec<Speed> =
            slot.iter().zip(&record.outputs).map(|(id, out)| self.speed(id, out.mean)).collect();
        let terms = self.terms(slot, &speeds);
        let least = LEAST_NOISE * terms.useful.0 / (slot.len() as f64).sqrt();
        let noise = record.useful.error(least) / terms.useful.0.max(1e-3);
        Some(Estimate {
            noise,
            hope: self.hope(slot, &terms, noise * HOPE_TRIED),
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
