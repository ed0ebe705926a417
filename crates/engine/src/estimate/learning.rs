//! Turns measured windows into knowledge, and notices when that knowledge stops being true.

use std::time::Duration;

use types::{Cpus, GroupId, Sample, Speed};

use super::knowledge::Knowledge;
use super::ledger::MEMORY;
use crate::groups::solo::{Solo, Steadiness};
use crate::input::settings::Meter;
use crate::timetable::table::{Purpose, Window};

/// A reading over less time than this says nothing.
pub(crate) const SHORTEST_READING: Duration = Duration::from_micros(2500);
/// The model gets a slot's first few windows. More would crowd out the rarely seen slots.
const MODEL_WINDOWS: u32 = 4;
/// The least of its CPU time that an unsteady job is assumed to use well in a crowd.
const UNSTEADY_WORK: f64 = 0.88;
/// The part of its time that a group may wait for a CPU, and still count as running alone.
const FITTING_WAIT: f64 = 0.25;
/// A window is a surprise if a speed is off by this part, and by this many useful CPUs.
const SURPRISE: f64 = 0.35;
const SURPRISE_CPUS: f64 = 0.15;
/// Seconds, for each thread on a CPU, after which Linux has shared that CPU about evenly.
const FAIR_AFTER: f64 = 0.012;

/// Takes in what any window says about each group that ran, and about outside load. `plain` says
/// that no group was paused.
pub(crate) fn observe(
    known: &mut Knowledge,
    now: Duration,
    rota: &[GroupId],
    sample: &Sample,
    plain: bool,
) {
    let busy_groups = sample.groups.values().filter(|reading| !reading.cpu.is_zero()).count();
    let crowding = busy_groups as f64 / known.scene.machine.capacity.0;
    for (id, reading) in &sample.groups {
        let Some(group) = known.scene.groups.get_mut(id) else { continue };
        let in_rota = rota.binary_search(id).is_ok();
        // A newcomer's reading covers only the part of the window that it was here for.
        let here = group.arrived.take().map_or(sample.length, |at| sample.length.min(now - at));
        if here >= SHORTEST_READING {
            group.observe(reading, here.as_secs_f64(), plain, in_rota, crowding);
        }
    }
    known.outside.observe(sample);
}

