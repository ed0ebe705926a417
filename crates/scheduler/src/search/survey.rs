//! The planner for `matrix --measure`: runs every pair of groups together.

use types::GroupId;

use super::{Next, Partition};
use crate::estimate::knowledge::Knowledge;
use crate::input::tuning::PATIENCE;

/// Windows of each pair.
const WINDOWS: u32 = 4;

#[derive(Debug, Default)]
pub(crate) struct Survey {
    cycles_left: usize,
}

impl Survey {
    pub fn of(groups: usize) -> Self {
        Self { cycles_left: (PATIENCE * WINDOWS) as usize * groups }
    }

    pub fn is_on(&self) -> bool {
        self.cycles_left > 0
    }

    /// The next round, if one is left: each group alone, and then the pairs that lack windows.
    pub fn next(&mut self, known: &Knowledge, contenders: &[GroupId]) -> Option<Next> {
        self.cycles_left = self.cycles_left.checked_sub(1)?;
        let pending = known.unevaluated(contenders);
        if !pending.is_empty() {
            return Some(Next::Evaluate(pending));
        }
        let (mut free, mut slots) = (contenders.to_vec(), Partition::new());
        while let Some(last) = free.pop() {
            let lacking = |id: &GroupId| known.measurements.windows(&[*id, last]) < WINDOWS;
            let mate = free.iter().position(lacking).map(|at| free.remove(at));
            slots.push(mate.into_iter().chain([last]).collect());
        }
        if slots.len() == contenders.len() {
            self.cycles_left = 0;
            return None;
        }
        Some(Next::Try(slots))
    }
}
