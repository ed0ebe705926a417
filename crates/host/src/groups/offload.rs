//! Takes the readings that only the policies need: work done on the groups' behalf, and their forks.

use std::collections::BTreeSet;
use std::io;

use types::{GroupId, Sample};

use super::group::Group;
use super::table::GroupTable;
use crate::members::forks::Forks;
use crate::procfs::workers::{Client, Workers};

/// Reads the work that is done on the groups' behalf, and their forks.
#[derive(Debug, Default)]
pub struct Offload {
    /// The groups that have gained processes since the last reading.
    pub(crate) newcomers: BTreeSet<GroupId>,
    workers: Workers,
    /// Counts forks, and follows no group's membership.
    counter: Option<io::Result<Forks>>,
    seen: BTreeSet<i32>,
}

impl Offload {
    /// Adds the work done on the groups' behalf to a sample. `helpers` has each group's, by name or PID.
    pub fn read_offload<'a>(
        &mut self,
        table: &GroupTable,
        sample: &mut Sample,
        helpers: impl Fn(GroupId) -> &'a [String],
    ) {
        let workers = &mut self.workers;
        sample.shared_work = workers.take(&table.procs);
        for (id, reading) in &mut sample.groups {
            reading.offloaded = Some(workers.dedicated.remove(id).unwrap_or_default());
        }
        let newcomers = std::mem::take(&mut self.newcomers);
        if workers.is_due() || newcomers.into_iter().any(|id| !helpers(id).is_empty()) {
            let client = |(id, group): (&GroupId, &Group)| {
                (*id, Client { pids: group.all_pids(), helpers: helpers(*id) })
            };
            workers.search(&table.procs, &table.groups.iter().map(client).collect());
        }
    }

    /// Call instead of [`Self::read_offload`], so that what is done meanwhile is never charged.
    pub fn forget_offload(&mut self) {
        (self.workers, self.newcomers) = Default::default();
    }

    /// Adds each group's forks to a sample: by the kernel's events, or without those, by the
    /// processes that are new. Without a sample, it stops counting.
    pub fn read_forks(&mut self, table: &GroupTable, sample: Option<&mut Sample>) {
        let Some(sample) = sample else { return self.counter = None };
        let mut counter = self.counter.get_or_insert_with(Forks::open).as_mut().ok();
        let births = counter
            .as_mut()
            .map(|counter| counter.drain(|_, _| false).children)
            .unwrap_or_default();
        let before = std::mem::take(&mut self.seen);
        for (id, group) in &table.groups {
            let pids = group.all_pids();
            counter
                .iter_mut()
                .for_each(|counter| pids.iter().for_each(|pid| counter.follow(*pid, *id)));
            let known = pids.iter().filter(|pid| before.contains(pid)).count();
            let new = if known == 0 { 0 } else { pids.len() - known };
            let forks = births.values().filter(|owner| *owner == id).count().max(new);
            sample.groups.entry(*id).and_modify(|reading| reading.forks = Some(forks as u32));
            self.seen.extend(pids);
        }
    }
}
