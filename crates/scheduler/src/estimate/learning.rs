//! Turns measured windows into knowledge, and notices when that knowledge stops being true.

use std::time::Duration;

use types::{Cpus, GroupId, Reading, Sample, Speed};

use super::knowledge::Knowledge;
use crate::groups::solo::{Solo, Steadiness};
use crate::input::settings::Meter;
use crate::input::tuning::{
    ALIKE, ALIKE_CPUS, CROWD, LEAST_WINDOWS, MEMORY, NEARLY_ALL, NOISE, PATIENCE, SHORTEST, SURE,
    WIDE, alike,
};
use crate::timetable::table::{Purpose, Way, Window};

/// Whether a reading over this time says anything.
pub(crate) fn is_readable(time: Duration) -> bool {
    time >= SHORTEST / 2
}

/// Whether Linux goes round all the slot's threads in one window. If not, what each gets is chance.
pub(crate) fn is_measurable(known: &Knowledge, slot: &[GroupId]) -> bool {
    known.snapshot.load(slot) <= CROWD * CROWD
}

/// Takes in what any window says about each group that ran, and about outside load. `plain` says
/// that no group was paused.
pub(crate) fn observe(
    known: &mut Knowledge,
    now: Duration,
    window: &Window,
    sample: &Sample,
    plain: bool,
) {
    let is_busy = |reading: &&Reading| !reading.cpu.is_zero() || reading.runnable > Some(0);
    let busy_groups = sample.groups.values().filter(is_busy).count();
    let crowding = busy_groups as f64 / known.snapshot.machine.capacity.0;
    for (id, reading) in &sample.groups {
        let Some(group) = known.snapshot.groups.get_mut(id) else { continue };
        let is_tested = window.purpose == Purpose::Evaluate || group.solo.cpus().is_some();
        let has_peers = group.solo.steadiness == Steadiness::Tied && window.running.len() > 1;
        let apart = is_tested && !has_peers && window.running.binary_search(id).is_ok();
        // A newcomer's reading covers only the part of the window that it was here for.
        let here = group.arrived.take().map_or(sample.length, |at| sample.length.min(now - at));
        if is_readable(here) {
            let was_wide = group.is_wide();
            group.observe(reading, here.as_secs_f64(), plain, apart, crowding);
            // What its CPU time said while it had one busy thread says nothing of how it shares now.
            if group.is_wide() && !was_wide && window.running.binary_search(id).is_ok() {
                known.forget(*id);
            }
        }
    }
    // One busy thread cannot want more CPUs in company than alone, so such a group has started others.
    for (id, reading) in &sample.groups {
        let Some(group) = known.snapshot.groups.get(id).filter(|group| !group.is_wide()) else {
            continue;
        };
        let wanted =
            (reading.cpu + reading.wait.unwrap_or_default()).div_duration_f64(sample.length);
        let has_grown = |Cpus(alone)| alone >= NEARLY_ALL && wanted > ALIKE * f64::max(alone, 1.0);
        // One window's waits may be those of an earlier one. Demand is not followed while there are turns.
        let is_confirmed = group.demand > Some(Cpus(WIDE)) || group.team_size() > WIDE;
        if group.solo.demand().is_some_and(has_grown) && crowding <= CROWD && is_confirmed {
            known.account.begin_phase(*id);
            known.reset(*id);
        }
    }
    known.outside.observe(sample);
}

/// The CPU time that newcomers took in a window that was not theirs. They run beside every slot for a
/// moment, and are no part of the machine.
pub(crate) fn intrusion(
    known: &Knowledge,
    now: Duration,
    window: &Window,
    sample: &Sample,
) -> Duration {
    let is_new = |id| {
        known.snapshot.groups.get(id).is_some_and(|group| now < group.grace_until + sample.length)
    };
    let newcomers = sample
        .groups
        .iter()
        .filter(|(id, _)| is_new(*id) && window.running.binary_search(id).is_err());
    newcomers.map(|(_, reading)| reading.cpu).sum()
}

