//! What has been measured for each set of groups that has run together. A partition's figures are
//! sums over its slots, so one slot's windows serve every partition that has that slot.

use std::collections::BTreeMap;
use std::time::Duration;

use types::GroupId;

use super::Average;
use crate::input::tuning::LEAST_WINDOWS;

const MOST_RECORDS: usize = 2048;

#[derive(Debug, Default)]
pub(crate) struct SlotRecord {
    /// Each member's work per second, in its meter's unit, so that a better solo reference
    /// improves old records too.
    pub outputs: Vec<Average>,
    pub cpus: Average,
    pub useful: Average,
    pub watts: Average,
    /// Unregistered load and steal time, in CPUs.
    pub outside: Average,
    /// Windows measured since the last review.
    pub windows: u32,
    /// The last window was discarded, because the outside load had changed.
    pub disturbed: bool,
    /// Some speed in it was assumed.
    pub assumed: bool,
    pub measured_at: Duration,
}

#[derive(Debug, Default)]
pub(crate) struct Measurements(BTreeMap<Vec<GroupId>, SlotRecord>);

impl Measurements {
    pub fn get(&self, slot: &[GroupId]) -> Option<&SlotRecord> {
        self.0.get(slot).filter(|record| record.windows > 0)
    }

    pub fn windows(&self, slot: &[GroupId]) -> u32 {
        self.get(slot).map_or(0, |record| record.windows)
    }

    pub fn entry(&mut self, slot: &[GroupId]) -> &mut SlotRecord {
        if self.0.len() >= MOST_RECORDS {
            let mut times: Vec<Duration> = self.0.values().map(|r| r.measured_at).collect();
            let median = *times.select_nth_unstable(MOST_RECORDS / 2).1;
            self.0.retain(|_, record| record.measured_at > median);
        }
        let blank = || SlotRecord {
            outputs: vec![Average::default(); slot.len()],
            ..SlotRecord::default()
        };
        self.0.entry(slot.to_vec()).or_insert_with(blank)
    }

    pub fn forget(&mut self, id: GroupId) {
        self.0.retain(|slot, _| slot.binary_search(&id).is_err());
    }

    /// Makes every record worth little, so that a decision needs a new window to rest on it.
    pub fn age(&mut self) {
        for record in self.0.values_mut() {
            record.windows = record.windows.min(LEAST_WINDOWS - 1);
            let totals = [&mut record.cpus, &mut record.useful, &mut record.watts];
            for average in record.outputs.iter_mut().chain(totals) {
                average.weight = average.weight.min(LEAST_WINDOWS.into());
            }
        }
    }
}
