//! The priority gate's way with the cgroups of Slurm and of the kubelet: it moves no process, and puts a quota
//! on the manager's own cgroup for the length of a pause.
//!
//! Slurm lists a task's processes without looking into child cgroups, so it would signal none that we had moved.
//! In a container, a child cgroup would hide the container's limits, and take in its probes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use fit::kernel::GATE_QUOTA;

use crate::cgroup;
use crate::discover::containers::pod_uid;
use crate::procfs::procs::{Procs, text};
use crate::undo::log::{Change, UndoLog};
use crate::undo::logged::LoggedSettings;
use crate::undo::settings;

/// The cgroup of the tasks of a Slurm step, if `home` is among them. Under v2 the step's daemon is outside it.
pub(crate) fn slurm_step(home: &Path) -> Option<&Path> {
    let is_named = |dir: &Path, start| cgroup::name(dir).starts_with(start);
    let tasks = home.ancestors().filter(|dir| is_named(dir, "task_")).last()?.parent()?;
    tasks.ancestors().take(2).any(|dir| is_named(dir, "step_")).then_some(tasks)
}

/// The files that hold a cgroup's quota, each with its value in a pause and with no quota.
fn quota_files(dir: &Path) -> Vec<(PathBuf, String, &'static str)> {
    let (quota, period) = GATE_QUOTA;
    match cgroup::is_v2(dir) {
        true => vec![(dir.join("cpu.max"), format!("{quota} {period}"), "max 100000")],
        false => vec![
            (dir.join("cpu.cfs_period_us"), period.to_string(), "100000"),
            (dir.join("cpu.cfs_quota_us"), quota.to_string(), "-1"),
        ],
    }
}

fn has_our_quota(dir: &Path) -> bool {
    quota_files(dir).iter().all(|(file, ours, _)| text(file).is_some_and(|now| now.trim() == ours))
}

/// Lifts our quota without an undo log. Returns whether there was one.
pub(crate) fn free(dir: &Path) -> bool {
    let lift = |(file, _, none): &(PathBuf, String, &str)| settings::write(file, none).is_ok();
    has_our_quota(dir) && quota_files(dir).iter().rev().all(lift)
}

/// The managers' cgroups by which one group is paused.
#[derive(Debug, Default)]
pub(crate) struct Managed {
    /// The names of the cgroups that are registered whole.
    registered: Vec<OsString>,
    /// It is a job of a cluster manager's, and so has all the tasks of its steps.
    is_in_place: bool,
    /// Those that its busy threads are in.
    pub dirs: BTreeSet<PathBuf>,
    settings: LoggedSettings,
}

impl Managed {
    pub fn new<'a>(registered: impl Iterator<Item = &'a Path>, is_in_place: bool) -> Self {
        let registered = registered.filter_map(Path::file_name).map(OsString::from).collect();
        Self { registered, is_in_place, ..Self::default() }
    }

    /// The manager's cgroup by which the threads in `home` are paused, if they are in one.
    pub fn above(&self, procs: &Procs, home: &Path) -> io::Result<Option<PathBuf>> {
        let is_our_pod = |dir: &&Path| {
            pod_uid(dir).is_some() && self.registered.iter().any(|name| dir.ends_with(name))
        };
        let step = slurm_step(home).filter(|_| self.is_in_place);
        let Some(dir) = step.or_else(|| home.ancestors().find(is_our_pod)) else {
            // With a gate in its cgroup, the service could not be restarted while its jobs run.
            let is_service = cgroup::is_v2(home) && cgroup::name(home).ends_with(".service");
            return match self.is_in_place && is_service {
                true => Err(io::Error::other(format!("it is in {}", cgroup::name(home)))),
                false => Ok(None),
            };
        };
        if procs.cpu_cgroup(std::process::id() as i32).is_some_and(|ours| ours.starts_with(dir)) {
            return Err(io::Error::other(format!("this daemon is in {} too", dir.display())));
        }
        quota_files(dir).iter().try_for_each(|(file, ..)| cgroup::check_access(file))?;
        Ok(Some(dir.into()))
    }

    /// It is no error if a manager has removed its cgroup.
    pub fn hold(&mut self, log: &mut UndoLog) -> io::Result<()> {
        for dir in &self.dirs {
            // The kubelet, as it resizes a pod, can write back the quota that it has found there.
            if self.settings.changes().is_empty() {
                free(dir);
            }
            for (file, ours, _) in quota_files(dir) {
                let old = Vec::from_iter(self.settings.original(&file));
                self.settings.set(log, file, &ours, old).or_else(|error| match dir.exists() {
                    true => Err(error),
                    false => Ok(()),
                })?;
            }
        }
        Ok(())
    }

    /// A quota that the manager has set during the pause stands.
    pub fn lift(&mut self, procs: &Procs, log: &mut UndoLog) -> io::Result<()> {
        let is_overwritten = |change: &Change| {
            let Change::Value(file, ..) = change else { return false };
            let files = quota_files(file.parent().unwrap_or(file));
            files
                .iter()
                .any(|(its, ours, _)| its == file && text(file) != Some(format!("{ours}\n")))
        };
        self.settings.forget(log, is_overwritten);
        self.settings.undo(procs, log, |_| true);
        match self.settings.changes().is_empty() {
            true => Ok(()),
            false => Err(io::Error::other("a cgroup's quota cannot be put back")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_step_is_found_under_either_version_and_any_name_of_its_job() {
        for (home, step) in [
            ("/c/slurmstepd.scope/job_7/step_0/user/task_3", Some("step_0/user")),
            ("/c/slurmstepd.scope/sEKNKTV3WPV500/step_batch/user/task_0/own", Some("user")),
            ("/c/slurm/uid_1001/job_7/step_0/task_3", Some("job_7/step_0")),
            ("/c/slurmstepd.scope/job_7/step_0/slurm", None),
            ("/c/batch/task_3", None),
        ] {
            let found = slurm_step(home.as_ref());
            assert_eq!(found.is_some(), step.is_some(), "{home}");
            assert!(found.zip(step).is_none_or(|(found, step)| found.ends_with(step)), "{home}");
        }
    }
}