/// Learns from a window that ran as planned and was measured in full.
pub(crate) fn absorb(known: &mut Knowledge, now: Duration, window: &Window, sample: &Sample) {
    let (slot, seconds) = (&window.running, sample.length.as_secs_f64());
    let evaluating = window.purpose == Purpose::Evaluate;
    let way = if evaluating { Way::Plain } else { window.way.in_company(slot) };
    let complete = |id| {
        let reading = sample.groups.get(id);
        reading.is_some_and(|reading| {
            reading.progress.is_some() || !known.snapshot.groups[id].counts()
        })
    };
    if !slot.iter().all(complete) {
        return;
    }
    let used: f64 = slot.iter().map(|id| sample.groups[id].cpu.as_secs_f64()).sum();
    // What runs on other CPUs is no load on the contenders'.
    let is_apart = |id| known.snapshot.groups.get(id).is_some_and(|group| group.apart);
    let apart =
        sample.groups.iter().filter(|(id, _)| is_apart(*id)).map(|(_, reading)| reading.cpu);
    let busy = sample.busy.map(|busy| busy.saturating_sub(apart.sum()));
    let outside = busy.map(|busy| (busy.as_secs_f64() - used).max(0.0) / seconds);
    if intrusion(known, now, window, sample).as_secs_f64() > ALIKE_CPUS * seconds
        || outside.is_some_and(|outside| disturbed(known, slot, way, outside, seconds))
        || evaluating && slot.len() > 1 && !did_fit(known, slot, sample)
        || outside.is_none() && was_cramped(known, slot, sample)
    {
        known.discarded += 1;
        return;
    }
    let alone = evaluating || slot.len() == 1;
    if evaluating || alone && known.needs_reference(&slot[0]) {
        let lately = known.outside.load.map(|load| load.0);
        known.outside.background.add(outside.or(lately).unwrap_or(0.0), MEMORY.into());
        let cpus = known.snapshot.machine.cpus.len();
        let left = (cpus as f64 - known.outside.background.mean).max(0.5);
        known.forecast.model.set_capacity(cpus, Cpus(left.min(known.snapshot.machine.capacity.0)));
        if slot.iter().filter(|&&id| !learn_alone(known, id, evaluating, sample)).count() > 0 {
            return;
        }
    }
    for id in slot.iter().filter(|_| way == Way::Calm) {
        let Reading { cpu, wait, profile, .. } = &sample.groups[id];
        if let (Some(group), Some(wait), Some(_)) =
            (known.snapshot.groups.get_mut(id), wait, profile)
        {
            group.awake = Some((*cpu + *wait).as_secs_f64() / seconds / group.team_size().max(1.0));
        }
    }
    let output = |id| match known.shows_work(id, way) {
        true => Some(own_cpus(known, id, &sample.groups[id], seconds)),
        false => output(known, id, &sample.groups[id], seconds, alone),
    };
    let Some(outputs) = slot.iter().map(output).collect::<Option<Vec<f64>>>() else { return };
    if !alone && window.purpose == Purpose::Enforce && has_changed(known, slot, way, &outputs) {
        return;
    }
    let speeds: Vec<Speed> =
        slot.iter().zip(&outputs).map(|(id, &output)| known.speed(id, output, way)).collect();
    let load = known.snapshot.load(slot);
    for ((&id, &speed), &output) in slot.iter().zip(&speeds).zip(&outputs) {
        if known.shows_work(&id, way) {
            known.account.measure_calm(id, output, known.snapshot.groups[&id].cpus().0);
            continue;
        }
        let measured =
            measured(known, &id, speed, &sample.groups[&id], sample.length).filter(|_| !alone);
        measured.inspect(|speed| known.account.measure(now, id, *speed));
        let group = &known.snapshot.groups[&id];
        // Next to none of its reference's code ran. It may have spun throughout, or be in another phase.
        if !alone
            && group.meter(&known.snapshot.settings) == Meter::Profile
            && window.purpose == Purpose::Try
            && speed.0 * load < SURE * NOISE
        {
            known.recheck(&[id]);
        } else if group.surprises == 0 {
            known.account.confirm(id);
        }
    }
    let useful = known.terms(slot, &speeds).useful.0;
    if way == Way::Plain {
        teach_model(known, slot, &speeds, useful);
    }

    let is_assumed = |id: &GroupId| !known.shows_work(id, way) && known.assumes_spin(&[*id]);
    let assumed = !alone && slot.iter().any(is_assumed);
    let memory = if known.snapshot.settings.measure { f64::INFINITY } else { MEMORY.into() };
    let record = known.records_mut(way).entry(slot);
    record.outputs.iter_mut().zip(outputs).for_each(|(mean, now)| mean.add(now, memory));
    record.cpus.add(used / seconds, memory);
    record.useful.add(useful, memory);
    outside.inspect(|outside| record.outside.add(*outside, memory));
    (record.assumed, record.measured_at) = (assumed, now);
    record.windows += 1;
    if let Some(energy) = sample.energy.filter(|energy| energy.0 > 0.0) {
        record.watts.add(energy.0 / seconds, memory);
        known.forecast.power.add(energy.0 / seconds, MEMORY.into());
    }
}

