//! Keeps our own work off the cores that groups own. Those are the idlest, so the kernel would
//! wake us there, and a service would wait behind our chores.

use std::sync::{OnceLock, mpsc};
use std::thread;

use types::CpuSet;

use super::affinity;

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
