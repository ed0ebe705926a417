//! Holds one group to its CPUs and its cap: by cgroup v2, by v1 where the controller lives there,
//! and for CPUs, by affinity as the last resort. A cgroup that holds nothing but the group is set
//! as it is. Other processes are moved into a cgroup of ours, inside the one that they are in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use types::{CpuSet, Cpus};

use super::weights;
use crate::cgroup::{self, cgroupfs, is_v2};
use crate::process::masks::{Masks, Pins};
use crate::process::ourselves;
use crate::procfs::procs::{Procs, text};
use crate::procfs::{machine, topology};
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;

const PERIOD_US: f64 = 100_000.0;
/// The kernel takes no smaller quota.
const LEAST_QUOTA_US: f64 = 1000.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Limit {
    pub cpus: Option<CpuSet>,
    /// They only keep it off other groups' cores.
    pub floats: bool,
    pub cap: Option<Cpus>,
    pub yields: bool,
}

/// What limits are set with.
pub(crate) struct Tools<'a> {
    pub procs: &'a Procs,
    pub sys_root: &'a Path,
    pub log: &'a mut UndoLog,
    /// Controllers that we have switched on, which groups share.
    pub controllers: &'a mut LoggedSettings,
}

/// The group, as limits need to know it.
pub(crate) struct Members {
    pub pids: BTreeSet<i32>,
    /// The cgroup v2 directories that are its own.
    pub dirs: Vec<PathBuf>,
    /// Those that hold it only for a while, and are passed over.
    pub tenant_freezers: Vec<PathBuf>,
    /// For a cgroup that is made for it.
    pub name: String,
}

#[derive(Debug, Default)]
pub(crate) struct Limits {
    pub in_force: Limit,
    /// Why its CPUs, or its cap, could not be set.
    pub cpus_fault: Option<String>,
    pub cap_fault: Option<String>,
    settings: LoggedSettings,
    /// By controller.
    homes: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    /// Cgroups in which no limit can be set.
    barred: BTreeSet<(&'static str, PathBuf)>,
    pins: Pins,
    /// The CPUs that it was last held to.
    pub held: Option<CpuSet>,
}

impl Members {
    /// Whether a cgroup holds nothing but the group.
    fn fill(&self, procs: &Procs, dir: &Path) -> bool {
        let is_member = |pid: &i32| {
            self.pids.contains(pid)
                || procs.stat(*pid).is_none()
                || procs.is_kernel_thread(*pid)
                || procs.ancestors(*pid).any(|up| self.pids.contains(&up.pid))
        };
        self.dirs.iter().any(|own| own == dir)
            || dir.ends_with(&self.name)
            || cgroup::processes(dir).iter().all(is_member)
    }
}

fn is_file(change: &Change, names: &[&str]) -> bool {
    matches!(change, Change::Value(file, ..) if names.contains(&cgroup::name(file)))
}

impl Limits {
    /// The CPUs that it is held to, if that takes affinity, which children inherit.
    pub fn by_affinity(&self) -> Option<&CpuSet> {
        let is_masks = |change: &Change| matches!(change, Change::Masks(_));
        self.held.as_ref().filter(|_| self.settings.changes().iter().any(is_masks))
    }

    /// Sets what has changed; or with `recheck`, reads everything back and takes in newcomers.
    pub fn apply(&mut self, tools: &mut Tools, members: &Members, wanted: &Limit, recheck: bool) {
        let before = std::mem::replace(&mut self.in_force, wanted.clone());
        if recheck || (&before.cpus, before.floats) != (&wanted.cpus, wanted.floats) {
            let outcome =
                wanted.cpus.as_ref().map(|cpus| self.set_cpus(tools, members, cpus, wanted.floats));
            self.cpus_fault = outcome.and_then(Result::err).map(|error| error.to_string());
        }
        if recheck || (before.cap, before.yields) != (wanted.cap, wanted.yields) {
            self.cap_fault =
                self.set_time(tools, members, wanted).err().map(|error| error.to_string());
        }
        let free = *wanted == Limit::default();
        if wanted.cpus.is_none() && (before.cpus.is_some() || free) {
            self.free_cpus(tools, members, free);
        }
        if free {
            (self.homes, self.barred) = Default::default();
        }
    }

