//! The file `running` in a job's folder. It names the job's topmost processes for as long as the job runs, so
//! that a later `run` can wait for a job whose keeper was killed, and does not start a second copy.

use std::fs;
use std::path::Path;

use procfs::process::{Process, all_processes};
use serde::{Deserialize, Serialize};

use crate::base::proc_root;

const VERSION: u32 = 1;
const FILE: &str = "running";

#[derive(Serialize, Deserialize)]
struct Running {
    version: u32,
    /// The boot and the PID namespace, outside which the numbers mean nothing.
    place: String,
    /// Each is a PID and a start time, in the kernel's ticks. It stands for its process group too.
    processes: Vec<(i32, u64)>,
}

/// A `run`, as another process can know it.
#[derive(Clone, Default, Hash, PartialEq, Eq, Serialize, Deserialize)]
pub struct Owner {
    place: String,
    pid: i32,
    start: u64,
}

impl Owner {
    fn of(pid: i32) -> Option<Self> {
        let stat = Process::new(pid).ok()?.stat().ok().filter(|stat| stat.state != 'Z')?;
        Some(Self { place: place(), pid, start: stat.starttime })
    }

    pub fn us() -> Self {
        Self::of(std::process::id() as i32).unwrap_or_default()
    }

    pub fn is_alive(&self) -> bool {
        Self::of(self.pid).as_ref() == Some(self)
    }
}

/// How long the job has run, if it is running.
pub fn age(folder: &Path) -> Option<std::time::Duration> {
    let began = folder.join(FILE).metadata().ok()?.modified().ok()?;
    is_alive(folder).then(|| began.elapsed().unwrap_or_default())
}

fn place() -> String {
    let namespace = fs::read_link(proc_root().join("self/ns/pid")).unwrap_or_default();
    format!("{} {}", host::boot_id(proc_root()), namespace.display())
}

/// If this fails, the lock on the job's logs still tells of most jobs.
pub fn write(folder: &Path, pids: &[i32]) {
    let identify = |pid: &i32| Some((*pid, Process::new(*pid).ok()?.stat().ok()?.starttime));
    let running = Running {
        version: VERSION,
        place: place(),
        processes: pids.iter().filter_map(identify).collect(),
    };
    let _ = serde_json::to_vec(&running).map(|text| fs::write(folder.join(FILE), text));
}

pub fn remove(folder: &Path) {
    let _ = fs::remove_file(folder.join(FILE));
}

/// Whether some process of the job is alive. A PID is not used again while a group has it as its number.
pub fn is_alive(folder: &Path) -> bool {
    let running = fs::read(folder.join(FILE))
        .ok()
        .and_then(|text| serde_json::from_slice::<Running>(&text).ok());
    let Some(running) = running.filter(|running| running.place == place()) else { return false };
    let all =
        all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok());
    let all: Vec<_> = all.collect();
    running.processes.into_iter().any(|(pid, start)| {
        let is_reused = all.iter().any(|stat| stat.pid == pid && stat.starttime != start);
        let mut members = all.iter().filter(|stat| stat.pgrp == pid || stat.pid == pid);
        !is_reused && members.any(|stat| stat.state != 'Z' || stat.num_threads > 1)
    })
}