/// Outside load depends on who runs, so it is compared with the same slot's earlier windows.
/// One odd window is discarded. Two in a row mean that the machine has changed.
fn disturbed(
    known: &mut Knowledge,
    slot: &[GroupId],
    way: Way,
    outside: f64,
    seconds: f64,
) -> bool {
    let usual = known.records(way).get(slot).map(|record| record.outside);
    let Some(usual) = usual.filter(|usual| usual.weight > 0.0) else { return false };
    let odd = known.outside.is_odd(&known.snapshot.machine, outside - usual.mean, seconds);
    let again = std::mem::replace(&mut known.records_mut(way).entry(slot).disturbed, odd);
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
            .is_some_and(|wait| wait > reading.cpu.max(sample.length).mul_f64(ALIKE_CPUS))
        {
            known.snapshot.groups.entry(*id).and_modify(|group| group.solo.unpackable = true);
            fitted = false;
        }
    }
    fitted
}

/// Whether a group that ran alone waited for CPUs that paused groups had. It would then seem to spin even
/// when alone. If that goes on, the cause is other load or its own width.
fn was_cramped(known: &mut Knowledge, slot: &[GroupId], sample: &Sample) -> bool {
    let [id] = slot else { return false };
    let Some(group) = known.snapshot.groups.get_mut(id) else { return false };
    let Reading { cpu, wait, .. } = sample.groups[id];
    let lacked = sample.length.mul_f64(known.snapshot.machine.capacity.0).saturating_sub(cpu);
    let waited = wait.unwrap_or_default().min(lacked) > sample.length.mul_f64(ALIKE_CPUS);
    group.cramped = if waited { group.cramped.saturating_add(1) } else { 0 };
    (1..PATIENCE).contains(&group.cramped)
}

/// The detector of changes. It counts a group's windows in a row that are `odd`, which is unlike its
/// past in the same company, and returns whether there have now been `enough`.
fn is_change(known: &mut Knowledge, id: GroupId, odd: bool, enough: u32) -> bool {
    let Some(group) = known.snapshot.groups.get_mut(&id) else { return false };
    group.surprises = if odd { group.surprises + 1 } else { 0 };
    if group.surprises < enough {
        return false;
    }
    group.surprises = 0;
    known.account.begin_phase(id);
    known.recheck(&[id]);
    known.forget(id);
    true
}

/// Returns whether the window is fit to record.
fn learn_alone(known: &mut Knowledge, id: GroupId, evaluating: bool, sample: &Sample) -> bool {
    let (reading, seconds) = (&sample.groups[&id], sample.length.as_secs_f64());
    let solo = &known.snapshot.groups[&id].solo;
    let is_first = solo.cpus().is_none();
    let (agrees, was_firm) = (solo.agrees(reading, seconds), solo.was_firm);
    if solo.steadiness == Steadiness::Tied {
        return true;
    }
    let changed =
        is_change(known, id, was_firm && !agrees, if evaluating { 1 } else { LEAST_WINDOWS });
    if was_firm && !agrees && !changed {
        return false;
    }
    let feels_company = known.feels_company(&id);
    let Some(group) = known.snapshot.groups.get_mut(&id) else { return false };
    let mut holds = group.solo.learn(reading, seconds, agrees);
    let cpus = group.cpus();
    let stalled = cpus.0 < known.snapshot.settings.min_cpus;
    if changed {
        // Its figures under plain Linux belong to the phase that has just ended. If it has stalled, it now
        // runs in every slot, which also serves it should it be waiting for another group.
        (group.demand, group.usage) = (Some(cpus), Cpus(0.0));
        if stalled || !group.is_wide() && !feels_company {
            group.solo = Solo::default();
        }
    } else if group.is_evaluated() && (stalled || cpus.0 * ALIKE * ALIKE < group.usage.0) {
        // If it has merely gone idle, its next windows in company will show that.
        group.solo = Solo::tied(group.demand.unwrap_or(group.usage));
        holds = false;
    }
    match holds {
        true => {}
        false if is_first => known.forget_speeds(id),
        false => known.forget(id),
    }
    holds
}

