//! The file `running` in a job's folder. It names the job's process group for as long as the job runs, so
//! that a later `run` can wait for a job whose keeper was killed, and does not start a second copy.

use std::fs;
use std::path::Path;

use procfs::process::{Process, all_processes};
use serde::{Deserialize, Serialize};

use crate::base::paths::proc_root;

const VERSION: u32 = 1;
const FILE: &str = "running";

#[derive(Serialize, Deserialize)]
struct Running {
    version: u32,
    /// The boot and the PID namespace, outside which the numbers mean nothing.
    place: String,
    group: i32,
    /// When its leader began, in the kernel's ticks.
    start: u64,
}

fn place() -> String {
    let namespace = fs::read_link(proc_root().join("self/ns/pid")).unwrap_or_default();
    format!("{} {}", host::boot_id(proc_root()), namespace.display())
}

/// If this fails, the lock on the job's logs still tells of most jobs.
pub fn write(folder: &Path, group: i32) {
    let Ok(leader) = Process::new(group).and_then(|leader| leader.stat()) else { return };
    let running = Running { version: VERSION, place: place(), group, start: leader.starttime };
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
    let Some(Running { group, start, .. }) = running.filter(|running| running.place == place())
    else {
        return false;
    };
    let all =
        all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok());
    let members: Vec<_> = all.filter(|stat| stat.pgrp == group || stat.pid == group).collect();
    let is_reused = members.iter().any(|stat| stat.pid == group && stat.starttime != start);
    !is_reused && members.iter().any(|stat| stat.state != 'Z' || stat.num_threads > 1)
}
