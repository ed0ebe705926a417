//! Holds one group to its CPUs and its cap: by cgroup v2, by v1 where the controller lives there,
//! and for CPUs, by affinity as the last resort. A cgroup that holds nothing but the group is set
//! as it is. Other processes are moved into a cgroup of ours, inside the one that they are in.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use engine::{CpuSet, Cpus};

use crate::knobs::Knobs;
use crate::masks::Masks;
use crate::process::Identity;
use crate::procs::{Procs, text};
use crate::undo::{Change, UndoLog};
use crate::{cgroups, machine, topology};

const PERIOD_US: f64 = 100_000.0;
/// The kernel takes no smaller quota.
const LEAST_QUOTA_US: f64 = 1000.0;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Limit {
    pub cpus: Option<CpuSet>,
    pub cap: Option<Cpus>,
    pub yields: bool,
}

/// What limits are set with.
pub(crate) struct Tools<'a> {
    pub procs: &'a Procs,
    pub sys_root: &'a Path,
    pub log: &'a mut UndoLog,
    /// Controllers that we have switched on, which groups share.
    pub controllers: &'a mut Knobs,
}

/// The group, as limits need to know it.
pub(crate) struct Members {
    pub pids: BTreeSet<i32>,
    /// The cgroup v2 directories that are its own.
    pub dirs: Vec<PathBuf>,
    /// For a cgroup that is made for it.
    pub name: String,
}

