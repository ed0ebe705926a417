//! Finds the tasks of Slurm's jobs on this node, as the children of its step daemons.
//!
//! Slurm's own lists have the PIDs of a job's namespace, if it has one, and a hook would have to be in a
//! job's container.

use std::collections::BTreeMap;
use std::path::Path;

use crate::procfs::procs::Procs;

const STEP_DAEMON: &str = "slurmstepd";

/// One task, which has begun its program.
pub struct SlurmTask {
    /// Its process.
    pub pid: i32,
    /// The job's id. For a job of several components, it is that of this component.
    pub job: u32,
    /// The variables that it was started with.
    pub environment: BTreeMap<String, String>,
}

/// Remembers which processes are step daemons, so that a look reads only about the new ones.
pub struct SlurmSteps {
    procs: Procs,
    /// For each process: how often it has been read, and its job if it is a step's daemon.
    known: BTreeMap<i32, (u32, Option<u32>)>,
}

/// The job in a title such as `slurmstepd: [7.batch]`. The step `extern` has no task.
fn job_in(title: &str) -> Option<u32> {
    let (job, step) = title.strip_prefix(STEP_DAEMON)?.strip_prefix(": [")?.split_once('.')?;
    job.parse().ok().filter(|_| !step.starts_with("extern"))
}

impl SlurmSteps {
    /// It reads this procfs.
    pub fn new(proc_root: &Path) -> Self {
        Self { procs: Procs::new(proc_root), known: BTreeMap::new() }
    }

    /// The tasks that are running now.
    pub fn tasks(&mut self) -> Vec<SlurmTask> {
        let (procs, before) = (&self.procs, std::mem::take(&mut self.known));
        let is_daemon = |pid| procs.name(pid).is_some_and(|name| name == STEP_DAEMON);
        for pid in procs.all() {
            let entry = match before.get(&pid).copied().unwrap_or_default() {
                // A new process may have been read before it began its program.
                known @ ((2.., _) | (_, Some(_))) => known,
                // Anyone can take that name, and a daemon gets its title a while after its start.
                _ if is_daemon(pid) => {
                    let is_roots = procs.status(pid).is_some_and(|status| status.real_uid == 0);
                    (0, is_roots.then(|| job_in(&procs.file(pid, "cmdline")?)).flatten())
                }
                (reads, None) => (reads + 1, None),
            };
            self.known.insert(pid, entry);
        }
        let daemons = self.known.iter().filter_map(|(pid, (_, job))| Some((*pid, (*job)?)));
        let children =
            daemons.flat_map(|(pid, job)| procs.children(pid).into_iter().map(move |it| (it, job)));
        let task = |(pid, job)| SlurmTask { pid, job, environment: procs.environment(pid) };
        children.filter(|(pid, _)| !is_daemon(*pid)).map(task).collect()
    }
}
