//! Lays a decision out as windows: who runs in each, for how long, and which are measured.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{CpuSet, GroupId};

use super::evaluation::thesis_weight;
use super::{Next, Partition, fairness, order, tidy};
use crate::estimate::knowledge::Knowledge;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::groups::solo::Steadiness;
use crate::input::settings::SearchMode;
use crate::input::tuning::{BREATH, CHECK_EVERY, CROWD, FEW, LEAST_WINDOWS, MEMORY, ONSET};
use crate::timetable::dispatcher::Measure;
use crate::timetable::table::{Purpose, Timetable, Way, Window};

/// How much of a window is worth the interrupts of sampling. `slots` is the number that take turns.
pub(crate) fn measure(now: Duration, known: &Knowledge, window: &Window, slots: usize) -> Measure {
    let settings = &known.snapshot.settings;
    let whole_if = |wanted| if wanted { Measure::Whole } else { Measure::Nothing };
    match window.purpose {
        Purpose::Observe => Measure::Nothing,
        Purpose::Evaluate | Purpose::Try => Measure::Whole,
        Purpose::Enforce if !settings.schedule.is_empty() => whole_if(settings.measure),
        // A window of a few breaths is mostly the switch.
        _ if window.length < 3 * BREATH
            || !is_due(now, known, &window.running, window.way, slots) =>
        {
            Measure::Nothing
        }
        Purpose::Enforce => {
            let enough = trial_length(known, &window.running);
            if window.length >= enough * 2 { Measure::First(enough) } else { Measure::Whole }
        }
    }
}

/// A new slot whose groups may harm each other is measured without a break, and for longer if they spin, since
/// they then have good and bad spells. After that, each slot seldom is: a sample interrupts a thread, and with
/// it all that wait for that thread.
fn is_due(now: Duration, known: &Knowledge, slot: &[GroupId], way: Way, slots: usize) -> bool {
    let is_doubted = |id: &GroupId| {
        let group = &known.snapshot.groups[id];
        group.surprises > 0
            || slot.len() == 1
                && group.solo.steadiness == Steadiness::Unsteady
                && group.solo.is_recovering()
    };
    let enough = if way == Way::Calm { LEAST_WINDOWS } else { MEMORY / 2 };
    known.records(way.in_company(slot)).get(slot).is_none_or(|record| {
        (slot.len() > 1 && record.windows < enough && !known.shares_freely(slot))
            || record.disturbed
            || now >= record.measured_at + CHECK_EVERY * slots as u32
            || slot.iter().any(is_doubted)
    })
}

/// A crowded slot gets a longer window, so that each member still has samples enough.
fn trial_length(known: &Knowledge, slot: &[GroupId]) -> Duration {
    let load = known.snapshot.load(slot);
    known.snapshot.settings.tau.mul_f64((load / CROWD).clamp(1.0, CROWD))
}

/// How long all groups run before they are looked at again. A new one may be about to grow wide.
fn between_looks(now: Duration, snapshot: &Snapshot) -> Duration {
    let watched = |group: &Group| group.spec.urgent || group.is_young(now);
    match snapshot.groups.values().any(watched) {
        true => snapshot.glance(),
        false => {
            CHECK_EVERY.mul_f64((snapshot.groups.len() as f64 / (2.0 * CROWD)).clamp(0.5, 2.0))
        }
    }
}

/// One window in which all run, for when no groups contend. `shuffled` is the shuffler's slot.
pub(crate) fn observe(now: Duration, snapshot: &Snapshot, shuffled: Option<Duration>) -> Timetable {
    let length = match snapshot.groups.len() {
        0 | 1 => CHECK_EVERY,
        _ => shuffled.unwrap_or_else(|| between_looks(now, snapshot)),
    };
    Timetable::from([Window { length, ..Window::default() }])
}

/// Slots in which each of the `pending` groups has all the CPU that it wants. With `alone`, or for a few
/// whose meter sees caches, they have no company at all.
fn roomy_slots(
    known: &Knowledge,
    contenders: &[GroupId],
    pending: &[GroupId],
    alone: bool,
) -> Partition {
    let snapshot = &known.snapshot;
    let alone = |id: &GroupId| {
        alone
            || snapshot.groups[id].solo.unpackable
            || contenders.len() <= FEW && known.feels_company(id)
    };
    let fits = |slot: &[GroupId], id: &GroupId| {
        let all = || slot.iter().chain([id]).map(|id| &snapshot.groups[id]);
        // Even a group that mostly sleeps needs a CPU to wake on.
        let room = |cpus: &CpuSet| {
            let rivals = all().filter(|other| other.allowed.shared(cpus) > 0);
            rivals.map(|rival| rival.cpus().0.max(1.0)).sum::<f64>() <= cpus.len() as f64 + ONSET
        };
        let sets = || all().map(|group| &group.allowed).collect::<BTreeSet<_>>();
        let total: f64 = all().map(|group| group.cpus().0).sum();
        total <= snapshot.machine.capacity.0 + ONSET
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
        window.length = window.length.min(known.snapshot.settings.tau);
        first.extend((!window.running.is_empty()).then_some(window));
    }
    first
}

