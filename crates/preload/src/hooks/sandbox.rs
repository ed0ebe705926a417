//! A seccomp filter can kill a process for any call of ours. So just before a program installs one, the
//! watcher ends, the pools are put back, and the library makes its last system call.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::calls::{PRCTL, SCHED_GETAFFINITY, SCHED_SETAFFINITY};
use fit::seccomp::{self, Step};
use fit::settings::FILTERS;

use super::inherit;
use super::trampoline::trampoline;
use crate::os::environment::{Environment, variable};
use crate::os::file::{File, Path};
use crate::os::sys;
use crate::pools::counting::{self, Question};
use crate::pools::{loaded, placement};
use crate::watcher::thread;

const SECCOMP: usize = if cfg!(target_arch = "x86_64") { 317 } else { 277 };
const SECCOMP_SET_MODE_STRICT: u32 = 0;
const SECCOMP_SET_MODE_FILTER: u32 = 1;
const PR_SET_SECCOMP: i32 = 22;
const SECCOMP_MODE_FILTER: usize = 2;
/// A program that is not root's sets this first, and may then install its filter by a call that we cannot see.
const PR_SET_NO_NEW_PRIVS: i32 = 38;

static CAN_KILL: AtomicBool = AtomicBool::new(false);

/// Whether the programs that this one starts inherit a filter that can kill them for our calls.
pub fn can_kill() -> bool {
    CAN_KILL.load(Relaxed)
}

/// A `sock_fprog`.
#[repr(C)]
struct Filter {
    length: u16,
    steps: *const Step,
}

/// Call before the first system call. A static program, or one from before this environment was made,
/// may have installed a filter unseen. The loader has just opened and read files, so this can too.
pub fn check_inherited() {
    let mut found = 0;
    File::open(&Path::of(&[b"/proc/self/status"]), File::READ).and_then(|status| {
        status.lines(|line| {
            found = seccomp::filters(line).unwrap_or(found);
            !line.starts_with(b"Cpus_allowed")
        })
    });
    if found > harmless_filters() {
        sys::enter_sandbox();
    }
}

fn harmless_filters() -> u64 {
    variable(FILTERS).and_then(fit::kernel::number).unwrap_or(0)
}

/// Tells the programs that this one starts of one more.
fn count_harmless_filter() -> Option<()> {
    let count = harmless_filters() + 1;
    let digits = Environment::ours()
        .find(FILTERS)
        .filter(|_| variable(FILTERS).is_some_and(|old| old.len() == 3))?;
    for (at, unit) in [100, 10, 1].into_iter().enumerate() {
        // SAFETY: the value has three bytes, and is writable, since it was not known when the program was built.
        unsafe { *digits.add(at).cast() = b'0' + (count / unit % 10) as u8 };
    }
    Some(())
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
        match seccomp::can_kill(steps) {
            true => CAN_KILL.store(true, Relaxed),
            false => _ = count_harmless_filter(),
        }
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
    if inherit::CALLS.contains(&(number as u32 as usize)) {
        placement::hide();
    }
    match number as u32 as usize {
        PRCTL => before_prctl([first, second, third]),
        SECCOMP if first as u32 == SECCOMP_SET_MODE_FILTER => before_filter(third),
        SECCOMP if first as u32 == SECCOMP_SET_MODE_STRICT && second as u32 == 0 => stand_down(),
        SCHED_GETAFFINITY => {
            counting::note(call.caller, Question::Direct);
            return inherit::make_hidden(call, next);
        }
        SCHED_SETAFFINITY if first as u32 == 0 => return inherit::pin(call, next, 2),
        SCHED_SETAFFINITY => return inherit::make_hidden(call, next),
        _ => {}
    }
    next
});
