//! Lays a decision out as windows: who runs in each, for how long, and which are measured.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::{CpuSet, Cpus, GroupId};

use super::appraisal::thesis_weight;
use super::partition::{Next, Partition};
use super::{fairness, order};
use crate::estimate::knowledge::Knowledge;
use crate::groups::group::Group;
use crate::groups::scene::Scene;
use crate::groups::solo::Steadiness;
use crate::input::settings::SearchMode;
use crate::input::tuning::{BREATH, CHECK_EVERY, CROWD, FEW, MEMORY, NOISE, ONSET, SHORTEST};
use crate::timetable::dispatcher::Measure;
use crate::timetable::table::{Purpose, Timetable, Window};

/// How much of a window is worth the interrupts of sampling. `slots` is the number that take turns.
pub(crate) fn measure(now: Duration, known: &Knowledge, window: &Window, slots: usize) -> Measure {
    let settings = &known.scene.settings;
    let whole_if = |wanted| if wanted { Measure::Whole } else { Measure::Nothing };
    match window.purpose {
        Purpose::Observe => Measure::Nothing,
        Purpose::Evaluate | Purpose::Try => Measure::Whole,
        Purpose::Enforce if !settings.schedule.is_empty() => whole_if(settings.measure),
        // A window of a few breaths is mostly the switch.
        _ if window.length < 3 * BREATH || !is_due(now, known, &window.running, slots) => {
            Measure::Nothing
        }
        Purpose::Enforce => {
            let enough = trial_length(known, &window.running);
            if window.length >= enough * 2 { Measure::First(enough) } else { Measure::Whole }
        }
    }
}

/// A new slot that groups share is measured without a break. After that, each slot seldom is: a sample
/// interrupts a thread, and with it all that wait for that thread.
fn is_due(now: Duration, known: &Knowledge, slot: &[GroupId], slots: usize) -> bool {
    let is_doubted = |id: &GroupId| {
        let group = &known.scene.groups[id];
        group.surprises > 0
            || slot.len() == 1
                && group.solo.steadiness == Steadiness::Unsteady
                && group.solo.is_recovering()
    };
    known.ledger.get(slot).is_none_or(|record| {
        (slot.len() > 1 && record.windows < MEMORY / 2)
            || record.disturbed
            || now >= record.measured_at + CHECK_EVERY * slots as u32
            || slot.iter().any(is_doubted)
    })
}

/// A crowded slot gets a longer window, so that each member still has samples enough.
fn trial_length(known: &Knowledge, slot: &[GroupId]) -> Duration {
    let load = known.scene.load(slot);
    known.scene.settings.tau.mul_f64((load / CROWD).clamp(1.0, CROWD))
}

/// How long all groups run before they are looked at again. A new one may be about to grow wide.
fn between_looks(now: Duration, scene: &Scene) -> Duration {
    let watched = |group: &Group| group.spec.urgent || group.is_young(now);
    match scene.groups.values().any(watched) {
        true => scene.glance(),
        false => CHECK_EVERY.mul_f64((scene.groups.len() as f64 / (2.0 * CROWD)).clamp(0.5, 2.0)),
    }
}

/// One window in which all run, for when no groups contend. `shuffled` is the shuffler's slot.
pub(crate) fn observe(now: Duration, scene: &Scene, shuffled: Option<Duration>) -> Timetable {
    let length = match scene.groups.len() {
        0 | 1 => CHECK_EVERY,
        _ => shuffled.unwrap_or_else(|| between_looks(now, scene)),
    };
    Timetable::from([Window { length, ..Window::default() }])
}

/// Slots in which each of the `pending` groups has all the CPU that it wants. With `alone`, or for a few
/// whose meter sees caches, they have no company at all.
fn roomy_slots(known: &Knowledge, rota: &[GroupId], pending: &[GroupId], alone: bool) -> Partition {
    let scene = &known.scene;
    let alone = |id: &GroupId| {
        alone || scene.groups[id].solo.unpackable || rota.len() <= FEW && known.feels_company(id)
    };
    let fits = |slot: &[GroupId], id: &GroupId| {
        let all = || slot.iter().chain([id]).map(|id| &scene.groups[id]);
        // Even a group that mostly sleeps needs a CPU to wake on.
        let room = |cpus: &CpuSet| {
            let rivals = all().filter(|other| other.allowed.shared(cpus) > 0);
            rivals.map(|rival| rival.cpus().0.max(1.0)).sum::<f64>() <= cpus.len() as f64 + ONSET
        };
        let sets = || all().map(|group| &group.allowed).collect::<BTreeSet<_>>();
        let total: f64 = all().map(|group| group.cpus().0).sum();
        total <= scene.machine.capacity.0 + ONSET
            && !alone(&slot[0])
            && sets().into_iter().all(room)
    };
    let mut slots: Partition = Vec::new();
    for id in pending {
        match slots.iter_mut().find(|slot| !alone(id) && fits(slot, id)) {
            Some(slot) => slot.push(*id),
            None => slots.push(vec![*id]),
        }
    }
    slots
}

/// A cycle that begins with these windows. All other groups keep theirs of the `enforced` cycle.
pub(crate) fn before(known: &Knowledge, mut first: Timetable, enforced: Timetable) -> Timetable {
    let placed: BTreeSet<GroupId> =
        first.iter().flat_map(|window| &window.running).copied().collect();
    for mut window in enforced {
        window.running.retain(|id| !placed.contains(id));
        window.length = window.length.min(known.scene.settings.tau);
        first.extend((!window.running.is_empty()).then_some(window));
    }
    first
}