/// Learns from a window that ran as planned and was measured in full.
pub(crate) fn absorb(known: &mut Knowledge, now: Duration, window: &Window, sample: &Sample) {
    let (slot, seconds) = (&window.running, sample.length.as_secs_f64());
    let complete = |id| {
        let reading = sample.groups.get(id);
        reading
            .is_some_and(|reading| reading.progress.is_some() || !known.scene.groups[id].counts())
    };
    if !slot.iter().all(complete) {
        return;
    }
    let used: f64 = slot.iter().map(|id| sample.groups[id].cpu.as_secs_f64()).sum();
    // What runs on other CPUs is no load on the rota's.
    let is_apart = |id| known.scene.groups.get(id).is_some_and(|group| group.apart);
    let apart =
        sample.groups.iter().filter(|(id, _)| is_apart(*id)).map(|(_, reading)| reading.cpu);
    let busy = sample.busy.map(|busy| busy.saturating_sub(apart.sum()));
    let outside = busy.map(|busy| (busy.as_secs_f64() - used).max(0.0) / seconds);
    if outside.is_some_and(|outside| disturbed(known, slot, outside, seconds)) {
        known.discarded += 1;
        return;
    }
    if window.purpose == Purpose::Evaluate && slot.len() > 1 && !did_fit(known, slot, sample) {
        known.discarded += 1;
        return;
    }
    let alone = window.purpose == Purpose::Evaluate || slot.len() == 1;
    // In a crowd of slots the pause limit makes turns too short to judge a job's phase by.
    let longest = known.scene.settings.tau.min(known.scene.pause_budget(slot));
    if alone && (window.purpose == Purpose::Evaluate || sample.length >= longest / 4) {
        known.outside.background.add(outside.unwrap_or(0.0), MEMORY);
        let cpus = known.scene.machine.cpus.len();
        let left = (cpus as f64 - known.outside.background.mean).max(0.5);
        known.forecast.model.set_capacity(cpus, Cpus(left.min(known.scene.machine.capacity.0)));
        let doubts = slot.iter().filter(|&&id| !learn_alone(known, id, window.purpose, sample));
        if doubts.count() > 0 {
            return;
        }
    }
    let Some((outputs, assumed)) = outputs(known, slot, sample, alone) else { return };
    let checking = !alone && window.purpose == Purpose::Enforce;
    if checking && all_had_turns(known, slot, seconds) && has_changed_phase(known, slot, &outputs) {
        return;
    }
    let speeds: Vec<Speed> =
        slot.iter().zip(&outputs).map(|(id, &output)| known.speed(id, output)).collect();
    let useful = known.terms(slot, &speeds).useful.0;
    teach_model(known, slot, &speeds, useful);

    let memory = if known.scene.settings.measure { f64::INFINITY } else { MEMORY };
    let record = known.ledger.entry(slot);
    record.outputs.iter_mut().zip(outputs).for_each(|(mean, now)| mean.add(now, memory));
    record.cpus.add(used / seconds, memory);
    record.useful.add(useful, memory);
    record.outside.add(outside.unwrap_or(0.0), memory);
    if let Some(energy) = sample.energy.filter(|energy| energy.0 > 0.0) {
        record.watts.add(energy.0 / seconds, memory);
        known.forecast.power.add(energy.0 / seconds, MEMORY);
    }
    (record.assumed, record.measured_at) = (assumed, now);
    record.windows += 1;
}

/// Outside load depends on who runs, so it is compared with the same slot's earlier windows.
/// One odd window is discarded. Two in a row mean that the machine has changed.
fn disturbed(known: &mut Knowledge, slot: &[GroupId], outside: f64, seconds: f64) -> bool {
    let Some(usual) = known.ledger.get(slot).map(|record| record.outside) else { return false };
    let odd = known.outside.is_odd(&known.scene.machine, outside - usual.mean, seconds);
    let again = std::mem::replace(&mut known.ledger.entry(slot).disturbed, odd);
    if odd && again {
        known.forget_all();
    }
    odd
}

/// Groups are packed by an estimate of their demand. If they then wait for CPUs, it was wrong.
fn did_fit(known: &mut Knowledge, slot: &[GroupId], sample: &Sample) -> bool {
    let mut fitted = true;
    for id in slot {
        let reading = &sample.groups[id];
        if reading
            .wait
            .is_some_and(|wait| wait > reading.cpu.max(sample.length).mul_f64(FITTING_WAIT))
        {
            known.scene.groups.entry(*id).and_modify(|group| group.solo.unpackable = true);
            fitted = false;
        }
    }
    fitted
}

/// Returns whether the window is fit to record.
fn learn_alone(known: &mut Knowledge, id: GroupId, purpose: Purpose, sample: &Sample) -> bool {
    let (reading, seconds) = (&sample.groups[&id], sample.length.as_secs_f64());
    let Some(group) = known.scene.groups.get_mut(&id) else { return false };
    if group.solo.steadiness == Steadiness::Tied {
        return true;
    }
    let agrees = group.solo.agrees(reading, seconds);
    let settled = group.solo.steadiness == Steadiness::Firm && purpose != Purpose::Evaluate;
    group.surprises = if agrees || !settled { 0 } else { group.surprises + 1 };
    if group.surprises == 1 {
        return false;
    }
    group.surprises = 0;
    let new_phase = group.solo.was_firm && !agrees;
    let mut holds = group.solo.learn(reading, seconds, agrees);
    let cpus = group.cpus();
    let stalled = cpus.0 < known.scene.settings.min_cpus;
    if new_phase && !stalled {
        // Its figures under plain Linux belong to the phase that has just ended.
        (group.demand, group.usage) = (Some(cpus), Cpus(0.0));
    } else if group.is_evaluated() && (stalled || cpus.0 < group.usage.0 / 2.0) {
        // If it has merely gone idle, the next window of plain Linux will show that.
        group.solo = Solo::tied(group.demand.unwrap_or(group.usage));
        holds = false;
    }
    if !holds {
        known.forget(id);
    }
    holds
}

