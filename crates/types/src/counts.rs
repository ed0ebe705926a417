//! The cache events by which the detector judges a process.

use serde::{Deserialize, Serialize};

/// What one process did in user mode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[allow(missing_docs)]
#[non_exhaustive]
pub struct CacheCounts {
    pub cycles: u64,
    pub l1_misses: u64,
    pub l2_misses: u64,
    pub llc_misses: u64,
    pub l2_write_backs: u64,
    pub l2_lines_in: u64,
    pub tlb_misses: u64,
}

impl std::ops::AddAssign for CacheCounts {
    fn add_assign(&mut self, other: Self) {
        self.cycles = self.cycles.saturating_add(other.cycles);
        self.l1_misses = self.l1_misses.saturating_add(other.l1_misses);
        self.l2_misses = self.l2_misses.saturating_add(other.l2_misses);
        self.llc_misses = self.llc_misses.saturating_add(other.llc_misses);
        self.l2_write_backs = self.l2_write_backs.saturating_add(other.l2_write_backs);
        self.l2_lines_in = self.l2_lines_in.saturating_add(other.l2_lines_in);
        self.tlb_misses = self.tlb_misses.saturating_add(other.tlb_misses);
    }
}
