//! The machine that this process may use: its quota, its CPUs' idle time, its free memory and its clock.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use fit::kernel::CpuTimes;
use procfs::{FromRead, Meminfo};
use types::CpuSet;

use super::procs::{Procs, text};

/// Our cgroup for a controller, and those above it: a limit on any of them binds us.
pub(crate) fn cgroups(proc_root: &Path, controller: &str) -> Vec<PathBuf> {
    let procs = Procs::new(proc_root);
    let own = [controller, ""].map(|name| procs.cgroup(std::process::id() as i32, name));
    own.iter().flatten().flat_map(|dir| dir.ancestors().map(PathBuf::from)).collect()
}

fn number(path: PathBuf) -> Option<u64> {
    text(path)?.trim().parse().ok()
}

/// In CPUs. `None` if there is no limit.
pub(crate) fn quota(dir: &Path) -> Option<f64> {
    let v1 = || Some(text(dir.join("cpu.cfs_quota_us"))? + &text(dir.join("cpu.cfs_period_us"))?);
    let thousandths = fit::kernel::quota(text(dir.join("cpu.max")).or_else(v1)?.as_bytes())?;
    Some(f64::from(thousandths) / 1000.0)
}

/// The CPUs that our cgroups let us use, if the cpuset controller is on for any of them.
pub(crate) fn cpuset(proc_root: &Path) -> Option<CpuSet> {
    let files = cgroups(proc_root, "cpuset").into_iter().flat_map(|dir| {
        ["cpuset.effective_cpus", "cpuset.cpus.effective"].map(|name| dir.join(name))
    });
    files.filter_map(text).find_map(|list| list.parse().ok())
}

/// The least quota that binds a process and not us. One that we share is part of the machine's capacity.
pub(crate) fn own_quota(procs: &Procs, pid: i32) -> Option<f64> {
    let (ours, homes) =
        (cgroups(procs.root(), "cpu"), ["cpu", ""].map(|name| procs.cgroup(pid, name)));
    let dirs = homes.iter().flatten().flat_map(|dir| dir.ancestors());
    dirs.filter(|dir| !ours.iter().any(|our| our == dir)).filter_map(quota).reduce(f64::min)
}

/// Reads how long a set of CPUs has been idle.
#[derive(Debug)]
pub struct IdleClock(PathBuf);

impl IdleClock {
    /// A clock that reads from this procfs.
    pub fn new(proc_root: &Path) -> Self {
        Self(proc_root.join("stat"))
    }

    /// The sum since boot. Busy time is taken as the rest, so guest time counts once.
    pub fn read(&self, cpus: &CpuSet) -> Option<Duration> {
        self.idle_and_stolen(cpus).map(|[idle, _]| idle)
    }

    /// That, and the time in which a hypervisor has kept these CPUs waiting.
    pub(crate) fn idle_and_stolen(&self, cpus: &CpuSet) -> Option<[Duration; 2]> {
        let text = text(&self.0)?;
        let all = text.lines().filter_map(|line| CpuTimes::parse(line.as_bytes()));
        let ours = all.filter(|times| cpus.contains(times.cpu));
        let sums = ours.fold([0; 2], |[idle, stolen], it| [idle + it.idle, stolen + it.stolen]);
        Some(sums.map(Duration::from_micros))
    }
}

/// Bytes of memory, within our cgroups' limits.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    /// All that we may use.
    pub total: u64,
    /// What could be used now without swapping.
    pub available: u64,
}

/// What the kernel would take back from a cgroup before it swapped or killed, given its `memory.stat`.
/// Under cgroup v1 only the `total_` lines count the cgroups below it.
fn reclaimable(stat: &str) -> u64 {
    let value = |key: &str| {
        stat.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse::<u64>().ok())
    };
    let kinds = ["active_file", "inactive_file", "slab_reclaimable"];
    kinds.iter().filter_map(|kind| value(&format!("total_{kind}")).or_else(|| value(kind))).sum()
}

