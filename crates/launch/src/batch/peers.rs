//! The user's other batches on the same CPUs. Each keeps a locked file in the runtime directory, which says what it
//! runs and how many jobs wait. From those, all agree whose job starts next, as one queue would.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use api::base::{proc_root, runtime};
use procfs::process::Process;
use serde::{Deserialize, Serialize};
use types::CpuSet;

use crate::fitting::width_logs::micros_since_boot;

/// The version is in the name, so that releases with different layouts never meet.
const DIR: &str = "batches-1";

/// What one batch says of itself.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    pid: i32,
    began: u64,
    /// Its CPUs, and the cgroup of its quota.
    place: String,
    /// The device and the inode of its results directory.
    results: Option<(u64, u64)>,
    /// Its `-j`.
    most: usize,
    pub waiting: usize,
    /// Its next job waits only for a CPU.
    wants_cpu: bool,
    /// For each job: the CPUs that it wants, and its share if it has one.
    pub running: Vec<(f64, Option<CpuSet>)>,
}

/// What the other batches mean for our next job.
#[derive(PartialEq)]
pub enum Turn {
    Ours,
    /// Another batch has fewer jobs running, and so gets the next free CPU.
    Theirs,
    /// Our jobs are in the queue of an earlier run into the same directory, and their turn has not come.
    Queued,
}

pub struct Peers {
    file: File,
    path: PathBuf,
    ours: Notice,
    /// As they were at the last look.
    pub others: Vec<Notice>,
}

fn stat(pid: i32) -> Option<procfs::process::Stat> {
    Process::new(pid).ok()?.stat().ok()
}

fn place() -> Option<String> {
    let (cpus, capacity) = host::cpus(proc_root()).ok()?;
    let cgroup = (capacity.0 < cpus.len() as f64)
        .then(|| fs::read_to_string(proc_root().join("self/cgroup")).ok());
    Some(format!("{cpus} {}", cgroup.flatten().unwrap_or_default()))
}

/// The notice of a batch that is alive. That of one which was killed is removed.
fn read(path: &Path) -> Option<Notice> {
    let file = File::open(path).ok()?;
    if !matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)) {
        let _ = fs::remove_file(path);
        return None;
    }
    // The end of a longer notice may follow it.
    serde_json::Deserializer::from_slice(&fs::read(path).ok()?).into_iter().next()?.ok()
}

impl Peers {
    /// `None` if this batch is to go its own way. One that a job has started does, since that job waits for it.
    pub fn join(results: Option<&Path>, most: usize) -> Option<Self> {
        let (dir, pid) = (runtime::dir().join(DIR), std::process::id() as i32);
        let mut above = std::iter::successors(stat(pid), |child| stat(child.ppid));
        above.all(|process| process.comm != "cons-keeper").then_some(())?;
        runtime::create(&runtime::dir()).ok()?;
        fs::create_dir_all(&dir).ok()?;
        // It is locked before it has a name that others read.
        let draft = tempfile::Builder::new().prefix(".").tempfile_in(&dir).ok()?;
        draft.as_file().lock().ok()?;
        let (began, results) = (micros_since_boot(), results.and_then(|dir| dir.metadata().ok()));
        let (path, results) =
            (dir.join(format!("{pid}-{began}")), results.map(|dir| (dir.dev(), dir.ino())));
        let ours = Notice { pid, began, place: place()?, results, most, ..Notice::default() };
        Some(Self { file: draft.persist(&path).ok()?, path, ours, others: Vec::new() })
    }

    pub fn publish(
        &mut self,
        waiting: usize,
        wants_cpu: bool,
        running: Vec<(f64, Option<CpuSet>)>,
    ) {
        if (waiting, wants_cpu, &running)
            != (self.ours.waiting, self.ours.wants_cpu, &self.ours.running)
        {
            (self.ours.waiting, self.ours.wants_cpu, self.ours.running) =
                (waiting, wants_cpu, running);
            let _ = serde_json::to_vec(&self.ours).map(|text| self.file.write_all_at(&text, 0));
        }
    }

    /// A batch that its user has suspended does not count.
    pub fn look(&mut self) {
        let entries = self
            .path
            .parent()
            .and_then(|dir| fs::read_dir(dir).ok())
            .into_iter()
            .flatten()
            .flatten();
        let named = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
        let notices = named
            .map(|entry| entry.path())
            .filter(|path| *path != self.path)
            .filter_map(|path| read(&path));
        let counts = |it: &Notice| {
            (it.place == self.ours.place || self.shares_results(it))
                && stat(it.pid).is_none_or(|stat| stat.state != 'T')
        };
        self.others = notices.filter(counts).collect();
    }

    fn shares_results(&self, other: &Notice) -> bool {
        self.ours.results.is_some() && other.results == self.ours.results
    }

    /// The jobs of the others, that have our CPUs.
    pub fn running(&self) -> impl Iterator<Item = &(f64, Option<CpuSet>)> {
        self.others.iter().filter(|it| it.place == self.ours.place).flat_map(|it| &it.running)
    }

    /// We have `count` jobs running.
    pub fn turn(&self, count: usize) -> Turn {
        let queue = self.others.iter().filter(|it| self.shares_results(it));
        let in_all = count + queue.clone().map(|it| it.running.len()).sum::<usize>();
        let mut earlier = queue.filter(|it| it.began < self.ours.began);
        let goes_first = |it: &Notice| {
            let is_ready = it.wants_cpu && !self.shares_results(it);
            is_ready && (it.running.len(), it.began) < (count, self.ours.began)
        };
        match () {
            () if in_all >= self.ours.most
                || earlier.any(|it| it.waiting > 0 || in_all >= it.most) =>
            {
                Turn::Queued
            }
            () if self.others.iter().any(goes_first) => Turn::Theirs,
            () => Turn::Ours,
        }
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