/// The windows of a trial among the `contenders`. With `alone`, each group is evaluated truly alone.
pub(crate) fn trial_windows(
    known: &Knowledge,
    next: &Next,
    contenders: &[GroupId],
    alone: bool,
) -> Timetable {
    let settings = &known.snapshot.settings;
    let window = |running: Vec<GroupId>| {
        let (purpose, length) = match (next, settings.search) {
            (Next::Evaluate(_), _) => (Purpose::Evaluate, settings.tau),
            (_, SearchMode::Exhaustive) => {
                (Purpose::Try, settings.gamma.mul_f64(thesis_weight(known, &running)))
            }
            (_, SearchMode::Auto) => (Purpose::Try, trial_length(known, &running)),
        };
        let way = match next {
            Next::TryLinux => Way::Plain,
            // Only a group that crowds itself is calmed for its reference.
            Next::Evaluate(_) if running.len() > 1 => Way::Plain,
            _ => known.way(&running),
        };
        Window { running, length, purpose, way, ..Window::default() }
    };
    let slots = match next {
        Next::Evaluate(pending) => {
            // A new reference takes two windows, and a switch between them would disturb the second. Where
            // groups can be calmed instead, the first may settle the choice.
            let is_new = |id: &GroupId| known.snapshot.groups[id].solo.cpus().is_none();
            let is_needed = contenders.len() <= FEW && known.way(contenders) == Way::Plain;
            let windows = |slot: Vec<GroupId>| match is_needed && slot.iter().all(is_new) {
                true => vec![slot; LEAST_WINDOWS as usize],
                false => vec![slot],
            };
            roomy_slots(known, contenders, pending, alone).into_iter().flat_map(windows).collect()
        }
        Next::Try(slots) => slots.clone(),
        Next::TryLinux => tidy(vec![contenders.to_vec()]),
        Next::Enforce => Partition::new(),
    };
    slots.into_iter().map(window).collect()
}

/// Lengthens other users' windows, so that they do not wait while one user's many groups are
/// measured.
pub(crate) fn among_users(known: &Knowledge, mut cycle: Timetable) -> Timetable {
    let each = cycle.iter().map(|window| (window.running.clone(), window.length.as_secs_f64()));
    let (slots, before): (Partition, Vec<f64>) = each.unzip();
    let mut lengths = before.clone();
    fairness::divide(&known.snapshot, &slots, &mut lengths);
    for ((window, now), before) in cycle.iter_mut().zip(lengths).zip(before) {
        window.length += Duration::from_secs_f64((now - before).max(0.0));
    }
    cycle
}

/// Each slot's part of the time, given its `fair` part.
pub(crate) fn shares(known: &Knowledge, slots: &Partition, fair: Option<Vec<f64>>) -> Vec<f64> {
    let even = || vec![1.0 / slots.len() as f64; slots.len()];
    if !known.snapshot.settings.schedule.is_empty() {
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
    let (snapshot, settings) = (&known.snapshot, &known.snapshot.settings);
    let window = |slot: &Vec<GroupId>, length| Window {
        running: slot.clone(),
        length,
        purpose: Purpose::Enforce,
        way: known.way(slot),
        ..Window::default()
    };
    if let [all] = &slots[..] {
        let length = if is_due(now, known, all, known.way(all), 1) {
            trial_length(known, all)
        } else {
            between_looks(now, snapshot)
        };
        return Timetable::from([window(all, length)]);
    }
    let weight = |slot: &Vec<GroupId>| match settings.search {
        SearchMode::Exhaustive if settings.schedule.is_empty() => thesis_weight(known, slot),
        _ => 1.0,
    };
    let cycle = settings.gamma.mul_f64(slots.iter().map(weight).sum());
    slots.iter().zip(shares).map(|(slot, share)| window(slot, cycle.mul_f64(*share))).collect()
}
