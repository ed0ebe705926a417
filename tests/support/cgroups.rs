//! Reads which cgroups a process is in, and makes one that an ordinary user may manage.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use skips::skip;

/// Its cgroup v2 directory.
pub fn cgroup(pid: u32) -> Option<PathBuf> {
    let listed = fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?;
    let path = listed.lines().find_map(|line| line.strip_prefix("0::/"))?;
    let mut mounts = procfs::mounts().ok()?.into_iter();
    Some(PathBuf::from(mounts.find(|mount| mount.fs_vfstype == "cgroup2")?.fs_file).join(path))
}

/// A thread's directory in the hierarchy that has the CPU controller.
pub fn cpu_cgroup(tid: u32) -> Option<PathBuf> {
    let listed = fs::read(format!("/proc/{tid}/cgroup")).ok()?;
    match ::fit::kernel::CpuCgroup::parse(&listed)? {
        ::fit::kernel::CpuCgroup::V1(path) => {
            Some(format!("/sys/fs/cgroup/cpu{}", str::from_utf8(path).ok()?).into())
        }
        ::fit::kernel::CpuCgroup::V2(_) => cgroup(tid),
    }
}

pub fn threads(pid: u32) -> Vec<u32> {
    let listed = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten();
    listed.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).collect()
}

/// The priority gate's cgroups that have a thread of this process.
pub fn gate_cgroups(pid: u32) -> BTreeSet<PathBuf> {
    let is_ours = |dir: &PathBuf| {
        dir.to_string_lossy().contains("/consolidator-gate-")
            && !dir.ends_with("consolidator-gate-rest")
    };
    threads(pid).into_iter().filter_map(cpu_cgroup).filter(is_ours).collect()
}

/// Whether the priority gate withholds CPU time from a thread of this process.
pub fn is_held(pid: u32) -> bool {
    let is_idle =
        |dir: &PathBuf| fs::read_to_string(dir.join("cpu.idle")).is_ok_and(|it| it == "1\n");
    gate_cgroups(pid).iter().any(is_idle) || is_held_by_its_managers_cgroup(pid)
}

/// Whether a cgroup above its own, such as its pod's, has the priority gate's quota.
fn is_held_by_its_managers_cgroup(pid: u32) -> bool {
    let has_quota = |dir: &std::path::Path| {
        let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"].map(|file| dir.join(file));
        let values: String = files.iter().flat_map(fs::read_to_string).collect();
        values.split_whitespace().eq(["1000", "1000000"])
    };
    cpu_cgroup(pid).is_some_and(|own| own.ancestors().skip(1).any(has_quota))
}

/// Whether that leaves it not even an idle CPU.
pub fn has_gate_quota(pid: u32) -> bool {
    let files = gate_cgroups(pid)
        .into_iter()
        .flat_map(|dir| ["cpu.max", "cpu.cfs_quota_us"].map(|file| dir.join(file)));
    files.flat_map(fs::read_to_string).any(|quota| quota.starts_with("1000"))
}

pub fn has_priority_gate() -> bool {
    let found = host::priority_gate("/proc".as_ref());
    found.inspect_err(|error| skip(format!("the priority gate: {error}"))).is_ok()
}

/// A new cgroup with the CPU controller, which belongs to a user, as one does under their systemd.
pub struct Delegated(PathBuf);

impl Delegated {
    /// The tests must have root.
    pub fn to(uid: u32) -> Option<Self> {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let ours = cpu_cgroup(std::process::id())?;
        // On v2, only the root may have both processes and children with controllers.
        let parent = if ours.join("tasks").exists() { ours } else { "/sys/fs/cgroup".into() };
        let name = format!("delegated-test-{}-{}", std::process::id(), MADE.fetch_add(1, Relaxed));
        let made = Self(parent.join(name));
        let hand_over = || {
            fs::create_dir(&made.0)?;
            let files = fs::read_dir(&made.0)?.flatten().map(|entry| entry.path());
            let mut paths = files.chain([made.0.clone()]);
            paths.try_for_each(|path| std::os::unix::fs::chown(path, Some(uid), None))
        };
        hand_over().inspect_err(|error| skip(format!("cannot delegate a cgroup: {error}"))).ok()?;
        Some(made)
    }

    pub fn admit(&self, pid: u32) {
        fs::write(self.0.join("cgroup.procs"), pid.to_string()).unwrap();
    }
}

impl Drop for Delegated {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.0);
    }
}
