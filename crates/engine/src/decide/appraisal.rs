//! Judges a partition: divides time among its slots, scores it, and holds it to the rules of
//! fairness against plain Linux.

use std::collections::BTreeMap;

use partitioner::{SlotTerms, score};
use types::{Cpus, GroupId, Speed, Watts};

use super::fairness;
use super::partition::Partition;
use crate::estimate::knowledge::{Estimate, Knowledge};
use crate::input::settings::{Objective, Order, SearchMode};

/// The most that one user's groups together may lose for another user's sake.
const USER_LOSS: f64 = 0.1;
/// "No slower than Linux" allows this much, for the noise of measuring equal things.
const EQUAL: f64 = 0.02;
/// A slot that leaves a group short grows by this factor, at most this many times.
const LENGTHEN: f64 = 1.08;
const LENGTHENINGS: usize = 60;
/// What `--order fifo` holds against a crowded slot: it cannot put its oldest member first.
const FIFO_CROWDING: f64 = 0.15;

#[derive(Clone, Debug)]
pub(crate) struct Appraisal {
    pub slots: Partition,
    /// Each slot's part of the time.
    pub shares: Vec<f64>,
    /// Each group's speed over a whole cycle.
    pub speeds: BTreeMap<GroupId, Speed>,
    pub useful: Cpus,
    pub cpus: Option<Cpus>,
    pub power: Option<Watts>,
    /// What the objective maximises, less what the partition ignores of weights and order.
    pub merit: f64,
    /// The standard error of `merit`, as a part of it.
    pub noise: f64,
    /// The part by which `merit` would rise if every slot were as good as can be hoped.
    pub hope: f64,
    /// Of its least measured slot.
    pub windows: u32,
    pub assumed: bool,
    /// Why it may not be enforced.
    pub flaw: Option<Flaw>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Flaw {
    SlowerThanLinux,
    /// This group, by more than `max_slowdown`.
    Slows(GroupId),
    /// This group's user, more than [`USER_LOSS`].
    Costs(GroupId),
}

/// The factor, 1 or more, that `--order` holds against a slot.
pub(crate) fn disorder(known: &Knowledge, terms: &SlotTerms, members: usize) -> f64 {
    if known.scene.settings.order == Order::Fair || members == 1 {
        return 1.0;
    }
    1.0 + FIFO_CROWDING * (terms.demand.0 / known.scene.machine.capacity.0 - 1.0).clamp(0.0, 1.0)
}

/// The thesis's weight of a slot: its part of the machine over alpha.
pub(crate) fn thesis_weight(known: &Knowledge, slot: &[GroupId]) -> f64 {
    let usage = |id| (known.scene.groups[id].cpus().0 / known.scene.machine.capacity.0).min(1.0);
    slot.iter().map(usage).sum::<f64>() / known.scene.settings.alpha
}

impl Appraisal {
    /// Judges `slots`, against `linux` if given. `None` until every group has been evaluated.
    pub fn of(known: &Knowledge, slots: &Partition, linux: Option<&Self>) -> Option<Self> {
        let estimates: Vec<Estimate> =
            slots.iter().map(|slot| known.estimate(slot)).collect::<Option<_>>()?;
        let length =
            |(slot, estimate): (&Vec<GroupId>, &Estimate)| match known.scene.settings.search {
                _ if !known.scene.settings.schedule.is_empty() => 1.0,
                SearchMode::Exhaustive => {
                    let claim = estimate.terms.claim.0 / estimate.terms.demand.0;
                    thesis_weight(known, slot) * claim
                }
                SearchMode::Auto => estimate.terms.turn,
            };
        let mut lengths: Vec<f64> = slots.iter().zip(&estimates).map(length).collect();
        fairness::divide(&known.scene, slots, &mut lengths);
        let mut judged = Self::with_lengths(known, slots, &estimates, &lengths);
        let Some(linux) = linux.filter(|_| slots.len() > 1) else { return Some(judged) };
        for attempt in 0..=LENGTHENINGS {
            let (short, flaw) = judged.short_changed(known, linux);
            if short.is_empty() || attempt == LENGTHENINGS {
                judged.flaw = flaw;
                break;
            }
            for (slot, length) in slots.iter().zip(&mut lengths) {
                if slot.iter().any(|id| short.contains(id)) {
                    *length *= LENGTHEN;
                }
            }
            judged = Self::with_lengths(known, slots, &estimates, &lengths);
        }
        // Weights and order are the user's wish, and may cost what a small gain would.
        let wished = known.scene.settings.order == Order::Fifo
            || linux.speeds.keys().any(|id| (known.scene.groups[id].stake - 1.0).abs() > 1e-6);
        let allowance = if wished { known.scene.settings.min_gain.max(EQUAL) } else { EQUAL };
        if known.scene.settings.objective != Objective::Efficiency
            && judged.useful.0 < linux.useful.0 * (1.0 - allowance)
        {
            judged.flaw = Some(Flaw::SlowerThanLinux);
        }
        Some(judged)
    }

