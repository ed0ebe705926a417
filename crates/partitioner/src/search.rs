//! Finds the partition whose slots cost least in sum: exactly for a few items, and by annealing
//! in bounded steps for many.

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use crate::sorter::Sorter;

/// Up to here every subset is costed, which takes 2^n costs and 3^n / 2 additions.
const EXACT_LIMIT: usize = 10;
/// The work in one call of [`Optimizer::improve`], in pairs of slot-mates looked at.
const STEP_WORK: usize = 1_000_000;
/// What costing one member takes beside its pairs, in the same unit.
const MEMBER_WORK: usize = 40;
/// The first temperature of a round, as a part of one item's share of the cost.
const HEAT: f64 = 0.01;
/// Sorting pays once an average slot has this many items.
const SORTED_FROM: usize = 4;
/// The part of the items that a shuffle moves, and the factor within which sizes are alike.
const SHUFFLED: f64 = 0.8;
const ALIKE: f64 = 1.05;

/// A search in progress. Items are `0..n`, and a cost function prices a slot of them.
#[derive(Debug)]
pub struct Optimizer {
    sizes: Vec<f64>,
    slots: Vec<Vec<usize>>,
    /// The last proposal, which the round under way has to beat.
    proposed: Vec<Vec<usize>>,
    /// Every other round starts afresh, from what a sorter makes of the items.
    afresh: bool,
    sorter: Option<Sorter>,
    steps_left: usize,
    random: Pcg64Mcg,
}

impl Optimizer {
    /// Starts a search for items that take up these fractions of the machine.
    pub fn new(sizes: Vec<f64>, seed: u64) -> Self {
        let (slots, proposed, random) = (Vec::new(), Vec::new(), Pcg64Mcg::seed_from_u64(seed));
        Self { sizes, slots, proposed, afresh: false, sorter: None, steps_left: 0, random }
    }

    /// Whether [`Optimizer::propose`] gives the optimum, with no need of [`Optimizer::improve`].
    pub fn is_exact(&self) -> bool {
        self.sizes.len() <= EXACT_LIMIT
    }

    /// Whether the round that the last proposal began has steps left.
    pub fn wants_steps(&self) -> bool {
        self.steps_left > 0
    }

    /// The best partition found so far. For many items this also begins a round of annealing.
    pub fn propose(&mut self, cost: impl Fn(&[usize]) -> f64) -> Vec<Vec<usize>> {
        if self.is_exact() {
            return exact(self.sizes.len(), cost);
        }
        // Annealing rarely opens or empties a slot, so other numbers of slots are tried outright.
        let full = (self.sizes.iter().sum::<f64>().ceil() as usize).max(1);
        let counts = [full - 1, full, full + 1, full + full / 2, self.sizes.len()];
        let mut options: Vec<_> = counts.iter().map(|&count| self.balanced(count)).collect();
        options.extend(
            [&self.proposed, &self.slots].into_iter().filter(|slots| !slots.is_empty()).cloned(),
        );
        let total = |slots: &[Vec<usize>]| slots.iter().map(|slot| cost(slot)).sum::<f64>();
        let priced = options.into_iter().map(|slots| (total(&slots), slots));
        self.slots = priced.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1;
        self.steps_left = self.steps_per_round();
        if self.sorter.is_none() {
            self.afresh = !self.afresh && self.sizes.len() >= SORTED_FROM * self.slots.len();
        }
        self.proposed.clone_from(&self.slots);
        self.slots.clone()
    }

