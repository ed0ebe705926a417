//! What a slot is worth, how long it should last, and the score of a partition.

use types::{Cpus, Speed, Watts};

/// A slot must last long enough for its slowest member to make this part of the mean progress.
/// Without it, a slot that starves one group (cut off from the other end of its pipe) looks cheap.
const LEAST_PROGRESS: f64 = 0.25;
/// Keeps the turn of a slot that does no work finite.
const LEAST_SPEED: f64 = 1e-3;

/// A group, as it runs in one slot.
#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// What it uses when alone.
    pub solo: Cpus,
    /// Its speed in this slot.
    pub speed: Speed,
    /// Its claim to time, against other groups' weights.
    pub weight: f64,
}

/// The sums over one slot's members.
#[derive(Clone, Copy, Debug)]
pub struct SlotTerms {
    /// The sum of solo CPUs.
    pub demand: Cpus,
    /// The sum of speed x solo CPUs, which is the thesis's CPU usage x useful work.
    pub useful: Cpus,
    /// The sum of weight x solo CPUs.
    pub claim: Cpus,
    /// Seconds for every member to do as many seconds of solo work as its weight. The turns of a
    /// partition add up to the time that it needs for a batch of equal jobs, so search minimises
    /// their sum, and slots get lengths in proportion to them.
    pub turn: f64,
    /// The highest weight over the mean weight. A slot cannot favour one member over another, so
    /// above 1 it fails to honour their weights.
    pub unevenness: f64,
}

impl SlotTerms {
    /// Adds up a slot, which must have a member.
    pub fn of(members: impl IntoIterator<Item = Member>) -> Self {
        let (mut demand, mut useful, mut claim) = (0.0, 0.0, 0.0);
        let (mut heaviest, mut slowest) = (0.0_f64, f64::INFINITY);
        for Member { solo, speed, weight } in members {
            demand += solo.0;
            useful += solo.0 * speed.0;
            claim += solo.0 * weight;
            heaviest = heaviest.max(weight);
            slowest = slowest.min(speed.0);
        }
        let pace = (useful / demand).min(slowest / LEAST_PROGRESS).max(LEAST_SPEED);
        Self {
            demand: Cpus(demand),
            useful: Cpus(useful),
            claim: Cpus(claim),
            turn: heaviest / pace,
            unevenness: heaviest * demand / claim,
        }
    }
}

/// CPU usage x useful work / energy, over one second. Without a reading of power the denominator
/// is that second.
pub fn score(useful: Cpus, power: Option<Watts>) -> f64 {
    useful.0 / power.map_or(1.0, |watts| watts.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn slot(members: &[(f64, f64, f64)]) -> SlotTerms {
        SlotTerms::of(members.iter().map(|&(solo, speed, weight)| Member {
            solo: Cpus(solo),
            speed: Speed(speed),
            weight,
        }))
    }

    #[test]
    fn spinning_earns_nothing() {
        let terms = slot(&[(2.0, 0.125, 1.0), (2.0, 0.125, 1.0)]);
        assert_eq!((terms.useful, terms.turn), (Cpus(0.5), 8.0));
        assert_eq!(score(terms.useful, Some(Watts(10.0))), 0.05);
    }

    #[test]
    fn a_starved_member_makes_the_slot_dear() {
        assert_eq!(slot(&[(2.0, 1.0, 1.0), (0.1, 0.01, 1.0)]).turn, 25.0);
    }

    #[test]
    fn unequal_weights_cost_less_apart() {
        let together = slot(&[(2.0, 0.5, 3.0), (2.0, 0.5, 1.0)]);
        let apart = slot(&[(2.0, 1.0, 3.0)]).turn + slot(&[(2.0, 1.0, 1.0)]).turn;
        assert_eq!((together.turn, together.unevenness, apart), (6.0, 1.5, 4.0));
    }
}
