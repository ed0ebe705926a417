//! The thesis's candidates: every partition into k slots whose CPU usage lies between alpha and
//! twice alpha, for the largest k that has any.

use serde::Serialize;

/// The most groups that [`enumerate`] accepts. Ten can already give 42,526 candidates.
pub const EXHAUSTIVE_LIMIT: usize = 10;

/// Absorbs rounding, so that 0.1 + 0.2 meets a bound of 0.3.
const SLACK: f64 = 1e-9;

/// A partition to try.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Candidate {
    /// Its slots, ordered by their first group.
    pub slots: Vec<WeightedSlot>,
}

/// One slot of a [`Candidate`].
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct WeightedSlot {
    /// Indices into the list of usages, ascending.
    pub groups: Vec<usize>,
    /// The slot's CPU usage divided by alpha. The slot lasts gamma times this.
    pub weight: f64,
}

/// Input that [`enumerate`] refuses.
#[derive(Debug, thiserror::Error)]
pub enum EnumerateError {
    /// Too many groups, or none.
    #[error("exhaustive search takes 1 to {EXHAUSTIVE_LIMIT} groups, not {0}; use --search auto")]
    Size(usize),
    /// A usage that is no fraction of the machine.
    #[error("usage {0} is not a fraction of the machine; give values from 0 to 1")]
    Usage(f64),
    /// An alpha that is no fraction of the machine.
    #[error("alpha {0} is out of range; give a value above 0 and at most 1")]
    Alpha(f64),
}

/// Lists the candidates for groups that use these fractions of the machine when alone.
/// The last one is always the single slot: plain Linux.
pub fn enumerate(usage: &[f64], alpha: f64) -> Result<Vec<Candidate>, EnumerateError> {
    if !(1..=EXHAUSTIVE_LIMIT).contains(&usage.len()) {
        return Err(EnumerateError::Size(usage.len()));
    }
    if let Some(&bad) = usage.iter().find(|share| !(0.0..=1.0).contains(*share)) {
        return Err(EnumerateError::Usage(bad));
    }
    if !(alpha > 0.0 && alpha <= 1.0) {
        return Err(EnumerateError::Alpha(alpha));
    }
    let mut walk = Walk { usage, alpha, slots: Vec::new(), found: Vec::new() };
    let most = ((usage.iter().sum::<f64>() / alpha + SLACK) as usize).min(usage.len());
    for k in (2..=most).rev() {
        walk.place(0, k);
        if !walk.found.is_empty() {
            break;
        }
    }
    walk.slots = vec![(0..usage.len()).collect()];
    walk.keep();
    Ok(walk.found)
}

/// A depth-first walk that puts each group in an open slot or opens the next one, and so meets
/// each partition once.
struct Walk<'a> {
    usage: &'a [f64],
    alpha: f64,
    slots: Vec<Vec<usize>>,
    found: Vec<Candidate>,
}

impl Walk<'_> {
    fn load(&self, slot: &[usize]) -> f64 {
        slot.iter().map(|&group| self.usage[group]).sum()
    }

    fn keep(&mut self) {
        let slots = self.slots.iter().map(|groups| WeightedSlot {
            groups: groups.clone(),
            weight: self.load(groups) / self.alpha,
        });
        self.found.push(Candidate { slots: slots.collect() });
    }

    fn place(&mut self, group: usize, k: usize) {
        let open = self.slots.len();
        if open + self.usage.len() - group < k {
            return;
        }
        if group == self.usage.len() {
            if self.slots.iter().all(|slot| self.load(slot) >= self.alpha - SLACK) {
                self.keep();
            }
            return;
        }
        for slot in 0..k.min(open + 1) {
            self.slots.resize(open.max(slot + 1), Vec::new());
            self.slots[slot].push(group);
            if self.load(&self.slots[slot]) <= 2.0 * self.alpha + SLACK {
                self.place(group + 1, k);
            }
            self.slots[slot].pop();
        }
        self.slots.truncate(open);
    }
}
