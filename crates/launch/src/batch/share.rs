//! One fitted job's share of the CPUs, and whether it is still kept there.

use std::time::Instant;

use api::base::proc_root;
use types::CpuSet;

use crate::fitting::activity::Activity;
use crate::tree::Tree;

/// A job's demand is taken to be that of its share if it is within this part of it.
pub const SLACK: f64 = 0.25;
/// A job is let go once it has suffered at so many looks in a row.
const STRIKES: u32 = 3;

pub struct JobShare {
    pub cpus: CpuSet,
    pub began: Instant,
    /// The CPUs that its job wanted at the last look. Until then it is taken to fill the share.
    pub wanted: f64,
    /// It is still kept on those CPUs.
    pub is_confined: bool,
    /// Letting go misses a process that is just being born, and a thread that has been calmed onto a part of the
    /// share. So later looks do it again. A thread on a share of one CPU may have pinned itself, and gets just one.
    may_have_stragglers: bool,
    strikes: u32,
    activity: Activity,
}

impl JobShare {
    pub fn new(cpus: CpuSet, is_confined: bool) -> Self {
        let (wanted, began) = (cpus.len() as f64, Instant::now());
        let (may_have_stragglers, strikes, activity) = Default::default();
        Self { cpus, began, wanted, is_confined, may_have_stragglers, strikes, activity }
    }

    pub fn is_suffering(&self) -> bool {
        self.strikes > 0
    }

    pub fn needs_looks(&self) -> bool {
        self.is_confined || self.may_have_stragglers
    }

    /// Gives `all` the CPUs to each thread of its job that has just the share. Any other has pinned itself.
    pub fn let_go(&mut self, tree: &Tree, all: &CpuSet) {
        self.may_have_stragglers = std::mem::take(&mut self.is_confined) || self.cpus.len() > 1;
        self.strikes = 0;
        for process in &tree.0 {
            host::replace_affinity(proc_root(), process.pid, &self.cpus, all);
        }
    }

    /// Lets its job go if that keeps having more busy threads than the share, or wanting all of the share while
    /// other CPUs `are_idler`. In the first case it returns how many threads.
    pub fn look(&mut self, tree: &Tree, all: &CpuSet, are_idler: bool) -> Option<usize> {
        if self.may_have_stragglers {
            self.let_go(tree, all);
            return None;
        }
        self.wanted = self.activity.look(&tree.0)?.concat().iter().sum();
        let size = self.cpus.len() as f64;
        let is_wider = self.wanted > size + (size + 1.0) * SLACK;
        let suffers = is_wider || are_idler && self.wanted > size * (1.0 - SLACK);
        self.strikes = if suffers { self.strikes + 1 } else { 0 };
        (self.strikes >= STRIKES).then(|| self.let_go(tree, all))?;
        is_wider.then_some(self.wanted.round() as usize)
    }
}
