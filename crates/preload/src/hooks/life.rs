//! The life of a process and of its threads.

use core::sync::atomic::Ordering::Relaxed;

use fit::settings;

use super::discover;
use super::trampoline::trampoline;
use crate::os::libc::{self, ENOSYS, call_next};
use crate::os::{environment, sys};
use crate::peers::ledger::Ledger;
use crate::pools::controls::CONTROLS;
use crate::pools::{loaded, workers};
use crate::watcher::thread;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn() = at_start;

/// A preloaded library's destructor runs before those of the runtimes.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn arrive() {
    Ledger::open(&environment::path(settings::LEDGER)).inspect(Ledger::arrive);
}

extern "C" fn at_start() {
    if environment::mode().is_some() {
        arrive();
        libc::around_forks(None, None, Some(arrive));
    }
}

extern "C" fn at_exit() {
    if loaded::all().next().is_some() {
        CONTROLS.with(|controls| controls.holds += 1);
    }
}

/// A thread that begins in a runtime's code is one of its pool.
#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut usize,
    attributes: usize,
    start: usize,
    argument: usize,
) -> i32 {
    let pool = loaded::at(start).inspect(|(_, pool)| pool.unread.store(false, Relaxed));
    // SAFETY: this is the call that the program made.
    let status = unsafe {
        call_next!(pthread_create(thread => *mut usize, attributes => usize, start => usize, argument => usize) -> i32)
    };
    if let Some((place, pool)) = pool.filter(|_| status == Some(0)) {
        let mut clock = 0;
        // SAFETY: a pool's thread lives until its runtime ends it, which this one is not doing now.
        unsafe {
            call_next!(pthread_getcpuclockid(*thread => usize, &mut clock => *mut i32) -> i32)
        };
        workers::add(clock, place);
        if pool.workers.fetch_add(1, Relaxed) == 0 && pool.is_openmp() {
            discover::look_for_quiet_blas(pool);
        }
        thread::start();
    }
    status.unwrap_or(ENOSYS)
}

// A process whose first thread ends lives until its last one does, and ours must not be that.
trampoline!(pthread_exit, |_, next| {
    if sys::tid() == sys::pid() {
        thread::ban();
    }
    next
});

/// The kernel refuses some changes of namespace to a process that has several threads.
fn alone(call: impl FnOnce() -> Option<i32>) -> i32 {
    if loaded::all().next().is_none() {
        return call().unwrap_or(-1);
    }
    thread::ban();
    let status = call().unwrap_or(-1);
    // SAFETY: the function gives the address of this thread's errno.
    unsafe {
        let errno = call_next!(__errno_location() -> *mut i32).map(|errno| (errno, *errno));
        thread::allow();
        errno.into_iter().for_each(|(errno, value)| *errno = value);
    }
    status
}

#[unsafe(no_mangle)]
unsafe extern "C" fn unshare(flags: i32) -> i32 {
    // SAFETY: this is the call that the program made.
    alone(|| unsafe { call_next!(unshare(flags => i32) -> i32) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setns(descriptor: i32, kind: i32) -> i32 {
    // SAFETY: this is the call that the program made.
    alone(|| unsafe { call_next!(setns(descriptor => i32, kind => i32) -> i32) })
}

/// GCC's AddressSanitizer refuses to run behind any preloaded library, unless it is told this. The
/// command says the same in the environment, for programs that have this function themselves.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const core::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
