//! A seccomp filter can kill a process for any call of ours. So just before a program installs one, the
//! watcher ends, the pools are put back, and the library makes its last system call.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::calls::{PRCTL, SCHED_GETAFFINITY};

use super::trampoline::trampoline;
use crate::os::sys;
use crate::pools::{counting, loaded};
use crate::watcher::thread;

const SECCOMP: usize = if cfg!(target_arch = "x86_64") { 317 } else { 277 };
const SECCOMP_SET_MODE_STRICT: u32 = 0;
const SECCOMP_SET_MODE_FILTER: u32 = 1;
const PR_SET_SECCOMP: i32 = 22;
const SECCOMP_MODE_FILTER: usize = 2;
/// A program that is not root's sets this first, and may then install its filter by a call that we cannot see.
const PR_SET_NO_NEW_PRIVS: i32 = 38;

static CAN_KILL: AtomicBool = AtomicBool::new(false);

/// Whether the programs that this one starts inherit a filter that does more than make calls fail.
pub fn can_kill() -> bool {
    CAN_KILL.load(Relaxed)
}

/// A `sock_fprog`, whose steps are a code, two jumps and a constant.
#[repr(C)]
struct Filter {
    length: u16,
    steps: *const Step,
}

#[repr(C)]
struct Step(u16, [u8; 2], u32);

impl Step {
    fn may_be_fatal(&self) -> bool {
        const RETURN: u16 = 6;
        const ERRNO_LOG_AND_ALLOW: [u32; 3] = [0x0005, 0x7ffc, 0x7fff];
        self.0 & 7 == RETURN && !(self.0 == RETURN && ERRNO_LOG_AND_ALLOW.contains(&(self.2 >> 16)))
    }
}

fn stand_down() {
    if loaded::all().next().is_some() && !sys::is_sandboxed() {
        thread::ban();
    }
    sys::enter_sandbox();
}

fn before_filter(address: usize) {
    // SAFETY: the program is about to give this to the kernel. With a null one it only asks what that supports.
    let steps = unsafe {
        let filter = (address as *const Filter).as_ref().filter(|filter| !filter.steps.is_null());
        filter.map(|filter| core::slice::from_raw_parts(filter.steps, filter.length.into()))
    };
    if let Some(steps) = steps {
        CAN_KILL.fetch_or(steps.iter().any(Step::may_be_fatal), Relaxed);
        stand_down();
    }
}

fn before_prctl([option, mode, filter]: [usize; 3]) {
    match option as i32 {
        PR_SET_SECCOMP if mode == SECCOMP_MODE_FILTER => before_filter(filter),
        PR_SET_SECCOMP | PR_SET_NO_NEW_PRIVS => stand_down(),
        _ => {}
    }
}

trampoline!(prctl, |call, next| {
    before_prctl(call.first());
    next
});

trampoline!(syscall, |call, next| {
    let [number, first, second, third] = call.first();
    match number as u32 as usize {
        PRCTL => before_prctl([first, second, third]),
        SECCOMP if first as u32 == SECCOMP_SET_MODE_FILTER => before_filter(third),
        SECCOMP if first as u32 == SECCOMP_SET_MODE_STRICT && second as u32 == 0 => stand_down(),
        SCHED_GETAFFINITY => _ = counting::note(call.caller),
        _ => {}
    }
    next
});
