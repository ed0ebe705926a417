//! Lays a decision out as windows: who runs in each, for how long, and which are measured.

use std::collections::BTreeSet;
use std::time::Duration;

use types::{CpuSet, GroupId};

use super::appraisal::{Appraisal, thesis_weight};
use super::fairness;
use super::partition::{Partition, tidy};
use super::study::Study;
use crate::estimate::knowledge::Knowledge;
use crate::groups::group::{Group, WIDE};
use crate::groups::scene::Scene;
use crate::groups::solo::Steadiness;
use crate::input::settings::{Order, SearchMode};
use crate::timetable::dispatcher::Measure;
use crate::timetable::table::{Purpose, Timetable, Window};

/// How often groups are looked at while they do not contend. Many are looked at less often.
const WATCH: Duration = Duration::from_millis(500);
/// How long after its grace period a new group is watched closely.
const YOUTH: Duration = Duration::from_secs(2);
/// Shorter windows of the enforced partition are too noisy to learn from.
const SHORTEST_MEASURED: Duration = Duration::from_millis(15);
/// A new slot that groups share is measured without a break until it has this many windows.
const PROBATION: u32 = 10;
/// After that, one slot is measured in this time. Each sample interrupts a thread, and with it
/// all that wait for that thread.
const CHECK_EVERY: Duration = Duration::from_secs(1);
const CHECK_LENGTH: f64 = 0.7;
/// With more groups than this, those that fit are evaluated together, whatever their meter.
const EVALUATED_ALONE: usize = 10;
/// The turn of a slot that waits in `--order fifo`.
const FIFO_TURN: Duration = Duration::from_millis(10);

/// How much of a window is worth the interrupts of sampling. `slots` is the incumbent's number.
pub(crate) fn measure(now: Duration, known: &Knowledge, window: &Window, slots: usize) -> Measure {
    let settings = &known.scene.settings;
    let whole_if = |wanted| if wanted { Measure::Whole } else { Measure::Nothing };
    match window.purpose {
        Purpose::Observe => Measure::Nothing,
        Purpose::Evaluate | Purpose::Try => Measure::Whole,
        Purpose::Enforce if !settings.schedule.is_empty() => whole_if(settings.measure),
        _ if window.length < SHORTEST_MEASURED || !is_due(now, known, &window.running, slots) => {
            Measure::Nothing
        }
        Purpose::Enforce => {
            let enough = trial_length(known, &window.running).mul_f64(CHECK_LENGTH);
            if window.length >= enough * 2 { Measure::First(enough) } else { Measure::Whole }
        }
    }
}

fn is_due(now: Duration, known: &Knowledge, slot: &[GroupId], slots: usize) -> bool {
    known.ledger.get(slot).is_none_or(|record| {
        (slot.len() > 1 && record.windows < PROBATION)
            || record.disturbed
            || now >= record.measured_at + CHECK_EVERY * slots as u32
            || slot.iter().any(|id| known.scene.groups[id].surprises > 0)
    })
}

/// A crowded slot gets a longer window, so that each member still has samples enough.
fn trial_length(known: &Knowledge, slot: &[GroupId]) -> Duration {
    let load = known.scene.cpus(slot).0 / known.scene.machine.capacity.0;
    known.scene.settings.tau.mul_f64((load / 3.0).clamp(1.0, 4.0))
}

/// One window in which all run, for when no groups contend. `shuffled` is the shuffler's slot.
pub(crate) fn observe(now: Duration, scene: &Scene, shuffled: Option<Duration>) -> Timetable {
    let watched = |group: &Group| group.spec.urgent || now < group.grace_until + YOUTH;
    let length = match (scene.groups.len(), shuffled) {
        (0 | 1, _) => WATCH * 2,
        (_, Some(slot)) => slot,
        _ if scene.groups.values().any(watched) => scene.glance(),
        (many, _) => WATCH * (many as u32 / 4).clamp(1, 4),
    };
    Timetable::from([Window { length, ..Window::default() }])
}

