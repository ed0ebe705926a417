//! Finds the partition whose slots cost least in sum: exactly for a few items, and by annealing
//! in bounded steps for many.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

/// Up to here every subset is costed, which takes 2^n costs and 3^n / 2 additions.
const EXACT_LIMIT: usize = 10;
/// The work in one call of [`Search::improve`], in pairs of slot-mates looked at.
const STEP_WORK: usize = 1_000_000;
/// What costing one member takes beside its pairs, in the same unit.
const MEMBER_WORK: usize = 40;
/// The first temperature of a round, as a part of one item's share of the cost.
const HEAT: f64 = 0.02;

/// A search in progress. Items are `0..n`, and a cost function prices a slot of them.
#[derive(Debug)]
pub struct Search {
    sizes: Vec<f64>,
    slots: Vec<Vec<usize>>,
    steps_left: usize,
    random: Pcg64Mcg,
}

impl Search {
    /// Starts a search for items that take up these fractions of the machine.
    pub fn new(sizes: Vec<f64>, seed: u64) -> Self {
        Self { sizes, slots: Vec::new(), steps_left: 0, random: Pcg64Mcg::seed_from_u64(seed) }
    }

    /// Whether [`Search::propose`] gives the optimum, with no need of [`Search::improve`].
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
        options.extend((!self.slots.is_empty()).then(|| self.slots.clone()));
        let total = |slots: &[Vec<usize>]| slots.iter().map(|slot| cost(slot)).sum::<f64>();
        let priced = options.into_iter().map(|slots| (total(&slots), slots));
        self.slots = priced.min_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default().1;
        self.steps_left = self.steps_per_round();
        self.slots.clone()
    }

    /// Anneals for one step, of about a millisecond. The costs may differ from the last step's.
    pub fn improve(&mut self, cost: impl Fn(&[usize]) -> f64) {
        let Some(left) = self.steps_left.checked_sub(1) else { return };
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
            // Slots are mostly full, so most moves that pay are swaps.
            if !taker.is_empty() && self.random.random_bool(0.75) {
                giver.push(taker.swap_remove(self.random.random_range(0..taker.len())));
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

    fn steps_per_round(&self) -> usize {
        (self.sizes.len().pow(2) / 1500).clamp(2, 40)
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