pub(crate) fn evaluate(
    known: &Knowledge,
    rota: &[GroupId],
    pending: &[GroupId],
    alone: bool,
) -> Timetable {
    let (length, purpose) = (known.scene.settings.tau, Purpose::Evaluate);
    let window = |running| Window { running, length, purpose, ..Window::default() };
    roomy_slots(known, rota, pending, alone).into_iter().map(window).collect()
}

pub(crate) fn trial(known: &Knowledge, slots: Partition) -> Timetable {
    let window = |running: Vec<GroupId>| {
        let length = match known.scene.settings.search {
            SearchMode::Exhaustive => {
                known.scene.settings.gamma.mul_f64(thesis_weight(known, &running))
            }
            SearchMode::Auto => trial_length(known, &running),
        };
        Window { running, length, purpose: Purpose::Try, ..Window::default() }
    };
    slots.into_iter().map(window).collect()
}

/// The part of a window of this slot that is lost against the `incumbent`, which has this `pace`.
pub(crate) fn loss(
    known: &Knowledge,
    slot: &Vec<GroupId>,
    incumbent: &Partition,
    pace: Cpus,
) -> f64 {
    let useful =
        known.estimate(slot).filter(|_| !incumbent.contains(slot)).map(|it| it.terms.useful.0);
    useful.map_or(0.0, |useful| (1.0 - useful / pace.0 - NOISE).max(0.0))
}

/// The seconds that a cycle of this is expected to lose.
pub(crate) fn price(known: &Knowledge, next: &Next, incumbent: &Partition, pace: Cpus) -> f64 {
    let cycle = match next {
        Next::Evaluate(pending) => evaluate(known, &incumbent.concat(), pending, false),
        Next::Try(slots) => trial(known, slots.clone()),
        Next::Enforce => Timetable::new(),
    };
    cycle
        .iter()
        .map(|window| window.length.as_secs_f64() * loss(known, &window.running, incumbent, pace))
        .sum()
}

/// Lengthens other users' windows, so that they do not wait while one user's many groups are
/// measured.
pub(crate) fn among_users(known: &Knowledge, mut cycle: Timetable) -> Timetable {
    let each = cycle.iter().map(|window| (window.running.clone(), window.length.as_secs_f64()));
    let (slots, before): (Partition, Vec<f64>) = each.unzip();
    let mut lengths = before.clone();
    fairness::divide(&known.scene, &slots, &mut lengths);
    for ((window, now), before) in cycle.iter_mut().zip(lengths).zip(before) {
        window.length += Duration::from_secs_f64((now - before).max(0.0));
    }
    cycle
}

/// Each slot's part of the time, given its `fair` part. That is none for a slot that waits.
pub(crate) fn shares(known: &Knowledge, slots: &Partition, fair: Option<Vec<f64>>) -> Vec<f64> {
    let even = || vec![1.0 / slots.len() as f64; slots.len()];
    if !known.scene.settings.schedule.is_empty() {
        return even();
    }
    let mut shares = fair.filter(|fair| fair.len() == slots.len()).unwrap_or_else(even);
    order::apply(known, slots, &mut shares);
    shares
}

/// A cycle of these slots, before pause limits shorten it.
pub(crate) fn enforce(
    now: Duration,
    known: &Knowledge,
    slots: &Partition,
    shares: &[f64],
) -> Timetable {
    let (scene, settings) = (&known.scene, &known.scene.settings);
    let window = |slot: &Vec<GroupId>, length| Window {
        running: slot.clone(),
        length,
        purpose: Purpose::Enforce,
        ..Window::default()
    };
    if let [all] = &slots[..] {
        let length = if is_due(now, known, all, 1) {
            trial_length(known, all)
        } else {
            between_looks(now, scene)
        };
        return Timetable::from([window(all, length)]);
    }
    let (going, waiting): (Vec<_>, Vec<_>) =
        slots.iter().zip(shares).partition(|(_, share)| **share > 0.0);
    let weight = |slot: &Vec<GroupId>| match settings.search {
        SearchMode::Exhaustive if settings.schedule.is_empty() => thesis_weight(known, slot),
        _ => 1.0,
    };
    let mut turns = settings.gamma.mul_f64(going.iter().map(|(slot, _)| weight(slot)).sum());
    // Those that wait run only as their pause limits demand, and for a small part of the time.
    let budget = scene.pause_budget(&slots.concat());
    let breath = BREATH.min(budget / 2 / waiting.len().max(1) as u32).max(SHORTEST);
    let breaths = breath * waiting.len() as u32;
    turns = turns.max(breaths.div_f64(NOISE).min(budget.saturating_sub(breaths)));
    let is_due = |slot: &Vec<GroupId>| {
        let deadline = |id| scene.pause_deadline(now, &scene.groups[id]);
        scene.isolates() || slot.iter().any(|id| deadline(id) < now + turns + 2 * breaths)
    };
    let breathing =
        waiting.iter().filter(|(slot, _)| is_due(slot)).map(|(slot, _)| window(slot, breath));
    // Each user's breaths come out of that user's own turns.
    let user = |slot: &Vec<GroupId>| scene.groups[&slot[0]].spec.user;
    let mut users: BTreeMap<u32, (f64, f64)> = BTreeMap::new();
    going.iter().for_each(|(slot, share)| users.entry(user(slot)).or_default().0 += **share);
    waiting.iter().for_each(|(slot, _)| {
        users.entry(user(slot)).or_default().1 += breath.div_duration_f64(budget)
    });
    let net = |(slot, share): &(&Vec<GroupId>, &f64)| {
        let (had, breathed) = users[&user(slot)];
        **share * (1.0 - breathed / had).max(NOISE)
    };
    let all: f64 = going.iter().map(net).sum();
    going
        .iter()
        .map(|turn| window(turn.0, turns.mul_f64(net(turn) / all)))
        .chain(breathing)
        .collect()
}
