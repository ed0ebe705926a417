//! Works out the turns of the jobs that span nodes. Every node has the same list, and gets the same answer.

use std::collections::{BTreeMap, HashMap};

use scheduler::Turn;

#[derive(Default)]
struct Node {
    /// A bit for each turn that a job has here.
    taken: u32,
    has_local_jobs: bool,
    /// A node that jobs connect this one with, on the way to the one that stands for them all.
    leader: usize,
}

fn leader(nodes: &mut [Node], mut at: usize) -> usize {
    while nodes[at].leader != at {
        nodes[at].leader = nodes[nodes[at].leader].leader;
        at = nodes[at].leader;
    }
    at
}

/// `jobs` are all that run, with their nodes. Each job on several nodes gets the first turn that is free on all
/// of them, or `None` if there is none. Jobs that are connected through shared nodes have one cycle, which leaves a
/// turn free on each of those nodes that has local jobs.
pub fn assign<K: Ord + Clone>(jobs: &BTreeMap<K, Vec<&str>>) -> BTreeMap<K, Option<Turn>> {
    let (mut numbers, mut nodes) = (HashMap::new(), Vec::new());
    let mut places = Vec::new();
    for (job, names) in jobs {
        let mut ours: Vec<usize> = names
            .iter()
            .map(|name| {
                *numbers.entry(*name).or_insert_with(|| {
                    nodes.push(Node { leader: nodes.len(), ..Node::default() });
                    nodes.len() - 1
                })
            })
            .collect();
        ours.sort_unstable();
        ours.dedup();
        match ours[..] {
            [] => {}
            [only] => nodes[only].has_local_jobs = true,
            [first, ..] => {
                let place =
                    ours.iter().fold(0, |taken, at| taken | nodes[*at].taken).trailing_ones();
                // The last turn is kept for local jobs.
                let place = (place < Turn::MOST - 1).then_some(place);
                for at in ours {
                    nodes[at].taken |= place.map_or(0, |place| 1 << place);
                    let theirs = leader(&mut nodes, at);
                    nodes[theirs].leader = leader(&mut nodes, first);
                }
                places.push((job, first, place));
            }
        }
    }
    let mut cycles = vec![0; nodes.len()];
    for at in 0..nodes.len() {
        let Node { taken, has_local_jobs, .. } = nodes[at];
        let needed =
            (u32::BITS - taken.leading_zeros()).max(taken.count_ones() + u32::from(has_local_jobs));
        let cycle = &mut cycles[leader(&mut nodes, at)];
        *cycle = needed.max(*cycle);
    }
    let turn = |(job, first, place): (&K, usize, Option<u32>)| {
        (
            job.clone(),
            place.and_then(|place| Turn::new(place + 1, cycles[leader(&mut nodes, first)])),
        )
    };
    places.into_iter().map(turn).collect()
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use rand::seq::SliceRandom;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn turns(jobs: &[&'static str]) -> Vec<String> {
        let jobs = jobs.iter().map(|nodes| nodes.split(' ').collect()).enumerate().collect();
        assign(&jobs)
            .values()
            .map(|turn| turn.map_or("none".into(), |turn| turn.to_string()))
            .collect()
    }

    #[test]
    fn jobs_that_share_no_node_share_a_turn_and_local_jobs_are_left_one() {
        assert_eq!(turns(&["a b", "c d", "b c", "x y"]), ["1/2", "1/2", "2/2", "1/1"]);
        assert_eq!(turns(&["a b", "c d", "b c", "a", "a"]), ["1/2", "1/2", "2/2"]);
        assert_eq!(turns(&["a b", "c d", "b c", "b b"]), ["1/3", "1/3", "2/3"]);
        assert_eq!(turns(&["a b"; 16])[14..], ["15/15", "none"]);
    }

    #[test]
    fn a_thousand_nodes_agree_on_the_turns_of_five_thousand_jobs() {
        let names: Vec<String> = (0..1000).map(|node| format!("n{node}")).collect();
        let mut random = rand_pcg::Pcg64::seed_from_u64(1);
        let mut nodes = |job| {
            let width = [1, 1, 1, 2, 4][job % 5];
            (job, (0..width).map(|_| &*names[random.random_range(0..1000)]).collect::<Vec<_>>())
        };
        let mut jobs: BTreeMap<usize, Vec<&str>> = (0..5000).map(&mut nodes).collect();
        let first = assign(&jobs);
        for _ in &names {
            jobs.values_mut().for_each(|nodes| nodes.shuffle(&mut random));
            assert_eq!(assign(&jobs), first);
        }
        let mut held = BTreeSet::new();
        for (job, turn) in first.iter().filter_map(|(job, turn)| Some((job, turn.as_ref()?))) {
            let nodes: BTreeSet<_> = jobs[job].iter().collect();
            assert!(nodes.into_iter().all(|node| held.insert((node, turn.to_string()))));
        }
        assert!(first.values().flatten().count() > 1950);
    }
}
