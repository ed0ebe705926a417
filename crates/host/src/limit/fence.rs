//! Keeps all other user-space work off reserved cores. Every cgroup that is not on the way to a group gets the
//! common CPUs as its `cpuset.cpus`, which is the file that systemd's `AllowedCPUs=` sets.

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use types::CpuSet;

use super::limits::Tools;
use crate::cgroup;
use crate::procfs::procs::Procs;
use crate::procfs::topology;
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

#[derive(Debug, Default)]
pub(crate) struct Fence {
    settings: LoggedSettings,
    /// What is not kept off, and why.
    pub fault: Option<String>,
}

/// Where the groups are, and we ourselves.
pub(crate) struct CgroupLayout {
    pub mount: PathBuf,
    /// Their cgroups, which have limits of their own.
    pub homes: BTreeSet<PathBuf>,
    pub pids: BTreeSet<i32>,
}

impl CgroupLayout {
    /// The cgroups that are above a home, and are in none.
    fn paths(&self) -> BTreeSet<&Path> {
        let above =
            self.homes.iter().flat_map(|home| home.ancestors().skip(1)).chain([&*self.mount]);
        let is_inside =
            |dir: &Path| self.homes.iter().any(|home| *home != self.mount && dir.starts_with(home));
        above.filter(|dir| dir.starts_with(&self.mount) && !is_inside(dir)).collect()
    }

    /// The cgroups beside those.
    pub fn outside(&self) -> BTreeSet<PathBuf> {
        let paths = self.paths();
        let children = paths.iter().flat_map(|dir| cgroup::walk(dir, |_| false).split_off(1));
        children.filter(|dir| !paths.contains(&**dir) && !self.homes.contains(dir)).collect()
    }

    /// An unregistered process that no cgroup of the fence holds.
    fn stranger(&self, procs: &Procs) -> Option<i32> {
        let is_ours = |pid: i32| {
            self.pids.contains(&pid) || procs.ancestors(pid).any(|up| self.pids.contains(&up.pid))
        };
        let inside = self
            .paths()
            .into_iter()
            .chain(self.homes.iter().map(|home| &**home))
            .flat_map(cgroup::listed);
        inside.into_iter().find(|pid| {
            !is_ours(*pid) && !procs.is_kernel_thread(*pid) && procs.stat(*pid).is_some()
        })
    }
}

impl Fence {
    pub fn is_up(&self) -> bool {
        !self.settings.changes().is_empty()
    }

    /// Frees all cgroups but these. Call it before limits are set, which would take the fence for a manager's bound.
    pub fn shrink(&mut self, procs: &Procs, log: &mut UndoLog, kept: &BTreeSet<PathBuf>) {
        self.settings.undo(procs, log, |change| {
            !matches!(change, Change::Value(file, ..) if file.parent().is_some_and(|dir| kept.contains(dir)))
        });
        self.fault = None;
    }

    pub fn raise(
        &mut self,
        tools: &mut Tools,
        layout: &CgroupLayout,
        outside: &BTreeSet<PathBuf>,
        reserved: &CpuSet,
    ) {
        let possible = topology::cpus(tools.sys_root, "possible");
        let mut hold = |dir: &PathBuf| {
            tools.controllers.enable(tools.procs, tools.log, dir, "cpuset")?;
            let file = dir.join("cpuset.cpus");
            let old = self.settings.original(&file).unwrap_or_default();
            let bound = old.parse::<CpuSet>().ok().filter(|bound| !bound.is_empty());
            match bound.unwrap_or(possible.clone()).without(reserved) {
                left if left.is_empty() => Err(io::Error::other("it is allowed no other CPU")),
                // A cpuset with processes in it cannot be emptied again.
                left => self.settings.set(
                    tools.log,
                    file,
                    &left.to_string(),
                    vec![old, possible.to_string()],
                ),
            }
        };
        let faults: Vec<String> = outside
            .iter()
            .filter_map(|dir| {
                hold(dir)
                    .err()
                    .filter(|_| dir.exists())
                    .map(|error| format!("{}: {error}", dir.display()))
            })
            .collect();
        let stranger = || {
            layout
                .stranger(tools.procs)
                .map(|pid| format!("process {pid} has no cgroup apart from a group's"))
        };
        self.fault = faults.into_iter().next().or_else(stranger);
    }
}
