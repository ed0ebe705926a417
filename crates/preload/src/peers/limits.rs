//! The CPUs and the quota that this process has, and how much of them is in use.

use fit::kernel::{self, CpuCgroup, CpuTimes};
use fit::width_log::{Reason, Width};

use crate::os::cpus::Cpus;
use crate::os::file::{self, File, Path};

pub struct Limits {
    pub cpus: Cpus,
    quota: Option<Quota>,
}

struct Quota {
    /// Rounded to the nearest, and at least one.
    cpus: u32,
    /// The file that counts its cgroup's CPU time.
    usage: Path,
}

/// The lowest quota of our cgroup and its ancestors. A container may have its own cgroup mounted as
/// the root, where the path does not exist. The walk upwards ends there all the same.
fn quota() -> Option<Quota> {
    let mut listing = [0; 4096];
    let cgroup = CpuCgroup::parse(file::read(&[b"/proc/self/cgroup"], &mut listing)?)?;
    let (root, path, files, usage): (_, _, &[_], _) = match cgroup {
        CpuCgroup::V1(path) => (
            "/sys/fs/cgroup/cpu",
            path,
            &["/cpu.cfs_quota_us", "/cpu.cfs_period_us"],
            "/cpuacct.usage",
        ),
        CpuCgroup::V2(path) => ("/sys/fs/cgroup", path, &["/cpu.max"], "/cpu.stat"),
    };
    let path = path.strip_suffix(b"/").unwrap_or(path);
    let ends = (0..=path.len()).filter(|end| path.get(*end).is_none_or(|byte| *byte == b'/'));
    let quotas = ends.filter_map(|end| {
        let dir = path.get(..end).filter(|dir| !fit::settings::is_gate(file::name(dir)))?;
        let (mut text, mut length) = ([0; 64], 0);
        for name in files {
            length +=
                file::read(&[root.as_bytes(), dir, name.as_bytes()], text.get_mut(length..)?)?
                    .len();
        }
        Some((kernel::quota(text.get(..length)?)?, dir))
    });
    let (thousandths, dir) = quotas.min_by_key(|(thousandths, _)| *thousandths)?;
    let usage = Path::of(&[root.as_bytes(), dir, usage.as_bytes()]);
    Some(Quota { cpus: (thousandths.saturating_add(500) / 1000).max(1), usage })
}

/// How many threads of the whole machine want a CPU now, counting the caller.
pub fn runnable() -> Option<u32> {
    kernel::runnable(file::read(&[b"/proc/loadavg"], &mut [0; 128])?)
}

/// Where cores have several CPUs, they are taken to have two.
pub fn cpus_in_a_core() -> u32 {
    let mut buffer = [0; 1];
    1 + u32::from(file::read(&[b"/sys/devices/system/cpu/smt/active"], &mut buffer) == Some(b"1"))
}

/// The sums over our CPUs of what [`CpuTimes`] has.
#[derive(Default)]
pub struct Times {
    pub unused: u64,
    pub nice: u64,
    /// How many CPUs the whole machine has.
    pub machine_cpus: u32,
}

impl Limits {
    /// `None` if the CPUs are unknown.
    pub fn on(cpus: Cpus) -> Option<Self> {
        (cpus.count() > 0)
            .then(|| Self { cpus, quota: quota().filter(|quota| quota.cpus < cpus.count()) })
    }

    pub fn quota(&self) -> Option<u32> {
        self.quota.as_ref().map(|quota| quota.cpus)
    }

    /// The width of a process that is alone.
    pub fn widest(&self) -> Width {
        match self.quota() {
            Some(threads) => Width { threads, reason: Reason::Quota },
            None => Width { threads: self.cpus.count(), reason: Reason::Alone },
        }
    }

    /// A hash that processes with the same limits have in common.
    pub fn place(&self) -> u64 {
        let cgroup = self.quota.iter().flat_map(|quota| quota.usage.bytes());
        let parts = self.cpus.0.into_iter().chain(cgroup.map(|byte| u64::from(*byte)));
        parts
            .fold(1, |hash, part| (hash.rotate_left(29) ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15))
    }

    /// The CPU time that has been charged to the quota, in microseconds.
    pub fn quota_used(&self) -> Option<u64> {
        kernel::usage(File::open(&self.quota.as_ref()?.usage, File::READ)?.read(&mut [0; 64])?)
    }

    pub fn times(&self) -> Option<Times> {
        let (mut times, mut ours) = (Times::default(), 0);
        File::open(&Path::of(&[b"/proc/stat"]), File::READ)?.lines(|line| {
            let one = CpuTimes::parse(line).inspect(|_| times.machine_cpus += 1);
            if let Some(one) = one.filter(|one| self.cpus.has(one.cpu)) {
                (times.unused, times.nice) =
                    (times.unused + one.idle + one.stolen, times.nice + one.nice);
                ours += 1;
            }
            line.starts_with(b"cpu")
        });
        // A container may show made-up CPUs, and a sandbox may count no time at all.
        (ours == self.cpus.count() && times.unused > 0).then_some(times)
    }
}