    /// The cgroups that hold the group for a controller, and the processes that none does.
    fn settle(
        &mut self,
        tools: &mut Tools,
        members: &Members,
        controller: &'static str,
    ) -> (Vec<PathBuf>, BTreeSet<i32>) {
        let procs = tools.procs;
        let mut homes = self.homes.remove(controller).unwrap_or_default();
        for lost in homes.extract_if(.., |dir| !dir.exists() || !members.fill(procs, dir)) {
            self.settings.undo(
                procs,
                tools.log,
                |change| matches!(change, Change::Value(file, ..) if file.parent() == Some(&lost)),
            );
        }
        let inside: BTreeSet<i32> = homes.iter().flat_map(|dir| cgroup::processes(dir)).collect();
        let mut strays = &members.pids - &inside;
        let mut by_dir: BTreeMap<PathBuf, Vec<i32>> = BTreeMap::new();
        for &pid in &strays {
            let v2 = || {
                let mut dir = procs.cgroup(pid, "")?;
                if members.tenant_freezers.contains(&dir) {
                    dir.pop();
                }
                Some(members.dirs.iter().find(|own| dir.starts_with(own)).cloned().unwrap_or(dir))
            };
            procs
                .cgroup(pid, controller)
                .or_else(v2)
                .into_iter()
                .for_each(|dir| by_dir.entry(dir).or_default().push(pid));
        }
        for (dir, pids) in by_dir.into_iter() {
            if self.barred.contains(&(controller, dir.clone())) {
                continue;
            }
            match self.house(tools, members, controller, &dir, &pids) {
                Ok(home) => drop(homes.insert(home)),
                Err(error) => {
                    tracing::info!(
                        "no {controller} limit can be set in {}: {error}",
                        dir.display()
                    );
                    self.barred.insert((controller, dir));
                }
            }
        }
        // systemd switches a controller off again if none of its own units wants it.
        homes.retain(|dir| {
            !is_v2(dir) || tools.controllers.enable(tools.procs, tools.log, dir, controller).is_ok()
        });
        if !strays.is_empty() {
            homes
                .iter()
                .flat_map(|dir| cgroup::processes(dir))
                .for_each(|pid| _ = strays.remove(&pid));
            strays.retain(|pid| procs.status(*pid).is_some_and(|status| status.state != 'Z'));
        }
        self.homes.insert(controller, homes.clone());
        (homes.into_iter().collect(), strays)
    }

    /// A cgroup for these processes, which are in `dir`.
    fn house(
        &mut self,
        tools: &mut Tools,
        members: &Members,
        controller: &str,
        dir: &Path,
        pids: &[i32],
    ) -> io::Result<PathBuf> {
        rustix::fs::access(dir.join("cgroup.procs"), rustix::fs::Access::WRITE_OK)?;
        // Nothing more could be started in a unit or a container that passed a controller on.
        let is_ours = |dir: &Path| cgroup::name(dir).starts_with(cgroup::PREFIX);
        if is_ours(dir)
            && cgroup::unit_of(dir) != Some(dir)
            && dir.parent().is_some_and(|up| !is_ours(up) && cgroup::is_below_v2_root(up))
        {
            return Err(io::Error::other("its parent is another manager's"));
        }
        if members.fill(tools.procs, dir) {
            return is_v2(dir)
                .then(|| tools.controllers.enable(tools.procs, tools.log, dir, controller))
                .transpose()
                .map(|_| dir.into());
        }
        // On v2, a cgroup that holds processes passes no controller on. Only the root may.
        if is_v2(dir) && (cgroup::is_below_v2_root(dir) || !cgroup::is_delegated(dir)) {
            return Err(io::Error::other("other processes share it"));
        }
        let pen = dir.join(&members.name);
        self.settings.record(tools.log, Change::Pen(pen.clone()))?;
        fs::create_dir_all(&pen)?;
        match is_v2(dir) {
            true => tools.controllers.enable(tools.procs, tools.log, &pen, controller)?,
            // A new v1 cpuset is empty, and takes no process until it is filled.
            false => {
                for file in ["cpuset.mems", "cpuset.cpus"]
                    .into_iter()
                    .filter(|file| text(pen.join(file)).is_some_and(|now| now == "\n"))
                {
                    cgroupfs::write(&pen, file, text(dir.join(file)).unwrap_or_default())?;
                }
            }
        }
        // One that cannot be moved stays a stray.
        pids.iter().for_each(|pid| drop(cgroupfs::write(&pen, "cgroup.procs", pid)));
        Ok(pen)
    }