    /// Works for one step, of about a millisecond. The costs may differ from the last step's.
    /// `clash` estimates what a pair of items adds to the cost of the slot that they share.
    pub fn improve(&mut self, cost: impl Fn(&[usize]) -> f64, clash: impl Fn(usize, usize) -> f64) {
        let Some(left) = self.steps_left.checked_sub(1) else { return };
        if self.afresh && left + 1 == self.steps_per_round() {
            let mut sorter = self
                .sorter
                .take()
                .unwrap_or_else(|| Sorter::new(&self.sizes, self.slots.len(), clash));
            match sorter.step(&mut self.random) {
                Some(slots) => self.slots = slots,
                None => return self.sorter = Some(sorter),
            }
        }
        self.steps_left = left;
        let price = |slot: &[usize]| if slot.is_empty() { 0.0 } else { cost(slot) };
        self.slots.push(Vec::new());
        let mut costs: Vec<f64> = self.slots.iter().map(|slot| price(slot)).collect();
        let share = costs.iter().sum::<f64>() / self.sizes.len() as f64;
        let temperature = HEAT * share * left as f64 / self.steps_per_round() as f64;
        let mut work = 0;
        while work < STEP_WORK {
            work += MEMBER_WORK;
            let [from, to] = [(); 2].map(|()| self.random.random_range(0..self.slots.len()));
            if from == to || self.slots[from].is_empty() {
                continue;
            }
            let (mut giver, mut taker) = (self.slots[from].clone(), self.slots[to].clone());
            let moved = giver.swap_remove(self.random.random_range(0..giver.len()));
            // Slots are mostly full, so most moves that pay are swaps of much the same size.
            if !taker.is_empty() && self.random.random_bool(0.85) {
                let draws = (0..self.random.random_range(1..=taker.len()))
                    .map(|_| self.random.random_range(0..taker.len()));
                let gap = |at: &usize| (self.sizes[taker[*at]] - self.sizes[moved]).abs();
                let nearest = draws.min_by(|a, b| gap(a).total_cmp(&gap(b)));
                giver.extend(nearest.map(|at| taker.swap_remove(at)));
            }
            taker.push(moved);
            work += [giver.len(), taker.len()].iter().map(|n| n * (n + MEMBER_WORK)).sum::<usize>();
            let (given, taken) = (price(&giver), price(&taker));
            let tolerated = -temperature * (1.0 - self.random.random::<f64>()).ln();
            if given + taken - costs[from] - costs[to] <= tolerated {
                (self.slots[from], self.slots[to]) = (giver, taker);
                (costs[from], costs[to]) = (given, taken);
            }
        }
        self.slots.retain(|slot| !slot.is_empty());
    }

    /// The best partition with most of its items exchanged for others of much the same
    /// size. It loads the machine alike, and shows the model pairs that it has not seen.
    pub fn shuffled(&mut self) -> Vec<Vec<usize>> {
        let mut by_size: Vec<usize> =
            (0..self.sizes.len()).filter(|_| self.random.random_bool(SHUFFLED)).collect();
        by_size.sort_by(|&a, &b| self.sizes[a].total_cmp(&self.sizes[b]));
        let mut stand_in: Vec<usize> = (0..self.sizes.len()).collect();
        let mut rest = &by_size[..];
        while let Some(&first) = rest.first() {
            let alike;
            (alike, rest) = rest.split_at(
                rest.partition_point(|&item| self.sizes[item] <= ALIKE * self.sizes[first]),
            );
            let mut others = alike.to_vec();
            others.shuffle(&mut self.random);
            alike.iter().zip(others).for_each(|(&item, other)| stand_in[item] = other);
        }
        self.proposed.iter().map(|slot| slot.iter().map(|&item| stand_in[item]).collect()).collect()
    }

    fn steps_per_round(&self) -> usize {
        (self.sizes.len().pow(2) / 4000).clamp(2, 16)
    }

    /// Deals the items, largest first, each to the emptiest of `count` slots.
    fn balanced(&self, count: usize) -> Vec<Vec<usize>> {
        let mut order: Vec<usize> = (0..self.sizes.len()).collect();
        order.sort_by(|&a, &b| self.sizes[b].total_cmp(&self.sizes[a]));
        let mut slots = vec![(0.0_f64, Vec::new()); count.max(1)];
        for item in order {
            if let Some((load, slot)) = slots.iter_mut().min_by(|a, b| a.0.total_cmp(&b.0)) {
                *load += self.sizes[item];
                slot.push(item);
            }
        }
        slots.into_iter().map(|(_, slot)| slot).filter(|slot| !slot.is_empty()).collect()
    }
}

/// Dynamic programming over subsets: the best partition of a set is its lowest item's slot, and
/// the best partition of the rest.
fn exact(items: usize, cost: impl Fn(&[usize]) -> f64) -> Vec<Vec<usize>> {
    let members = |set: usize| (0..items).filter(|item| set >> item & 1 == 1).collect::<Vec<_>>();
    let all = (1 << items) - 1;
    let mut costs = vec![0.0];
    let mut best = vec![(0.0, 0)];
    for set in 1..=all {
        costs.push(cost(&members(set)));
        let others = set & (set - 1);
        let mut choice = (costs[set], set);
        let mut rest = others;
        while rest > 0 {
            let total = costs[set ^ rest] + best[rest].0;
            if total < choice.0 {
                choice = (total, set ^ rest);
            }
            rest = (rest - 1) & others;
        }
        best.push(choice);
    }
    let (mut left, mut slots) = (all, Vec::new());
    while left > 0 {
        slots.push(members(best[left].1));
        left ^= best[left].1;
    }
    slots
}
