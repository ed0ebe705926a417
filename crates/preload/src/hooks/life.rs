//! The life of a process and of its threads.

use core::ffi::c_char;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::Relaxed;

use fit::width_log::Runtime;

use super::trampoline::trampoline;
use super::{discover, portable};
use crate::os::libc::{ENOSYS, call_next};
use crate::os::{environment, sys};
use crate::peers::budget;
use crate::pools::controls::CONTROLS;
use crate::pools::{loaded, openblas, placement, workers};
use crate::watcher::thread;

static FIRST_THREAD: AtomicUsize = AtomicUsize::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static AT_START: extern "C" fn(i32, *mut *mut c_char) = at_start;

/// A preloaded library's destructor runs before those of the runtimes.
#[used]
#[unsafe(link_section = ".fini_array")]
static AT_EXIT: extern "C" fn() = at_exit;

extern "C" fn at_start(_count: i32, arguments: *mut *mut c_char) {
    environment::note_arguments(arguments);
    budget::note_start();
    portable::choose_name();
    FIRST_THREAD.store(sys::thread_pointer(), Relaxed);
}

extern "C" fn at_exit() {
    if loaded::all().next().is_some() {
        CONTROLS.with(|controls| controls.holds += 1);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn pthread_create(
    thread: *mut usize,
    attributes: usize,
    start: usize,
    argument: usize,
) -> i32 {
    // SAFETY: these are the program's arguments.
    placement::hidden(|| unsafe { create(thread, attributes, start, argument) })
}

/// A thread that begins in a runtime's code is one of its pool.
pub unsafe extern "C" fn create(
    thread: *mut usize,
    attributes: usize,
    start: usize,
    argument: usize,
) -> i32 {
    let pool = loaded::at(start).filter(|(_, pool)| !pool.is_mpi()).inspect(|(place, pool)| {
        pool.routine.store(start, Relaxed);
        match pool.is(Runtime::OpenBlas) {
            true => openblas::pool_starts(*place),
            false => pool.unread.store(false, Relaxed),
        }
    });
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
            discover::openmp_starts(pool);
        }
        thread::start();
    }
    status.unwrap_or(ENOSYS)
}

// A process whose first thread ends lives until its last one does, and ours must not be that.
trampoline!(pthread_exit, |_, next| {
    match loaded::all().next() {
        Some(_) if sys::tid() == sys::pid() => thread::ban(),
        None if sys::thread_pointer() == FIRST_THREAD.load(Relaxed) => thread::ban_in_advance(),
        _ => {}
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
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}