    /// Makes the log hold these masks, and no older ones.
    fn log_masks<'a>(
        &mut self,
        log: &mut UndoLog,
        masks: impl Iterator<Item = &'a Masks>,
    ) -> io::Result<()> {
        let changes: Vec<Change> = masks.cloned().map(Change::Masks).collect();
        changes.iter().try_for_each(|change| self.settings.record(log, change.clone()))?;
        self.settings
            .forget(log, |change| matches!(change, Change::Masks(_)) && !changes.contains(change));
        Ok(())
    }

    fn free_cpus(&mut self, tools: &mut Tools, members: &Members, leave_pens: bool) {
        let online = topology::cpus(tools.sys_root, "online");
        if let Some(held) = self.held.take() {
            self.pins.read(tools.procs, &members.pids, &online, Some(&held));
        }
        self.settings.undo(tools.procs, tools.log, |change| {
            is_file(change, &["cpuset.cpus"]) || leave_pens && matches!(change, Change::Pen(_))
        });
        // Last, since leaving a cpuset overwrites affinity too.
        match self.pins.release(&online) {
            Ok(()) => self.settings.forget(tools.log, |change| matches!(change, Change::Masks(_))),
            Err(error) => {
                tools.log.failures += 1;
                tracing::warn!("cannot give a process its CPUs back: {error}");
            }
        }
    }

    fn set_cpus(
        &mut self,
        tools: &mut Tools,
        members: &Members,
        cpus: &CpuSet,
        floats: bool,
    ) -> io::Result<()> {
        let online = topology::cpus(tools.sys_root, "online");
        let masks = self.pins.read(tools.procs, &members.pids, &online, self.held.as_ref());
        // CPUs that are not ours to give are not ours to take.
        let beyond = ourselves::ours()
            .filter(|_| floats)
            .map(|ours| self.pins.reach(&online).without(&ours));
        let cpus: CpuSet = cpus.iter().chain(beyond.unwrap_or_default().iter()).collect();
        let outcome = self.hold(tools, members, &cpus, &masks);
        self.pins.note();
        let denied = if floats { Ok(()) } else { self.check_homes(&cpus.and(&online)) };
        self.held = Some(cpus);
        outcome.and(denied)
    }

    /// Fails if whoever manages one of its cgroups, or one above, keeps it from some of `cpus`.
    fn check_homes(&self, cpus: &CpuSet) -> io::Result<()> {
        self.homes.get("cpuset").into_iter().flatten().try_for_each(|dir| {
            let file = if is_v2(dir) { "cpuset.cpus.effective" } else { "cpuset.effective_cpus" };
            let allowed = text(dir.join(file)).and_then(|text| text.parse::<CpuSet>().ok());
            match allowed.map(|allowed| cpus.without(&allowed)).filter(|lost| !lost.is_empty()) {
                Some(lost) => Err(io::Error::other(format!(
                    "the cgroup {} is not allowed CPUs {lost}; widen its cpuset",
                    dir.display()
                ))),
                None => Ok(()),
            }
        })
    }

