//! The planner for `--search exhaustive`, which is the thesis's method. It predicts nothing: it evaluates
//! every group, runs every partition within the bounds, and chooses among those.

use partitioner::enumerate;
use types::GroupId;

use super::evaluation::Evaluation;
use super::{Next, Partition};
use crate::estimate::knowledge::Knowledge;
use crate::input::tuning::LEAST_WINDOWS;

#[derive(Debug, Default)]
pub(crate) struct Exhaustive {
    /// The candidates left to run, the next one last. `None` until the groups have been evaluated.
    queue: Option<Vec<Partition>>,
    /// The one that ran last.
    pub ran: Option<Partition>,
}

fn candidates(known: &Knowledge, contenders: &[GroupId]) -> Vec<Partition> {
    let usage = Vec::from_iter(contenders.iter().map(|id| known.snapshot.load(&[*id]).min(1.0)));
    // Registration refuses the group that would make enumeration fail.
    let all = enumerate(&usage, known.snapshot.settings.alpha).unwrap_or_default();
    let ids = |groups: &[usize]| groups.iter().map(|&index| contenders[index]).collect();
    let each =
        all.iter().rev().skip(1).map(|it| it.slots.iter().map(|slot| ids(&slot.groups)).collect());
    each.flat_map(|slots| std::iter::repeat_n(slots, LEAST_WINDOWS as usize)).collect()
}

impl Exhaustive {
    /// What must run before anything can be compared with `best` and `linux`, if anything must.
    pub fn first(known: &Knowledge, best: &Evaluation, linux: &Evaluation) -> Option<Next> {
        let unmeasured =
            |it: &Evaluation| (it.windows < LEAST_WINDOWS).then(|| Next::Try(it.slots.clone()));
        let pending = Some(known.unevaluated(&linux.slots[0])).filter(|all| !all.is_empty());
        pending.map(Next::Evaluate).or(unmeasured(linux)).or(unmeasured(best))
    }

    pub fn next(&mut self, known: &Knowledge, contenders: &[GroupId]) -> Option<Next> {
        self.ran = self.queue.get_or_insert_with(|| candidates(known, contenders)).pop();
        self.ran.clone().map(Next::Try)
    }
}
