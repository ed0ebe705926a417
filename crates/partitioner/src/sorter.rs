//! Sorts many items into evenly loaded slots so that clashing pairs are apart.
//!
//! Annealing on the true cost cannot do this: slots are full, so a large item can never move.
//! Here the load is a soft limit that hardens as the temperature falls, and a pairwise cost makes
//! each move a hundred times cheaper.

use rand::RngExt;
use rand_pcg::Pcg64Mcg;

/// Sweeps over all items, in all and in one step.
const SWEEPS: usize = 300;
const SWEEP_WORK: usize = 1_500_000;
/// In units of the chance difference between slots, as one item sees them.
const FIRST_HEAT: f64 = 0.9;
const LAST_HEAT: f64 = 0.1;
const FIRST_STIFFNESS: f64 = 4.0;
/// The last sweeps do nothing but even out the load.
const LEVELLING: usize = 10;
const LAST_STIFFNESS: f64 = 4000.0;

#[derive(Debug)]
pub(crate) struct Sorter {
    sizes: Vec<f64>,
    /// `clashes[i][j]`: the harm of sharing a slot, per unit of `j`'s size, less `j`'s mean.
    clashes: Vec<Vec<f64>>,
    /// `felt[slot][j]`: the sum of those over the slot's items.
    felt: Vec<Vec<f64>>,
    loads: Vec<f64>,
    homes: Vec<Option<usize>>,
    unit: f64,
    sweep: usize,
}

impl Sorter {
    /// `clash` is symmetric, and gives what a pair adds to the cost of the slot that it shares.
    pub fn new(sizes: &[f64], slots: usize, clash: impl Fn(usize, usize) -> f64) -> Self {
        let (n, total) = (sizes.len(), sizes.iter().sum::<f64>());
        let row = |i| (0..n).map(|j| if i == j { 0.0 } else { clash(i, j) / sizes[j] }).collect();
        let mut clashes: Vec<Vec<f64>> = (0..n).map(row).collect();
        let mut squares = 0.0;
        for j in 0..n {
            let mean = clashes.iter().map(|row| row[j]).sum::<f64>() / total;
            for (i, row) in clashes.iter_mut().enumerate().filter(|(i, _)| *i != j) {
                row[j] -= mean * sizes[i];
                squares += row[j] * row[j];
            }
        }
        Self {
            sizes: sizes.iter().map(|size| size * slots as f64 / total).collect(),
            clashes,
            felt: vec![vec![0.0; n]; slots],
            loads: vec![0.0; slots],
            homes: vec![None; n],
            unit: (squares / (n * slots) as f64).sqrt().max(1e-9),
            sweep: 0,
        }
    }

    /// Works for about a millisecond. Returns the slots when it has finished.
    pub fn step(&mut self, random: &mut Pcg64Mcg) -> Option<Vec<Vec<usize>>> {
        let n = self.sizes.len();
        for _ in 0..(SWEEP_WORK / (n * (n + 20 * self.loads.len()))).max(1) {
            let done = self.sweep as f64 / SWEEPS as f64;
            let heat = FIRST_HEAT + (LAST_HEAT - FIRST_HEAT) * done.min(1.0);
            let stiffness =
                FIRST_STIFFNESS * (LAST_STIFFNESS / FIRST_STIFFNESS).powf(done.min(1.0).powi(6));
            (0..n).for_each(|item| self.rehome(item, heat, stiffness, random));
            self.sweep += 1;
            if self.sweep == SWEEPS + LEVELLING {
                let slot = |slot| (0..n).filter(|&item| self.homes[item] == Some(slot)).collect();
                return Some(
                    (0..self.loads.len())
                        .map(slot)
                        .filter(|s: &Vec<usize>| !s.is_empty())
                        .collect(),
                );
            }
        }
        None
    }

    /// Draws a slot for the item, with odds that fall exponentially with its cost there.
    fn rehome(&mut self, item: usize, heat: f64, stiffness: f64, random: &mut Pcg64Mcg) {
        let old = self.homes[item];
        let drawn = |slot: usize| {
            let load = self.loads[slot] - if old == Some(slot) { self.sizes[item] } else { 0.0 };
            let gumbel = (-random.random::<f64>().ln()).ln();
            (self.felt[slot][item] / self.unit + stiffness * load + heat * gumbel, slot)
        };
        let new =
            (0..self.loads.len()).map(drawn).min_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1);
        if new == old {
            return;
        }
        self.homes[item] = new;
        for (slot, sign) in [(old, -1.0), (new, 1.0)] {
            let Some(slot) = slot else { continue };
            self.loads[slot] += sign * self.sizes[item];
            self.felt[slot]
                .iter_mut()
                .zip(&self.clashes[item])
                .for_each(|(felt, clash)| *felt += sign * clash);
        }
    }
}