/// Runs `pending` groups alone, or packed so that they fit. The others keep their slots.
pub(crate) fn evaluate(
    known: &Knowledge,
    study: &Study,
    pending: &[GroupId],
    alone: bool,
) -> Timetable {
    let settings = &known.scene.settings;
    // Time samples cannot see a neighbour's effect on caches, so they lose nothing by company.
    let alone = |id: &GroupId| {
        let group = &known.scene.groups[id];
        alone
            || group.solo.unpackable
            || (study.rota.len() <= EVALUATED_ALONE
                && (known.sees_caches(id) || group.cpus() > WIDE))
    };
    let fits = |slot: &[GroupId], id: &GroupId| {
        let all = || slot.iter().chain([id]).map(|id| &known.scene.groups[id]);
        // Even a group that mostly sleeps needs a CPU to wake on.
        let room = |cpus: &CpuSet| {
            let rivals = all().filter(|other| other.allowed.shared(cpus) > 0);
            rivals.map(|rival| rival.cpus().0.max(1.0)).sum::<f64>() <= cpus.len() as f64 + 0.1
        };
        let sets = || all().map(|group| &group.allowed).collect::<BTreeSet<_>>();
        let total: f64 = all().map(|group| group.cpus().0).sum();
        total <= known.scene.machine.capacity.0 + 0.1
            && !alone(&slot[0])
            && sets().into_iter().all(room)
    };
    let most =
        (known.scene.pause_budget(&study.rota).div_duration_f64(settings.tau / 2) as usize).max(2);
    let mut slots: Partition = Vec::new();
    for id in pending {
        let shared = if alone(id) { None } else { slots.iter().position(|slot| fits(slot, id)) };
        match shared {
            Some(at) => slots[at].push(*id),
            None if slots.len() < most => slots.push(vec![*id]),
            None => {}
        }
    }
    let placed: BTreeSet<GroupId> = slots.iter().flatten().copied().collect();
    let mut rest = study.incumbent.clone();
    rest.iter_mut().for_each(|slot| slot.retain(|id| !placed.contains(id)));
    // A group that fills its CPUs loses nothing by waiting alone, and in a crowd may lose most.
    if study.rota.len() <= EVALUATED_ALONE && rest.len() == 1 {
        let fills = |id: &mut GroupId| known.scene.groups[id].fills_its_cpus(&known.scene.machine);
        let wide: Partition = rest[0].extract_if(.., fills).map(|id| vec![id]).collect();
        rest.extend(wide);
    }
    // Groups that are known already fill the room that is left, so that it is not wasted.
    let firm = |id: &&GroupId| {
        known.scene.groups[id].solo.steadiness == Steadiness::Firm
            && !known.sees_caches(id)
            && !alone(id)
    };
    let mut spare = study.rota.iter().filter(firm).peekable();
    for slot in &mut slots {
        while let Some(id) = spare.next_if(|id| fits(slot, id)) {
            slot.push(*id);
        }
        slot.sort();
    }
    let window = |purpose| {
        move |running| Window { running, length: settings.tau, purpose, ..Window::default() }
    };
    let rest = tidy(rest).into_iter().map(window(Purpose::Try));
    slots.into_iter().map(window(Purpose::Evaluate)).chain(rest).collect()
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

/// How long each slot of the incumbent lasts, before pause limits shorten the cycle.
pub(crate) fn lengths(known: &Knowledge, study: &Study) -> Vec<Duration> {
    let (settings, slots) = (&known.scene.settings, &study.incumbent);
    let user = |id| known.scene.groups[id].spec.user;
    // Order is one user's choice, so it never makes another user's groups wait.
    if settings.order == Order::Fifo && study.rota.iter().all(|id| user(id) == user(&study.rota[0]))
    {
        let waiting = FIFO_TURN * slots.len() as u32;
        let first = known.scene.pause_budget(&study.rota).saturating_sub(waiting).max(FIFO_TURN);
        return (0..slots.len()).map(|at| if at == 0 { first } else { FIFO_TURN }).collect();
    }
    let cycle = match settings.search {
        SearchMode::Exhaustive if settings.schedule.is_empty() => {
            slots.iter().map(|slot| thesis_weight(known, slot)).sum()
        }
        _ => slots.len() as f64,
    };
    match study.standing(known).filter(|_| settings.schedule.is_empty()) {
        Some((Appraisal { shares, .. }, _)) => {
            shares.iter().map(|share| settings.gamma.mul_f64(cycle * share)).collect()
        }
        None => vec![settings.gamma; slots.len()],
    }
}

pub(crate) fn enforce(now: Duration, known: &Knowledge, study: &Study) -> Timetable {
    let lengths = match &study.incumbent[..] {
        [all] if is_due(now, known, all, 1) => vec![trial_length(known, all)],
        [_] => vec![CHECK_EVERY],
        _ => lengths(known, study),
    };
    let window = |(slot, length): (&Vec<GroupId>, Duration)| Window {
        running: slot.clone(),
        length,
        purpose: Purpose::Enforce,
        ..Window::default()
    };
    study.incumbent.iter().zip(lengths).map(window).collect()
}