    fn hold(
        &mut self,
        tools: &mut Tools,
        members: &Members,
        cpus: &CpuSet,
        masks: &[Masks],
    ) -> io::Result<()> {
        for masks in masks.iter().filter(|masks| masks.is_pinned()) {
            self.settings.record(tools.log, Change::Masks(masks.clone()))?;
        }
        let (homes, mut strays) = self.settle(tools, members, "cpuset");
        for dir in homes {
            let file = dir.join("cpuset.cpus");
            let old = self.settings.original(&file).unwrap_or_default();
            // Whoever manages the cgroup has set a bound, and we stay within it.
            let bound = old.parse::<CpuSet>().ok().filter(|bound| !bound.is_empty());
            let within = bound.map_or_else(|| cpus.clone(), |bound| bound.and(cpus));
            // A cpuset with processes in it cannot be emptied again.
            let old = vec![old, topology::cpus(tools.sys_root, "possible").to_string()];
            if within.is_empty()
                || self.settings.set(tools.log, file, &within.to_string(), old).is_err()
            {
                strays.extend(cgroup::processes(&dir));
            }
        }
        let by_affinity =
            || masks.iter().filter(|masks| masks.is_pinned() || strays.contains(&masks.who.pid));
        self.log_masks(tools.log, by_affinity())?;
        let hold = |masks: &Masks| {
            masks.hold(tools.procs, cpus).map_err(|error| {
                io::Error::other(format!(
                    "process {} cannot be held to CPUs {cpus}: {error}",
                    masks.who.pid
                ))
            })
        };
        by_affinity().map(hold).fold(Ok(()), Result::and)
    }

    /// The cgroups in which its weight and its cap are set.
    pub fn cpu_homes(&self) -> impl Iterator<Item = &PathBuf> {
        self.homes.get("cpu").into_iter().flatten()
    }

    fn set_time(&mut self, tools: &mut Tools, members: &Members, wanted: &Limit) -> io::Result<()> {
        self.settings.undo(tools.procs, tools.log, |change| {
            wanted.cap.is_none() && is_file(change, &["cpu.max", "cpu.cfs_quota_us"])
                || !wanted.yields && is_file(change, &["cpu.weight", "cpu.shares"])
        });
        if wanted.cap.is_none() && !wanted.yields {
            return Ok(());
        }
        let (homes, strays) = self.settle(tools, members, "cpu");
        for dir in &homes {
            if wanted.yields {
                weights::lower(&mut self.settings, tools.log, dir)?;
            }
            let Some(Cpus(cap)) = wanted.cap else { continue };
            let file = dir.join(if is_v2(dir) { "cpu.max" } else { "cpu.cfs_quota_us" });
            let old = self.settings.original(&file).unwrap_or_default();
            let period = old
                .split(' ')
                .nth(1)
                .map(str::to_owned)
                .or_else(|| text(dir.join("cpu.cfs_period_us")));
            let period = period.and_then(|period| period.trim().parse().ok()).unwrap_or(PERIOD_US);
            // The lowest cap wins, and v1 refuses one above a parent's.
            let own = old
                .split(' ')
                .next()
                .and_then(|quota| quota.parse().ok())
                .filter(|quota| *quota > 0.0);
            let above =
                dir.ancestors().skip(1).filter_map(machine::quota).map(|cpus| cpus * period);
            let quota = above
                .chain(own)
                .fold(cap * period / homes.len() as f64, f64::min)
                .max(LEAST_QUOTA_US);
            let value =
                if is_v2(dir) { format!("{quota:.0} {period}") } else { format!("{quota:.0}") };
            self.settings.set(tools.log, file, &value, vec![old])?;
        }
        match strays.first().filter(|_| wanted.cap.is_some()) {
            Some(pid) => Err(io::Error::other(format!(
                "a cap needs a cgroup with the cpu controller, and none can be had for process {pid}; \
                 run as root, and start it with `consolidator exec` or as a unit"
            ))),
            None => Ok(()),
        }
    }
}
