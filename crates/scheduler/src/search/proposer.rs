//! Where the search's candidates come from: the cheapest partitions, by what is measured and predicted.

use partitioner::{Optimizer, SlotTerms};
use types::{GroupId, Speed};

use super::{Partition, tidy};
use crate::estimate::knowledge::Knowledge;
use crate::groups::solo::Steadiness;
use crate::input::settings::Objective;

#[derive(Debug)]
pub(crate) struct Proposer {
    /// The optimizer's items: single groups, and all the tied groups as one.
    units: Partition,
    optimizer: Optimizer,
    /// The partition that is being tried, which the optimizer may not find again.
    again: Option<Partition>,
}

impl Proposer {
    pub fn new(known: &Knowledge, contenders: &[GroupId]) -> Self {
        let usage = |id: &GroupId| {
            (known.snapshot.groups[id].cpus().0 / known.snapshot.machine.capacity.0).min(1.0)
        };
        let (tied, free): (Vec<GroupId>, Vec<GroupId>) = contenders
            .iter()
            .partition(|id| known.snapshot.groups[id].solo.steadiness == Steadiness::Tied);
        let units = tidy(free.into_iter().map(|id| vec![id]).chain([tied]).collect());
        let sizes = units.iter().map(|unit| unit.iter().map(usage).sum()).collect();
        Self { units, optimizer: Optimizer::new(sizes, contenders[0].0), again: None }
    }

    /// Has this partition proposed next time too.
    pub fn retry(&mut self, slots: Option<Partition>) {
        self.again = slots;
    }

    /// The partitions worth a look now, most promising first.
    pub fn propose(&mut self, known: &Knowledge) -> Vec<Partition> {
        let Self { units, optimizer, again } = self;
        // Cheapest in energy and in time; with hope, to explore, and without, to settle.
        let mut goals = vec![(false, true), (false, false)];
        if known.has_energy() && known.snapshot.settings.objective != Objective::Throughput {
            goals.splice(0..0, [(true, true), (true, false)]);
        }
        if !optimizer.is_exact() {
            goals = vec![(false, false)];
        }
        let mut proposals = Vec::from_iter(again.take());
        for (by_energy, hopeful) in goals {
            let found = optimizer.propose(|slot| {
                let Some(estimate) = known.estimate(&expand(units, slot)) else {
                    return f64::INFINITY;
                };
                let watts = estimate.power.filter(|_| by_energy).map_or(1.0, |watts| watts.0);
                let hope = if hopeful { 1.0 + estimate.hope } else { 1.0 };
                estimate.terms.turn * watts / hope
            });
            let found = found.iter().map(|slot| expand(units, slot));
            proposals.push(if by_energy { tidy(found.collect()) } else { pooled(known, found) });
        }
        // All apart is the last resort, for when the cheapest partitions are unfair to someone.
        proposals.push(units.clone());
        proposals
    }

    /// A partition to run for what it teaches, where there are too many for hope to guide us.
    pub fn probe(&mut self, known: &Knowledge) -> Option<Partition> {
        let Self { units, optimizer, .. } = self;
        let can_learn = units.iter().flatten().any(|id| known.sees_caches(id))
            && known.forecast.has_more_to_learn();
        let slots = (can_learn && !optimizer.is_exact()).then(|| optimizer.shuffled())?;
        let slots = tidy(slots.iter().map(|slot| expand(units, slot)).collect());
        slots.iter().any(|slot| known.measurements.windows(slot) == 0).then_some(slots)
    }

    pub fn wants_thought(&self) -> bool {
        self.optimizer.wants_steps()
    }

    /// One step of annealing. It asks the model alone: almost no slot that it meets has run.
    pub fn think(&mut self, known: &Knowledge) {
        let Self { units, optimizer, .. } = self;
        let groups = units.concat();
        let Some(predictor) = known.forecast.model.predictor(&groups) else { return };
        let members: Vec<_> = groups.iter().map(|id| known.member(id, Speed(1.0))).collect();
        let mut next = 0..;
        let spans: Vec<Vec<usize>> =
            units.iter().map(|unit| next.by_ref().take(unit.len()).collect()).collect();
        let clash = |a: usize, b: usize| {
            spans[a]
                .iter()
                .flat_map(|&a| spans[b].iter().map(move |&b| (a, b)))
                .map(|(a, b)| predictor.clash(a, b))
                .sum()
        };
        let price = |slot: &[usize]| {
            let indices: Vec<usize> = slot.iter().flat_map(|&unit| &spans[unit]).copied().collect();
            let running = indices.iter().zip(predictor.speeds(&indices));
            let running = running.map(|(&at, speed)| partitioner::Member { speed, ..members[at] });
            SlotTerms::of(running).turn
        };
        optimizer.improve(price, clash);
    }
}

fn expand(units: &Partition, slot: &[usize]) -> Vec<GroupId> {
    let mut ids: Vec<GroupId> = slot.iter().flat_map(|&at| &units[at]).copied().collect();
    ids.sort();
    ids
}

/// Joins the slots of narrow groups. Linux shares CPUs among single threads as well as turns would, and with
/// no pauses. Their meter sees only CPU time, so any difference that it has found among such slots is noise.
fn pooled(known: &Knowledge, slots: impl Iterator<Item = Vec<GroupId>>) -> Partition {
    let is_plain = |id: &GroupId| {
        let group = &known.snapshot.groups[id];
        !group.may_spin() && !known.feels_company(id) && group.is_unweighted
    };
    let (plain, mut rest): (Partition, Partition) =
        slots.partition(|slot| slot.iter().all(is_plain));
    rest.push(plain.concat());
    tidy(rest)
}
