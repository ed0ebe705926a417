//! A weight counts only among sibling cgroups. So where a service and batch work are in different slices, the
//! weight that matters is that of the cgroup at which their paths part.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use crate::cgroup;
use crate::procfs::procs::Procs;
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

/// To a hundredth of the default. `cpu.idle` protects a service no better, and costs batch work more.
pub(crate) fn lower(
    settings: &mut LoggedSettings,
    log: &mut UndoLog,
    dir: &Path,
) -> io::Result<()> {
    let (name, least) = if cgroup::is_v2(dir) { ("cpu.weight", 1) } else { ("cpu.shares", 10) };
    // An idle cgroup, whose weight cannot be set, shows one that is no higher.
    let higher = |old: &String| old.parse::<u32>().is_ok_and(|weight| weight > least);
    let old = settings.original(&dir.join(name)).filter(higher);
    old.map_or(Ok(()), |old| settings.set(log, dir.join(name), &least.to_string(), vec![old]))
}

/// The weights that have been lowered above the batch groups' own cgroups.
#[derive(Debug, Default)]
pub(crate) struct ParentWeights {
    settings: LoggedSettings,
    /// Why batch work does not give way to some service, if it does not.
    pub fault: Option<String>,
}

impl ParentWeights {
    /// `homes` are the cgroups whose weights are low already, `pids` the batch work, and `services` the
    /// cgroups that it is to give way to. No other process loses by it.
    pub fn apply(
        &mut self,
        procs: &Procs,
        log: &mut UndoLog,
        homes: &BTreeSet<PathBuf>,
        pids: &BTreeSet<i32>,
        services: &BTreeSet<PathBuf>,
    ) {
        let branch = |home: &PathBuf, service: &PathBuf| {
            home.ancestors().take_while(|dir| !service.starts_with(dir)).last().map(PathBuf::from)
        };
        let branches = homes
            .iter()
            .flat_map(|home| services.iter().filter_map(move |service| branch(home, service)));
        let is_batch = |pid: &i32| {
            pids.contains(pid)
                || procs.stat(*pid).is_none()
                || procs.is_kernel_thread(*pid)
                || procs.ancestors(*pid).any(|up| pids.contains(&up.pid))
        };
        let (ours, shared): (BTreeSet<PathBuf>, BTreeSet<PathBuf>) = branches
            .filter(|dir| !homes.contains(dir))
            .partition(|dir| cgroup::processes(dir).iter().all(is_batch));
        self.settings.undo(procs, log, |change| {
            !matches!(change, Change::Value(file, ..) if file.parent().is_some_and(|dir| ours.contains(dir)))
        });
        let failed = ours
            .iter()
            .map(|dir| lower(&mut self.settings, log, dir))
            .fold(Ok(()), Result::and)
            .err();
        let shared = shared.first().map(|dir| {
            format!("it is in {}, with other work whose weight is not ours to lower", dir.display())
        });
        self.fault = shared.or(failed.map(|error| error.to_string()));
    }
}