/// A group's work per second. `None` if it has yet to be evaluated.
fn output(
    known: &Knowledge,
    id: &GroupId,
    reading: &Reading,
    seconds: f64,
    alone: bool,
) -> Option<f64> {
    let (group, settings) = (&known.snapshot.groups[id], &known.snapshot.settings);
    let meter = match group.meter(settings) {
        _ if known.lacks_reference(id) => return None,
        // Alone, it waits no more than its reference does.
        Meter::Profile if alone => Meter::Cpu,
        meter => meter,
    };
    let output = group.solo.output_of(meter, settings.meter == Meter::Auto, reading, seconds)?;
    let assumed_spin = if meter == Meter::Proc && !alone { known.spin(id) } else { 0.0 };
    Some(output * (output / group.cpus().0).min(1.0).powf(assumed_spin))
}

/// The CPUs that a calmed group spent on its own code. Yields and switches count as waiting. So does code
/// that has grown against a reference, if there is one, since not every way of spinning is plain to see.
fn own_cpus(known: &Knowledge, id: &GroupId, reading: &Reading, seconds: f64) -> f64 {
    let group = &known.snapshot.groups[id];
    let Some(profile) = reading.profile.as_ref().filter(|profile| profile.samples() > 0.0) else {
        return reading.cpu.saturating_sub(reading.kernel.unwrap_or_default()).as_secs_f64()
            / seconds;
    };
    let own = profile.own_share() * reading.cpu.as_secs_f64() / seconds;
    let has_reference =
        group.is_evaluated() && group.meter(&known.snapshot.settings) == Meter::Profile;
    let compared =
        group.solo.output_of(Meter::Profile, false, reading, seconds).filter(|_| has_reference);
    compared.map_or(own, |cpus| own.min(cpus * group.own_share()))
}

/// A group's speed, if it was measured and not assumed. Without a reference, it is the part of its time
/// that it did not wait for a CPU.
fn measured(
    known: &Knowledge,
    id: &GroupId,
    speed: Speed,
    reading: &Reading,
    length: Duration,
) -> Option<Speed> {
    if known.needs_reference(id) {
        return (!known.is_blind_to(id)).then_some(speed);
    }
    let wait = reading.wait?;
    Some(Speed(1.0 - wait.div_duration_f64(length.max(reading.cpu + wait))))
}

/// Whether some member has changed. It takes more odd windows than alone, and those are recorded like
/// any other: barrier jobs under plain Linux swing between good and bad spells.
fn has_changed(known: &mut Knowledge, slot: &[GroupId], way: Way, outputs: &[f64]) -> bool {
    let record = known.records(way).get(slot).filter(|_| is_measurable(known, slot));
    let Some(record) = record.filter(|record| record.windows >= LEAST_WINDOWS) else {
        return false;
    };
    // In CPUs, as if the slot had no more members than the machine has room for.
    let load = known.snapshot.load(slot).max(1.0);
    let cpus =
        |id, output| known.speed(id, output, way).0 * known.snapshot.groups[id].cpus().0 * load;
    let members = slot.iter().zip(&record.outputs).zip(outputs);
    let odd: Vec<bool> =
        members.map(|((id, usual), now)| !alike(cpus(id, usual.mean), cpus(id, *now))).collect();
    slot.iter().zip(odd).filter(|(id, odd)| is_change(known, **id, *odd, PATIENCE)).count() > 0
}

/// The model gets a slot's first few windows. More would crowd out the rarely seen slots.
fn teach_model(known: &mut Knowledge, slot: &[GroupId], speeds: &[Speed], useful: f64) {
    let windows = known.measurements.windows(slot);
    if windows >= PATIENCE {
        return;
    }
    known.introduce(slot);
    // A crowded slot is erratic, and no guide to the errors in the others.
    if slot.len() > 1
        && let Some(expected) = known.estimate_in(slot, Way::Plain)
        && expected.terms.demand.0 < ALIKE * known.snapshot.machine.capacity.0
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