#[derive(Debug, Default)]
pub(crate) struct Limits {
    pub in_force: Limit,
    /// Why its CPUs, or its cap, could not be set.
    pub cpus_fault: Option<String>,
    pub cap_fault: Option<String>,
    knobs: Knobs,
    /// By controller.
    homes: BTreeMap<&'static str, BTreeSet<PathBuf>>,
    /// Cgroups in which no limit can be set.
    barred: BTreeSet<(&'static str, PathBuf)>,
    /// What each process's affinity was when we first saw it.
    masks: BTreeMap<i32, Masks>,
}

fn is_v2(dir: &Path) -> bool {
    dir.join("cgroup.controllers").exists()
}

fn is_file(change: &Change, names: &[&str]) -> bool {
    matches!(change, Change::Value(file, ..) if names.contains(&cgroups::name(file)))
}

impl Limits {
    /// Sets what has changed; or with `recheck`, reads everything back and takes in newcomers.
    pub fn apply(&mut self, tools: &mut Tools, members: &Members, wanted: &Limit, recheck: bool) {
        let before = std::mem::replace(&mut self.in_force, wanted.clone());
        if recheck || before.cpus != wanted.cpus {
            let outcome = wanted
                .cpus
                .as_ref()
                .map(|cpus| self.set_cpus(tools, members, cpus, before.cpus.as_ref()));
            self.cpus_fault = outcome.and_then(Result::err).map(|error| error.to_string());
        }
        if recheck || (before.cap, before.yields) != (wanted.cap, wanted.yields) {
            self.cap_fault =
                self.set_time(tools, members, wanted).err().map(|error| error.to_string());
        }
        if wanted.cpus.is_none() && (before.cpus.is_some() || recheck) {
            self.knobs.undo(tools.procs, tools.log, |change| is_file(change, &["cpuset.cpus"]));
        }
        if *wanted == Limit::default() {
            self.knobs.undo(tools.procs, tools.log, |change| matches!(change, Change::Pen(_)));
            (self.homes, self.barred) = Default::default();
        }
        // Last, since leaving a cpuset overwrites affinity too.
        if wanted.cpus.is_none() && !self.masks.is_empty() {
            self.knobs.undo(tools.procs, tools.log, |change| matches!(change, Change::Masks(_)));
            self.masks.clear();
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
        homes.retain(|dir| dir.exists());
        let inside: BTreeSet<i32> = homes.iter().flat_map(|dir| cgroups::processes(dir)).collect();
        let mut strays = &members.pids - &inside;
        let mut by_dir: BTreeMap<PathBuf, Vec<i32>> = BTreeMap::new();
        for &pid in &strays {
            let v2 = || {
                let dir = procs.cgroup(pid, "")?;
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
            !is_v2(dir) || tools.controllers.enable(tools.log, dir, controller).is_ok()
        });
        if !strays.is_empty() {
            homes
                .iter()
                .flat_map(|dir| cgroups::processes(dir))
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
        let is_ours = |pid: &i32| {
            members.pids.contains(pid)
                || tools.procs.ancestors(*pid).any(|up| members.pids.contains(&up.pid))
        };
        let whole = members.dirs.iter().any(|own| own == dir)
            || cgroups::processes(dir).iter().all(is_ours);
        if whole {
            return is_v2(dir)
                .then(|| tools.controllers.enable(tools.log, dir, controller))
                .transpose()
                .map(|_| dir.into());
        }
        // On v2, a cgroup that holds processes passes no controller on. Only the root may.
        if is_v2(dir) && (dir.join("cgroup.type").exists() || !cgroups::is_delegated(dir)) {
            return Err(io::Error::other("other processes share it"));
        }
        let pen = dir.join(&members.name);
        self.knobs.record(tools.log, Change::Pen(pen.clone()))?;
        fs::create_dir_all(&pen)?;
        match is_v2(dir) {
            true => tools.controllers.enable(tools.log, &pen, controller)?,
            // A new v1 cpuset is empty, and takes no process until it is filled.
            false => {
                for file in ["cpuset.mems", "cpuset.cpus"]
                    .into_iter()
                    .filter(|file| text(pen.join(file)).is_some_and(|now| now == "\n"))
                {
                    cgroups::write(&pen, file, text(dir.join(file)).unwrap_or_default())?;
                }
            }
        }
        // One that cannot be moved stays a stray.
        pids.iter().for_each(|pid| drop(cgroups::write(&pen, "cgroup.procs", pid)));
        Ok(pen)
    }

    fn remember_masks(&mut self, tools: &mut Tools, members: &Members, held: Option<&CpuSet>) {
        let (procs, online) = (tools.procs, topology::cpus(tools.sys_root, "online"));
        self.masks.retain(|pid, _| members.pids.contains(pid));
        let ended = |change: &Change| matches!(change, Change::Masks(masks) if !members.pids.contains(&masks.who.pid));
        self.knobs.undo(procs, tools.log, ended);
        for &pid in &members.pids {
            let (false, Some(stat)) = (self.masks.contains_key(&pid), procs.stat(pid)) else {
                continue;
            };
            // What a newcomer has now may be our own doing, through its parent or its cgroup.
            let ours = held.is_some_and(|held| {
                crate::affinity::of(pid).is_some_and(|now| now.is_within(held))
            });
            let kin = self.masks.get(&stat.ppid).or(self.masks.values().next()).filter(|_| ours);
            let inherited = kin.map(|kin| kin.inherited(Identity { pid, start: stat.starttime }));
            self.masks.extend(
                inherited.or_else(|| Masks::read(procs, pid, &online)).map(|masks| (pid, masks)),
            );
        }
    }

    fn set_cpus(
        &mut self,
        tools: &mut Tools,
        members: &Members,
        cpus: &CpuSet,
        held: Option<&CpuSet>,
    ) -> io::Result<()> {
        self.remember_masks(tools, members, held);
        for masks in self.masks.values().filter(|masks| masks.is_pinned()) {
            self.knobs.record(tools.log, Change::Masks(masks.clone()))?;
        }
        let (homes, mut strays) = self.settle(tools, members, "cpuset");
        for dir in homes {
            let file = dir.join("cpuset.cpus");
            let old = self.knobs.original(&file).unwrap_or_default();
            // Whoever manages the cgroup has set a bound, and we stay within it.
            let bound = old.parse::<CpuSet>().ok().filter(|bound| !bound.is_empty());
            let within = bound.map_or_else(|| cpus.clone(), |bound| bound.and(cpus));
            // A cpuset with processes in it cannot be emptied again.
            let old = vec![old, topology::cpus(tools.sys_root, "possible").to_string()];
            if within.is_empty()
                || self.knobs.set(tools.log, file, &within.to_string(), old).is_err()
            {
                strays.extend(cgroups::processes(&dir));
            }
        }
        let mut outcome = Ok(());
        for (pid, masks) in &self.masks {
            if strays.contains(pid) || masks.is_pinned() {
                self.knobs.record(tools.log, Change::Masks(masks.clone()))?;
                let cause = |error| {
                    io::Error::other(format!(
                        "process {pid} cannot be held to CPUs {cpus}: {error}"
                    ))
                };
                outcome = outcome.and(masks.hold(tools.procs, cpus).map_err(cause));
            }
        }
        outcome
    }

    fn set_time(&mut self, tools: &mut Tools, members: &Members, wanted: &Limit) -> io::Result<()> {
        self.knobs.undo(tools.procs, tools.log, |change| {
            wanted.cap.is_none() && is_file(change, &["cpu.max", "cpu.cfs_quota_us"])
                || !wanted.yields && is_file(change, &["cpu.idle"])
        });
        if wanted.cap.is_none() && !wanted.yields {
            return Ok(());
        }
        let (homes, strays) = self.settle(tools, members, "cpu");
        for dir in &homes {
            // Kernels before 5.15 lack it. The controller then takes cores sooner.
            if let Some(old) = self.knobs.original(&dir.join("cpu.idle")).filter(|_| wanted.yields)
            {
                self.knobs.set(tools.log, dir.join("cpu.idle"), "1", vec![old])?;
            }
            let Some(Cpus(cap)) = wanted.cap else { continue };
            let file = dir.join(if is_v2(dir) { "cpu.max" } else { "cpu.cfs_quota_us" });
            let old = self.knobs.original(&file).unwrap_or_default();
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
            self.knobs.set(tools.log, file, &value, vec![old])?;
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
