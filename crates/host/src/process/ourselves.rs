//! What this process may use, and how it fits itself to be a daemon.

use std::path::Path;
use std::sync::{OnceLock, mpsc};
use std::{io, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use types::{CpuSet, Cpus};

use super::affinity;
use crate::procfs::{machine, topology};

/// The CPUs that we may run on, and how much of them our quota lets us use.
pub fn cpus(proc_root: &Path) -> io::Result<(CpuSet, Cpus)> {
    let set = ours().ok_or_else(|| io::Error::other("cannot read our CPU affinity"))?;
    let quotas =
        machine::cgroups(proc_root, "cpu").into_iter().filter_map(|dir| machine::quota(&dir));
    let capacity = quotas.fold(set.len() as f64, f64::min);
    Ok((set, Cpus(capacity)))
}

/// The settings of this machine that keep a daemon from seeing it as it is, each with its remedy.
pub fn quirks(proc_root: &Path, sys_root: &Path) -> Vec<String> {
    let ours = ours().unwrap_or_default();
    let permitted =
        machine::cpuset(proc_root).unwrap_or_else(|| topology::cpus(sys_root, "online"));
    let (unseen, tickless) =
        (permitted.without(&ours), topology::cpus(sys_root, "nohz_full").and(&ours));
    let unseen = (!unseen.is_empty()).then(|| {
        format!(
            "CPUs {unseen} are outside our affinity, by taskset, isolcpus or CPUAffinity=, so they are not measured or reserved; \
             if jobs use them, set CPUAffinity= for the service to all CPUs"
        )
    });
    let tickless = (!tickless.is_empty()).then(|| {
        format!(
            "on CPUs {tickless}, nohz_full updates a lone thread's CPU time only once a second; \
             if jobs use them, set tau and gamma to 2s or more, with a max_pause to match"
        )
    });
    unseen.into_iter().chain(tickless).collect()
}

/// Takes all the descriptors that this process may have.
pub fn raise_descriptor_limit() {
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
}

/// Fits this process to be the daemon or its guardian: all the descriptors and locked memory that it may
/// have, and a prompt wake-up on a crowded machine. Whatever is not permitted is done without.
pub fn prepare_daemon() {
    raise_descriptor_limit();
    let most = getrlimit(Resource::Memlock).maximum;
    let _ = setrlimit(Resource::Memlock, Rlimit { current: most, maximum: most });
    let _ = rustix::process::setpriority_process(None, -15);
    // Where Linux shares time among sessions first, that counts only within ours.
    if rustix::process::getsid(None).is_ok_and(|leader| leader == rustix::process::getpid()) {
        let _ = std::fs::write("/proc/self/autogroup", "-15");
    }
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

/// A thread that only sleeps. The kernel keeps its affinity at the CPUs that the process was given,
/// through hotplug and changes of cpuset, while other threads narrow theirs.
static SLEEPER: OnceLock<Option<i32>> = OnceLock::new();

fn start_sleeper() -> Option<i32> {
    let (sender, tid) = mpsc::channel();
    let sleep = move || {
        let _ = sender.send(rustix::thread::gettid().as_raw_pid());
        loop {
            thread::park();
        }
    };
    thread::Builder::new().name("cons-cpus".into()).spawn(sleep).ok()?;
    tid.recv().ok()
}

/// The CPUs that this process was given, whichever of them it keeps off.
pub(crate) fn ours() -> Option<CpuSet> {
    affinity::of(SLEEPER.get().copied().flatten().unwrap_or(0))
}

/// Lets the calling thread run on all this process's CPUs but these, if any are left. Call it again
/// from time to time, to follow hotplug. [`crate::cpus`] still gives them all.
/// Cores that groups own are the idlest, so the kernel would wake us there, and a service would wait behind us.
pub fn keep_off(taken: &CpuSet) {
    if taken.is_empty() && SLEEPER.get().is_none() {
        return;
    }
    let Some(ours) = SLEEPER.get_or_init(start_sleeper).and_then(affinity::of) else { return };
    let wanted = ours.without(taken);
    if affinity::of(0).as_ref() != Some(&wanted) {
        // The kernel refuses an empty set, and staying where we are harms no job.
        let _ = affinity::set(0, Some(&wanted));
    }
}
