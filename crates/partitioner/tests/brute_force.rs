//! Enumeration and search, against a listing of every partition.
#![allow(clippy::unwrap_used)]

use std::collections::BTreeSet;

use partitioner::{EXHAUSTIVE_LIMIT, Optimizer, enumerate};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

type Partition = Vec<Vec<usize>>;

/// Gives each item each of n labels in turn, and keeps the distinct results.
fn every_partition(n: usize) -> BTreeSet<Partition> {
    let labelled = |code: usize| {
        let slot = |label| (0..n).filter(|&i| code / n.pow(i as u32) % n == label).collect();
        let mut slots: Partition = (0..n).map(slot).collect();
        slots.retain(|slot| !slot.is_empty());
        slots.sort();
        slots
    };
    (0..n.pow(n as u32)).map(labelled).collect()
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
    })]

    /// The reference works in whole twentieths, so sums that land on a bound are common and exact.
    #[test]
    fn enumeration_equals_brute_force(
        usage in prop::collection::vec(0..=20u32, 1..=6), alpha in 1..=20u32,
    ) {
        let n = usage.len();
        let load = |slot: &[usize]| slot.iter().map(|&g| usage[g]).sum::<u32>();
        let start = (usage.iter().sum::<u32>() / alpha).clamp(1, n as u32) as usize;
        let mut expected = every_partition(n);
        expected.retain(|p| {
            p.len() <= start && p.iter().all(|s| (alpha..=2 * alpha).contains(&load(s)))
        });
        let most = expected.iter().map(Vec::len).max();
        expected.retain(|p| Some(p.len()) == most);
        expected.insert(vec![(0..n).collect()]);

        let fractions: Vec<f64> = usage.iter().map(|&u| f64::from(u) / 20.0).collect();
        let found = enumerate(&fractions, f64::from(alpha) / 20.0).unwrap();
        for slot in found.iter().flat_map(|candidate| &candidate.slots) {
            let weight = f64::from(load(&slot.groups)) / f64::from(alpha);
            prop_assert!((slot.weight - weight).abs() < 1e-9);
        }
        let mut found: Vec<Partition> =
            found.into_iter().map(|c| c.slots.into_iter().map(|s| s.groups).collect()).collect();
        found.sort();
        prop_assert_eq!(found, expected.into_iter().collect::<Vec<_>>());
    }

    #[test]
    fn exact_search_equals_brute_force(costs in prop::collection::vec(1..100u32, 32)) {
        let cost = |slot: &[usize]| f64::from(costs[slot.iter().map(|i| 1 << i).sum::<usize>()]);
        let total = |p: &Partition| p.iter().map(|slot| cost(slot)).sum::<f64>();
        let best = every_partition(5).iter().map(total).fold(f64::INFINITY, f64::min);
        prop_assert_eq!(total(&Optimizer::new(vec![0.5; 5], 0).propose(cost)), best);
    }
}

#[test]
fn annealing_sorts_many_items_by_colour() {
    let clashes = |slot: &[usize]| {
        let pairs = slot.iter().flat_map(|a| slot.iter().map(move |b| (a / 10, b / 10)));
        pairs.filter(|(a, b)| a != b).count()
    };
    let cost = |slot: &[usize]| (slot.len() as f64 / 10.0).max(1.0) + clashes(slot) as f64 / 500.0;
    let mut search = Optimizer::new(vec![0.1; 40], 0);
    assert!(search.propose(cost).iter().any(|slot| clashes(slot) > 0));
    while search.wants_steps() {
        search.improve(cost, |a, b| cost(&[a, b]) - 1.0);
    }
    let found = search.propose(cost);
    assert!(found.iter().all(|slot| clashes(slot) == 0), "{found:?}");
    assert_eq!(found.concat().into_iter().collect::<BTreeSet<_>>(), (0..40).collect());
}

#[test]
fn bad_input_is_refused() {
    assert!(enumerate(&[0.2; EXHAUSTIVE_LIMIT + 1], 0.5).is_err());
    assert!(enumerate(&[], 0.5).is_err());
    assert!(enumerate(&[f64::NAN], 0.5).is_err());
    assert!(enumerate(&[0.5], 0.0).is_err());
}
