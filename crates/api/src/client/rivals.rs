//! Finds the work that slows an urgent job and does not give way to it, and says what to do about it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use procfs::process::{Process, all_processes};

use super::Client;
use crate::base::{tame_line, warn};
use crate::protocol::{Report, Request};

const WINDOW: Duration = Duration::from_millis(300);
/// The looks begin a window apart, and grow further apart up to this.
const SELDOM: Duration = Duration::from_secs(10);
/// Waiting, or using, less than this many CPUs is not worth a message.
const NOTABLE: f64 = 0.15;
const NAMED: usize = 3;

/// Each process's CPU time in ticks, with that of the children that it has reaped.
fn cpu_times() -> BTreeMap<i32, (u64, String)> {
    let stats = all_processes().into_iter().flatten().flatten().filter_map(|p| p.stat().ok());
    let ticks = |s: &procfs::process::Stat| s.utime + s.stime + (s.cutime + s.cstime) as u64;
    stats.map(|stat| (stat.pid, (ticks(&stat), stat.comm))).collect()
}

/// The nanoseconds that these processes' threads have waited for a CPU.
fn waited(pids: &[i32]) -> u64 {
    let tasks = pids.iter().filter_map(|&pid| Process::new(pid).ok()?.tasks().ok());
    tasks.flatten().flatten().filter_map(|task| task.schedstat().ok()).map(|s| s.run_delay).sum()
}

/// Watches for a moment, if this user has an urgent group. Returns a message if that is being slowed.
pub fn in_the_way(report: &Report) -> Option<String> {
    let (us, groups) = (rustix::process::geteuid().as_raw(), &report.status.groups);
    let ours = groups.iter().filter(|group| group.status.user == us);
    let urgent: Vec<_> = ours.clone().filter(|group| group.urgent).collect();
    let name = &urgent.first()?.status.name;
    let pids: Vec<i32> = urgent.iter().flat_map(|group| group.pids.clone()).collect();
    let (before, waited_before) = (cpu_times(), waited(&pids));
    std::thread::sleep(WINDOW);
    let wait = Duration::from_nanos(waited(&pids).saturating_sub(waited_before));
    (wait.div_duration_f64(WINDOW) >= NOTABLE).then_some(())?;
    let registered: BTreeSet<i32> = ours.flat_map(|group| group.pids.clone()).collect();
    let rival = |(pid, (ticks, comm)): (i32, (u64, String))| {
        let seconds =
            ticks.checked_sub(before.get(&pid)?.0)? as f64 / procfs::ticks_per_second() as f64;
        let cpus = seconds / WINDOW.as_secs_f64();
        let is_rival = cpus >= NOTABLE && !registered.contains(&pid) && !comm.starts_with("cons-");
        is_rival.then_some((cpus, pid, comm))
    };
    let mut rivals: Vec<(f64, i32, String)> = cpu_times().into_iter().filter_map(rival).collect();
    rivals.sort_by(|a, b| b.0.total_cmp(&a.0));
    rivals.truncate(NAMED);
    let describe = |(cpus, pid, comm): &(f64, i32, String)| {
        format!("{} (pid {pid}, {cpus:.1} CPUs)", tame_line(comm))
    };
    let names: Vec<String> = rivals.iter().map(describe).collect();
    let is_ours = |pid: &i32| Process::new(*pid).and_then(|p| p.uid()).is_ok_and(|uid| uid == us);
    let own = rivals.iter().map(|(_, pid, _)| *pid).filter(is_ours).map(|pid| pid.to_string());
    let remedy = match own.collect::<Vec<_>>().join(",") {
        pids if pids.is_empty() => {
            "that is other users' work, which only they or an administrator can move".into()
        }
        pids => format!(
            "unregistered work of yours gives way after `consolidator register other --pid {pids}`"
        ),
    };
    (!names.is_empty())
        .then(|| format!("{name} is urgent, but is slowed by {}; {remedy}", names.join(", ")))
}

/// Keeps looking, on a thread of its own, until there is something to tell the user. Call it with the
/// signals blocked that are relayed to jobs.
pub fn watch(dir: &Path) {
    let dir = dir.to_owned();
    let _ = std::thread::Builder::new().spawn(move || {
        let mut pause = WINDOW / 3;
        loop {
            std::thread::sleep(pause);
            pause = (pause * 3).min(SELDOM);
            // No connection is kept, since a daemon that was started on demand would stay for it.
            let report = Client::connect(&dir).and_then(|mut client| client.ask(Request::Status));
            if let Some(message) = report.ok().as_ref().and_then(in_the_way) {
                return warn(message);
            }
        }
    });
}
