//! Judges a partition: divides time among its slots, scores it, and holds it to the rules of
//! fairness against plain Linux.

use std::collections::BTreeMap;

use partitioner::score;
use types::{Cpus, GroupId, Speed, Watts};

use super::{Partition, fairness};
use crate::estimate::knowledge::{Estimate, Knowledge};
use crate::input::settings::{Objective, SearchMode};
use crate::input::tuning::{LEAST_WINDOWS, NEARLY_ALL, PATIENCE, SURE, USER_LOSS};
use crate::timetable::table::Way;

#[derive(Clone, Debug)]
pub(crate) struct Evaluation {
    pub slots: Partition,
    pub ways: Vec<Way>,
    /// Each slot's part of the time.
    pub shares: Vec<f64>,
    /// Each group's speed over a whole cycle.
    pub speeds: BTreeMap<GroupId, Speed>,
    pub useful: Cpus,
    pub cpus: Option<Cpus>,
    pub power: Option<Watts>,
    /// What the objective maximises, less what the partition ignores of weights.
    pub merit: f64,
    /// The standard error of `merit`, as a part of it.
    pub noise: f64,
    /// The part by which `merit` would rise if every slot were as good as can be hoped.
    pub hope: f64,
    /// The part by which it may be wrong either way, since some group has never run alone.
    pub doubt: f64,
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

/// The thesis's weight of a slot: its part of the machine over alpha.
pub(crate) fn thesis_weight(known: &Knowledge, slot: &[GroupId]) -> f64 {
    let usage =
        |id| (known.snapshot.groups[id].cpus().0 / known.snapshot.machine.capacity.0).min(1.0);
    slot.iter().map(usage).sum::<f64>() / known.snapshot.settings.alpha
}

impl Evaluation {
    /// All at once, and none calmed. `None` until every group has been introduced.
    pub fn of_linux(known: &Knowledge, contenders: &[GroupId]) -> Option<Self> {
        let estimate = known.estimate_in(contenders, Way::Plain)?;
        Some(Self::with_lengths(known, &vec![contenders.to_vec()], &[estimate], &[1.0]))
    }

