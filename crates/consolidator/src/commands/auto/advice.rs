//! What users can do themselves for a program that `auto` cannot help.

use std::collections::BTreeMap;

use api::base::{bad, proc_root, tame_line};
use api::config::Config;
use host::{GangScanner, ScanRequest};

pub const RESTART: &str = "`consolidator fit CMD` starts a program with as many threads as there is room for, and needs no root. \
    `consolidator compare CMD` times that first.";
/// The daemon would have taken a gang that has been seen so many times.
const LOOKS: u32 = 3;

/// Finds the user's gangs that are short of CPUs, and have nothing to take turns with.
pub struct LoneGangs {
    scanner: GangScanner,
    request: ScanRequest,
    /// How often each has been seen, by its first process.
    seen: BTreeMap<i32, u32>,
    has_advised: bool,
}

impl LoneGangs {
    pub fn new(below: Option<i32>) -> anyhow::Result<Self> {
        let (mut scope, mut request) =
            (Config::default().scope().map_err(bad)?, ScanRequest::default());
        scope.below = below;
        (request.scopes, request.has_rivals, request.has_quota_bound) = (vec![scope], true, true);
        let scanner = GangScanner::new(proc_root(), host::cpus(proc_root())?.0.len());
        Ok(Self { scanner, request, seen: BTreeMap::new(), has_advised: false })
    }

    /// Call while the daemon holds no gang. It has something to say once.
    pub fn look(&mut self) -> Option<String> {
        (!self.has_advised && self.scanner.debt().is_zero()).then_some(())?;
        let (result, before) = (self.scanner.look(&self.request), std::mem::take(&mut self.seen));
        let mut gangs = result.gangs.iter().chain(&result.left);
        let count = |pid| (pid, before.get(&pid).unwrap_or(&0) + 1);
        self.seen = gangs.clone().map(|gang| count(gang.pids[0])).collect();
        let gang = gangs.find(|gang| self.seen[&gang.pids[0]] >= LOOKS)?;
        self.has_advised = true;
        Some(format!(
            "{} (pid {}) wants {:.1} CPUs and gets {:.1}, but has nothing to take turns with that `auto` may pause. {RESTART}",
            tame_line(&gang.process),
            gang.pids[0],
            gang.wanted.0,
            gang.got.0
        ))
    }
}
