//! What this process may use, and how it fits itself to be a daemon.

use std::io;
use std::path::Path;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use types::{CpuSet, Cpus};

use super::aside;
use crate::read::machine;

/// The CPUs that we may run on, and how much of them our quota lets us use.
pub fn cpus(proc_root: &Path) -> io::Result<(CpuSet, Cpus)> {
    let set = aside::ours().ok_or_else(|| io::Error::other("cannot read our CPU affinity"))?;
    let quotas =
        machine::cgroups(proc_root, "cpu").into_iter().filter_map(|dir| machine::quota(&dir));
    let capacity = quotas.fold(set.len() as f64, f64::min);
    Ok((set, Cpus(capacity)))
}

/// Takes all the descriptors that this process may have.
pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Fits this process to be the daemon or its guardian: all the descriptors that it may have, and
/// a prompt wake-up on a crowded machine. Whatever is not permitted is done without.
pub fn prepare_daemon() {
    raise_descriptor_limit();
    let _ = rustix::process::setpriority_process(None, -15);
    // From Linux 6.12, any task that asks for a short slice may preempt others when it wakes.
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: 500_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads `attributes`, which is live and states its own size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}