    /// Judges `slots`, each in its best way, against `linux`.
    pub fn of(known: &Knowledge, slots: &Partition, linux: &Self) -> Option<Self> {
        let estimates: Vec<Estimate> =
            slots.iter().map(|slot| known.estimate(slot)).collect::<Option<_>>()?;
        let length =
            |(slot, estimate): (&Vec<GroupId>, &Estimate)| match known.snapshot.settings.search {
                _ if !known.snapshot.settings.schedule.is_empty() => 1.0,
                SearchMode::Exhaustive => {
                    let claim = estimate.terms.claim.0 / estimate.terms.demand.0;
                    thesis_weight(known, slot) * claim
                }
                SearchMode::Auto => estimate.terms.turn,
            };
        let mut lengths: Vec<f64> = slots.iter().zip(&estimates).map(length).collect();
        fairness::divide(&known.snapshot, slots, &mut lengths);
        let mut judged = Self::with_lengths(known, slots, &estimates, &lengths);
        if slots.len() == 1 {
            return Some(judged);
        }
        for step in 0..=fairness::STEPS {
            let (short, flaw) = judged.short_changed(known, linux);
            if short.is_empty() || step == fairness::STEPS {
                judged.flaw = flaw;
                break;
            }
            for (slot, length) in slots.iter().zip(&mut lengths) {
                // A little more than is lacking, since the cycle grows too.
                let lack = slot.iter().filter_map(|id| short.get(id)).copied().reduce(f64::max);
                *length *= lack.map_or(1.0, |lack| (lack * 1.02).min(2.0));
            }
            judged = Self::with_lengths(known, slots, &estimates, &lengths);
        }
        // Weights are the user's wish, and may cost what another user's gain may.
        let is_even = slots.iter().flatten().all(|id| known.snapshot.groups[id].is_unweighted);
        let allowance = if is_even { known.snapshot.settings.min_gain } else { USER_LOSS };
        if known.snapshot.settings.objective != Objective::Efficiency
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
            ignored += terms.claim.0 * terms.unevenness;
        }
        let useful =
            Cpus(timed().map(|(share, e)| share * e.terms.useful.0).sum::<f64>().max(1e-3));
        let errors = || timed().map(|(share, e)| share * e.terms.useful.0 * e.noise / useful.0);
        let power = timed().map(|(share, e)| Some(share * e.power?.0)).sum::<Option<f64>>();
        let power = power.map(Watts);
        let counted = power.filter(|_| known.snapshot.settings.objective != Objective::Throughput);
        Self {
            slots: slots.clone(),
            ways: estimates.iter().map(|e| e.way).collect(),
            doubt: timed().map(|(share, e)| share * e.doubt).sum(),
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

    /// The groups that get less than their due, with the factor that each lacks, and the first rule
    /// that this breaks.
    fn short_changed(
        &self,
        known: &Knowledge,
        linux: &Self,
    ) -> (BTreeMap<GroupId, f64>, Option<Flaw>) {
        let mut users: BTreeMap<u32, (f64, f64)> = BTreeMap::new();
        for (id, speed) in &self.speeds {
            let group = &known.snapshot.groups[id];
            let (due, got) = users.entry(group.spec.user).or_default();
            *due += group.cpus().0 * (1.0 - USER_LOSS) * linux.speeds[id].0;
            *got += group.cpus().0 * speed.0;
        }
        let (mut short, mut flaw) = (BTreeMap::new(), None);
        for (id, speed) in &self.speeds {
            let own = linux.speeds[id].0 / (speed.0 * known.snapshot.settings.max_slowdown);
            let (due, got) = users[&known.snapshot.groups[id].spec.user];
            let (lack, broken) = match own > 1.0 || users.len() == 1 {
                true => (own, Flaw::Slows(*id)),
                false => (due / got, Flaw::Costs(*id)),
            };
            if lack > 1.0 {
                flaw.get_or_insert(broken);
                short.insert(*id, lack);
            }
        }
        (short, flaw)
    }

    /// Whether it does nearly all that any partition could.
    pub fn is_full(&self, ceiling: Option<f64>) -> bool {
        ceiling.is_some_and(|most| self.merit >= NEARLY_ALL * most)
    }

    /// Whether it keeps to the groups' weights. Call it only where energy does not count.
    pub fn is_even(&self) -> bool {
        self.merit >= NEARLY_ALL * self.useful.0
    }

    pub fn takes_turns(&self) -> bool {
        self.slots.len() > 1
    }

    pub fn is_linux(&self) -> bool {
        self.ways == [Way::Plain]
    }

    /// The merit that a `rival` must pass. Pauses must be worth `min_gain`.
    pub fn bar(&self, rival: &Self, min_gain: f64) -> f64 {
        match (!self.takes_turns(), !rival.takes_turns()) {
            (true, _) => self.merit * (1.0 + min_gain),
            (_, true) => self.merit / (1.0 + min_gain),
            _ => self.merit,
        }
    }

    /// Whether this is to be enforced instead of `best`. Only a prediction gives way to a prediction.
    ///
    /// Many partitions are tried and some get lucky, so turns must lead by more than the noise. So does
    /// plain Linux have lucky spells. Turns that reach the `ceiling` risk nothing, and need less proof.
    pub fn replaces(&self, best: &Self, min_gain: f64, ceiling: Option<f64>) -> bool {
        let windows = if self.is_linux() { PATIENCE } else { LEAST_WINDOWS };
        let deviations = match (best.is_linux(), !self.takes_turns()) {
            _ if best.windows == 0 => 0.0,
            (true, _) if !self.is_full(ceiling) => SURE + 1.0,
            (_, true) => 0.0,
            _ => SURE / 2.0,
        };
        let noise = (self.merit * self.noise).hypot(best.merit * best.noise);
        self.flaw.is_none()
            && (best.windows == 0 || self.windows >= windows)
            && self.merit > best.bar(self, min_gain)
            && (deviations == 0.0 || self.merit - best.merit > deviations * noise)
    }
}