/// Each member's work per second, and whether any of those figures is assumed.
fn outputs(
    known: &Knowledge,
    slot: &[GroupId],
    sample: &Sample,
    alone: bool,
) -> Option<(Vec<f64>, bool)> {
    let mut assumed = false;
    let output = |id| {
        let group = known.scene.groups.get(id).filter(|group| group.is_evaluated())?;
        let meter = match group.meter(&known.scene.settings) {
            // Alone, it waits no more than its reference does.
            Meter::Profile if alone => Meter::Cpu,
            meter => meter,
        };
        let suspect = meter == Meter::Proc && !alone && group.fills_its_cpus(&known.scene.machine);
        assumed |= suspect;
        let output = group.solo.output_of(
            meter,
            known.scene.settings.meter == Meter::Auto,
            &sample.groups[id],
            sample.length.as_secs_f64(),
        )?;
        // Without perf, a job that loses part of its CPU time is assumed to waste the same part
        // of the rest. One that perf finds merely unsteady is more likely a compile than a
        // barrier job, and takes turns only where that costs next to nothing.
        let least =
            if known.scene.machine.profiles && !group.is_opaque() { UNSTEADY_WORK } else { 0.0 };
        Some(output * if suspect { (output / group.cpus().0).clamp(least, 1.0) } else { 1.0 })
    };
    let outputs = slot.iter().map(output).collect::<Option<_>>()?;
    Some((outputs, assumed))
}

/// Whether Linux went round all the slot's threads several times. If not, what each group got
/// in the window is chance.
fn all_had_turns(known: &Knowledge, slot: &[GroupId], seconds: f64) -> bool {
    let threads: f64 =
        slot.iter().map(|id| known.scene.groups[id].demand.unwrap_or_default().0).sum();
    threads / known.scene.machine.capacity.0 * FAIR_AFTER <= seconds
}

/// Whether this is the third window in a row that is unlike the slot's past. Fewer are
/// recorded like any other: barrier jobs under plain Linux swing between good and bad spells.
fn has_changed_phase(known: &mut Knowledge, slot: &[GroupId], outputs: &[f64]) -> bool {
    let Some(record) = known.ledger.get(slot) else { return false };
    let mut changed = Vec::new();
    for ((id, usual), output) in slot.iter().zip(&record.outputs).zip(outputs) {
        let Some(group) = known.scene.groups.get_mut(id) else { continue };
        let one_cpu = group.solo.output(group.meter(&known.scene.settings)) / group.cpus().0;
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
    known.recheck(&changed);
    changed.iter().for_each(|&id| known.forget(id));
    !changed.is_empty()
}

fn teach_model(known: &mut Knowledge, slot: &[GroupId], speeds: &[Speed], useful: f64) {
    let windows = known.ledger.windows(slot);
    if windows >= MODEL_WINDOWS {
        return;
    }
    known.introduce(slot);
    // A crowded slot is erratic, and no guide to the errors in the others.
    if slot.len() > 1
        && let Some(expected) = known.estimate(slot)
        && expected.terms.demand.0 < 1.5 * known.scene.machine.capacity.0
    {
        let errors = speeds.iter().zip(&expected.speeds).map(|(a, b)| (a.0 - b.0).powi(2));
        let square = errors.sum::<f64>() / slot.len() as f64;
        known.forecast.score(windows, square, useful / expected.terms.useful.0);
    }
    known
        .forecast
        .model
        .observe(&slot.iter().copied().zip(speeds.iter().copied()).collect::<Vec<_>>());
}