    fn with_lengths(
        known: &Knowledge,
        slots: &Partition,
        estimates: &[Estimate],
        lengths: &[f64],
    ) -> Self {
        let cycle: f64 = lengths.iter().sum();
        let shares: Vec<f64> = lengths.iter().map(|length| length / cycle).collect();
        let timed = || shares.iter().zip(estimates);
        let mut speeds = BTreeMap::new();
        let (mut claim, mut ignored) = (0.0, 0.0);
        for (slot, (share, Estimate { terms, speeds: own, .. })) in slots.iter().zip(timed()) {
            speeds.extend(slot.iter().zip(own).map(|(&id, speed)| (id, Speed(speed.0 * share))));
            claim += terms.claim.0;
            ignored += terms.claim.0 * terms.unevenness * disorder(known, terms, slot.len());
        }
        let useful =
            Cpus(timed().map(|(share, e)| share * e.terms.useful.0).sum::<f64>().max(1e-3));
        let errors = || timed().map(|(share, e)| share * e.terms.useful.0 * e.noise / useful.0);
        let power = timed().map(|(share, e)| Some(share * e.power?.0)).sum::<Option<f64>>();
        let power = power.map(Watts);
        let counted = power.filter(|_| known.scene.settings.objective != Objective::Throughput);
        Self {
            slots: slots.clone(),
            speeds,
            useful,
            cpus: timed().map(|(share, e)| Some(share * e.cpus?.0)).sum::<Option<f64>>().map(Cpus),
            power,
            merit: score(useful, counted) * claim / ignored,
            noise: errors().map(|error| error * error).sum::<f64>().sqrt(),
            hope: timed().map(|(share, e)| share * e.terms.useful.0 * e.hope / useful.0).sum(),
            windows: estimates.iter().map(|e| e.windows).min().unwrap_or(0),
            assumed: estimates.iter().any(|e| e.assumed),
            flaw: None,
            shares,
        }
    }

    /// The groups that get less than their due, and the first rule that this breaks.
    fn short_changed(&self, known: &Knowledge, linux: &Self) -> (Vec<GroupId>, Option<Flaw>) {
        let mut surplus: BTreeMap<u32, f64> = BTreeMap::new();
        for (id, speed) in &self.speeds {
            let due = (1.0 - USER_LOSS) * linux.speeds[id].0;
            let group = &known.scene.groups[id];
            *surplus.entry(group.spec.user).or_default() += group.cpus().0 * (speed.0 - due);
        }
        let (mut short, mut flaw) = (Vec::new(), None);
        for (id, speed) in &self.speeds {
            let (spec, most) = (&known.scene.groups[id].spec, known.scene.settings.max_slowdown);
            if speed.0 * most < linux.speeds[id].0 {
                flaw.get_or_insert(Flaw::Slows(*id));
            } else if surplus.len() > 1 && surplus[&spec.user] < 0.0 {
                flaw.get_or_insert(Flaw::Costs(*id));
            } else {
                continue;
            }
            short.push(*id);
        }
        (short, flaw)
    }

    /// Whether it is better than `other` by `margin`, and by `deviations` times their noise.
    pub fn beats(&self, other: &Self, margin: f64, deviations: f64) -> bool {
        let noise = (self.merit * self.noise).hypot(other.merit * other.noise);
        self.flaw.is_none()
            && self.merit - other.merit > (margin * other.merit).max(deviations * noise)
    }
}