/// How much memory there is for jobs.
pub fn memory(proc_root: &Path) -> Option<Memory> {
    let info = Meminfo::from_file(proc_root.join("meminfo")).ok()?;
    let mut memory = Memory { total: info.mem_total, available: info.mem_available? };
    for dir in cgroups(proc_root, "memory") {
        let either = |v2, v1| number(dir.join(v2)).or_else(|| number(dir.join(v1)));
        let Some(limit) = either("memory.max", "memory.limit_in_bytes") else { continue };
        let stat = text(dir.join("memory.stat")).unwrap_or_default();
        let used = either("memory.current", "memory.usage_in_bytes").unwrap_or(0);
        memory.total = memory.total.min(limit);
        memory.available =
            memory.available.min(limit.saturating_sub(used.saturating_sub(reclaimable(&stat))));
    }
    Some(memory)
}

/// The clock's error, as the time service last estimated it. `None` if the clock is not synchronised.
#[allow(unsafe_code)]
pub fn clock_error() -> io::Result<Option<Duration>> {
    // SAFETY: the structure is all numbers, and with no modes set the call only fills it in.
    let (state, clock) = unsafe {
        let mut clock: libc::timex = std::mem::zeroed();
        (libc::adjtimex(&raw mut clock), clock)
    };
    match state {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(error_of(&clock)),
    }
}

/// The flag `STA_UNSYNC` says little, since chrony clears it only with `rtcsync`. So this goes by the largest
/// error, as `timedatectl` does. timesyncd estimates no error, and shows only in the offset that is left to slew.
fn error_of(clock: &libc::timex) -> Option<Duration> {
    const UNSYNCHRONISED: Duration = Duration::from_secs(16);
    let micros = |count: libc::c_long| Duration::from_micros(count.unsigned_abs());
    let offset = micros(clock.offset) / if clock.status & libc::STA_NANO == 0 { 1 } else { 1000 };
    (micros(clock.maxerror) < UNSYNCHRONISED).then(|| micros(clock.esterror) + offset)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn idle_time_is_read_by_cpu_number_across_gaps() {
        let root = tempfile::tempdir().unwrap();
        let stat = "cpu  9 9 9 999 9 0 0 0 0 0\ncpu0 5 0 5 100 20 0 0 0 5 0\n\
                    cpu2 5 0 5 300 0 0 0 7 5 0\ncpu3 0 0 0 500 0 0 0 0 0 0\nintr 1 2 3 4 5 6\n";
        std::fs::write(root.path().join("stat"), stat).unwrap();
        let idle = IdleClock::new(root.path()).read(&"0,2".parse().unwrap()).unwrap();
        assert_eq!(idle.as_millis() as u64 * procfs::ticks_per_second(), 420_000);
    }

    #[test]
    fn all_page_cache_is_room_and_shared_memory_is_not() {
        let v2 = "anon 7000\nfile 9300\nshmem 9000\ninactive_file 100\nactive_file 200\nslab_reclaimable 5\n";
        let v1 = "inactive_file 1\nactive_file 2\ntotal_inactive_file 100\ntotal_active_file 200\n";
        assert_eq!([v2, v1].map(reclaimable), [305, 300]);
    }

    #[test]
    fn a_quota_is_read_from_either_cgroup_version() {
        let read = |files: &[(&str, &str)]| {
            let dir = tempfile::tempdir().unwrap();
            files
                .iter()
                .for_each(|(name, text)| std::fs::write(dir.path().join(name), text).unwrap());
            quota(dir.path())
        };
        assert_eq!(read(&[("cpu.max", "150000 100000\n")]), Some(1.5));
        assert_eq!(read(&[("cpu.max", "max 100000\n")]), None);
        let v1 = |quota| read(&[("cpu.cfs_quota_us", quota), ("cpu.cfs_period_us", "100000\n")]);
        assert_eq!((v1("50000\n"), v1("-1\n")), (Some(0.5), None));
    }
}
