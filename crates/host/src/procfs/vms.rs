//! Tells from outside what a QEMU is doing, and finds libvirt's domains. It never speaks QMP:
//! a monitor serves one client at a time, and libvirt keeps its own.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::procs::{Procs, text};

/// How the names of QEMU's migration threads begin, up to version 9.0 and since.
const MIGRATION_THREADS: [&str; 6] =
    ["live_migration", "bg_snapshot", "multifd", "postcopy/", "return path", "mig/"];
/// A vCPU that has had less CPU time than this has only been reset.
const UNSTARTED: Duration = Duration::from_millis(20);

/// Whether this process is a virtual machine.
pub fn is_vm(proc_root: &Path, pid: i32) -> bool {
    Procs::new(proc_root).is_gpu_job_and_vm(pid).1
}

/// Whether this QEMU is sending or receiving a migration. `None` if its threads have no names to
/// tell by: before QEMU 11 that takes `-name debug-threads=on`, which libvirt gives.
pub fn is_migrating(proc_root: &Path, pid: i32) -> Option<bool> {
    let procs = Procs::new(proc_root);
    let mut vcpus = Vec::new();
    for tid in procs.threads(pid) {
        let name = procs.file(pid, &format!("task/{tid}/comm")).unwrap_or_default();
        if MIGRATION_THREADS.iter().any(|start| name.starts_with(start)) {
            return Some(true);
        }
        vcpus.extend((name.starts_with("CPU ") || name.starts_with("ALL CPUs")).then_some(tid));
    }
    // A migration is received by the main thread, while the vCPUs wait.
    let waits = |tid: &i32| procs.run_and_wait(pid, *tid).is_some_and(|(run, _)| run < UNSTARTED);
    (!vcpus.is_empty())
        .then(|| vcpus.iter().all(waits) && has_argument(&procs, pid, |word| word == "-incoming"))
}

fn has_argument(procs: &Procs, pid: i32, test: impl Fn(&str) -> bool) -> bool {
    procs.file(pid, "cmdline").is_some_and(|line| line.split('\0').any(test))
}

/// Where libvirt keeps a pidfile for each running domain of this user's session, or of the system.
fn pid_dir(user: Option<u32>) -> PathBuf {
    let us = rustix::process::geteuid();
    let variable = |name| std::env::var_os(name).map(PathBuf::from);
    let runtime = match user {
        None if us.is_root() => return "/run/libvirt/qemu".into(),
        Some(uid) if uid != us.as_raw() => Some(format!("/run/user/{uid}").into()),
        _ => variable("XDG_RUNTIME_DIR")
            .or_else(|| variable("XDG_CACHE_HOME"))
            .or_else(|| Some(variable("HOME")?.join(".cache"))),
    };
    runtime.unwrap_or_default().join("libvirt/qemu/run")
}

/// The names and PIDs of the running domains that are `wanted`.
pub(crate) fn domains(
    procs: &Procs,
    user: Option<u32>,
    wanted: impl Fn(&str) -> bool,
) -> Vec<(String, i32)> {
    const MOST_FILES: usize = 4096;
    let domain = |entry: std::fs::DirEntry| {
        let name = entry.file_name().to_str()?.strip_suffix(".pid")?.to_owned();
        // The directory may be a user's, and a FIFO or a huge file would hold the daemon up.
        entry.metadata().ok().filter(|file| wanted(&name) && file.is_file() && file.len() < 32)?;
        let pid = text(entry.path())?.trim().parse().ok()?;
        // A pidfile outlasts a crash, and is written before QEMU has started.
        let guest = format!("guest={},", name.replace(',', ",,"));
        has_argument(procs, pid, |word| format!("{word},").starts_with(&guest))
            .then_some((name, pid))
    };
    let entries = std::fs::read_dir(pid_dir(user)).into_iter().flatten().flatten();
    entries.take(MOST_FILES).filter_map(domain).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_migration_is_told_by_threads_in_either_direction() {
        let ask = |arguments: &str, threads: &[(&str, u64)]| {
            let root = tempfile::tempdir().unwrap();
            for (tid, (name, ms)) in threads.iter().enumerate() {
                let dir = root.path().join(format!("7/task/{tid}"));
                std::fs::create_dir_all(&dir).unwrap();
                std::fs::write(dir.join("comm"), format!("{name}\n")).unwrap();
                std::fs::write(dir.join("schedstat"), format!("{ms}000000 0 1\n")).unwrap();
            }
            std::fs::write(root.path().join("7/cmdline"), arguments).unwrap();
            is_migrating(root.path(), 7)
        };
        assert_eq!(ask("", &[("qemu-system-x86", 900), ("qemu-system-x86", 900)]), None);
        assert_eq!(ask("", &[("CPU 0/KVM", 1), ("worker", 5)]), Some(false));
        assert_eq!(ask("", &[("CPU 0/KVM", 900), ("mig/src/main", 5)]), Some(true));
        assert_eq!(ask("qemu\0-incoming\0defer", &[("CPU 0/KVM", 1)]), Some(true));
        assert_eq!(ask("qemu\0-incoming\0defer", &[("CPU 0/KVM", 900)]), Some(false));
    }
}
