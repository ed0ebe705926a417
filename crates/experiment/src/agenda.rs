//! Lays an experiment out as trials, interleaved so that a drifting machine favours no strategy.

use std::collections::BTreeSet;

use api::base::bad;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use serde::{Deserialize, Serialize};

use crate::file::{ALONE, Experiment, MOST_WORKLOADS, Method, Mix};

const MOST_TRIALS: usize = 100_000;

/// Slots of indices into a trial's workloads.
pub type Partition = Vec<Vec<usize>>;

/// One run of some workloads under one strategy.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// Names its files, and orders a mix's trials as the file does.
    pub id: String,
    pub round: u32,
    pub mix: String,
    pub strategy: String,
    pub workloads: Vec<String>,
    pub partition: Option<Partition>,
}

/// What the daemon calls a trial's workload.
pub fn group(member: usize) -> String {
    format!("job{}", member + 1)
}

/// A mix's workloads on a machine with this many CPUs.
fn members(mix: &Mix, cpus: usize) -> Vec<String> {
    let scaled = |each: f64| ((each * cpus as f64).round() as usize).clamp(2, MOST_WORKLOADS);
    let count = mix.per_cpu.map_or(mix.workloads.len(), scaled);
    mix.workloads.iter().cycle().take(count).cloned().collect()
}

/// Plain Linux, all apart, and others drawn at random: `most` in all, or every one if there are
/// fewer. Each number of slots is drawn as often, so crowded and sparse partitions both appear.
fn partitions(count: usize, most: usize) -> Vec<Partition> {
    const DRAWS_EACH: usize = 200;
    let mut random = Pcg64::seed_from_u64(count as u64);
    let mut found = BTreeSet::from([vec![(0..count).collect()]]);
    found.insert((0..count).map(|member| vec![member]).collect());
    for _ in 0..most * DRAWS_EACH {
        if found.len() >= most {
            break;
        }
        let mut slots: Partition = vec![Vec::new(); random.random_range(1..=count)];
        for member in 0..count {
            let at = random.random_range(0..slots.len());
            slots[at].push(member);
        }
        slots.retain(|slot| !slot.is_empty());
        slots.sort();
        found.insert(slots);
    }
    let mut found: Vec<Partition> = found.into_iter().collect();
    found.sort_by_key(Vec::len);
    found
}

/// One round of one mix, with ids that lack the round.
fn variants(experiment: &Experiment, at: usize, mix: &Mix, cpus: usize) -> Vec<Trial> {
    let all = members(mix, cpus);
    let mut variants: Vec<(&str, Vec<String>, Option<Partition>)> = Vec::new();
    for strategy in experiment.strategies_of(mix) {
        let each = match strategy.method() {
            Method::Partitions => {
                partitions(all.len(), experiment.partitions).into_iter().map(Some).collect()
            }
            _ => vec![None],
        };
        variants.extend(each.into_iter().map(|slots| (&*strategy.name, all.clone(), slots)));
    }
    let distinct: BTreeSet<&String> = all.iter().filter(|_| all.len() > 1).collect();
    variants.extend(distinct.into_iter().map(|name| (ALONE, vec![name.clone()], None)));
    // It comes last, so that results which were saved without it keep their ids.
    let plain = experiment.plain_of(mix);
    if variants.iter().all(|(strategy, ..)| *strategy != plain) {
        variants.push((plain, all.clone(), None));
    }
    let trial = |(number, (strategy, workloads, partition)): (usize, (&str, _, _))| Trial {
        id: format!("m{:02}-t{:04}", at + 1, number + 1),
        round: 0,
        mix: mix.name.clone(),
        strategy: strategy.into(),
        workloads,
        partition,
    };
    variants.into_iter().enumerate().map(trial).collect()
}

/// Every trial, in the order of running: round by round, and shuffled within each mix.
pub fn trials(experiment: &Experiment, cpus: usize) -> anyhow::Result<Vec<Trial>> {
    let (mut mixes, mut count) = (Vec::new(), 0);
    for (at, mix) in experiment.mixes.iter().enumerate() {
        mixes.push(variants(experiment, at, mix, cpus));
        count += mixes[at].len() * experiment.repeats as usize;
        if count > MOST_TRIALS {
            return Err(bad(format!(
                "that is over {MOST_TRIALS} trials; lower repeats or partitions"
            )));
        }
    }
    let mut trials = Vec::new();
    for round in 1..=experiment.repeats {
        let mut random = Pcg64::seed_from_u64(round.into());
        for mut variants in mixes.iter().cloned() {
            variants.shuffle(&mut random);
            let dated =
                |trial: Trial| Trial { id: format!("{}-r{round:04}", trial.id), round, ..trial };
            trials.extend(variants.into_iter().map(dated));
        }
    }
    Ok(trials)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_mixes_get_every_partition_and_large_ones_a_sample() {
        let bell: Vec<usize> = (1..=6).map(|count| partitions(count, 250).len()).collect();
        assert_eq!(bell, [1, 2, 5, 15, 52, 203]);
        let sample = partitions(10, 9);
        assert_eq!((sample.len(), sample[0].len(), sample[8].len()), (9, 1, 10));
        for slots in sample {
            assert_eq!(slots.concat().into_iter().collect::<BTreeSet<_>>(), (0..10).collect());
        }
    }

    #[test]
    fn a_mix_is_scaled_to_the_machine() {
        let workloads = ["a", "b", "c"].map(String::from).to_vec();
        let mix = Mix { workloads, per_cpu: Some(2.0), ..Mix::default() };
        assert_eq!(members(&mix, 1), ["a", "b"]);
        assert_eq!(members(&mix, 2), ["a", "b", "c", "a"]);
    }
}
