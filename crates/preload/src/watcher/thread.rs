//! Starts and ends the watcher's thread.
//!
//! It must not be there when a program counts on having one thread: Python warns of a fork in a
//! process that has more, and the kernel refuses such a process a user namespace.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicU32, AtomicUsize};

use fit::width_log::Runtime;

use super::{alarm, watch};
use crate::os::libc::call_next;
use crate::os::lock::Lock;
use crate::os::{elf, file, sys};
use crate::pools::controls::{self, CONTROLS};
use crate::pools::{loaded, torch, workers};

const NONE: usize = 0;
const STARTING: usize = 1;

/// Its `pthread_t`, or one of the two values above.
static THREAD: AtomicUsize = AtomicUsize::new(NONE);
/// The kernel's id for it, once it can be woken.
static TID: AtomicU32 = AtomicU32::new(0);
/// The process that it is in. A child that a bare `clone` makes has our memory, but no watcher.
static PID: AtomicU32 = AtomicU32::new(0);
/// While this is above zero there is to be no watcher.
static BANS: AtomicU32 = AtomicU32::new(0);
/// Whoever ends the thread holds this, so that a second one waits too.
static ENDING: Lock<()> = Lock::new(());

extern "C" fn main(_: usize) -> usize {
    const PR_SET_NAME: usize = 15;
    // glibc has unblocked its own signals in the new thread.
    core::mem::forget(sys::Blocked::all());
    // SAFETY: the name ends in a zero.
    unsafe { sys::call(sys::PRCTL, [PR_SET_NAME, sys::from(fit::settings::THREAD)]) };
    TID.store(sys::tid(), SeqCst);
    if file::leave_shared_descriptors().is_some() {
        watch::watch(|| BANS.load(SeqCst) == 0);
    }
    0
}

/// Starts it, unless it is there. This waits for nothing, so a runtime may hold its own locks.
pub fn start() {
    // Valgrind would report our thread's memory and its races as the program's. It runs one thread at a
    // time anyway.
    let is_valgrinds = |object: &elf::Object| object.file().starts_with(b"vgpreload_");
    if sys::is_sandboxed() || elf::up_to_us().any(is_valgrinds) {
        return;
    }
    let _blocked = sys::Blocked::all();
    if THREAD.compare_exchange(NONE, STARTING, SeqCst, SeqCst).is_err() {
        return;
    }
    PID.store(sys::pid(), SeqCst);
    let mut thread = NONE;
    // SAFETY: `thread` has the size of a pthread_t, and the thread gets the default attributes.
    let mut create = || unsafe {
        call_next!(pthread_create(&mut thread => *mut usize, 0 => usize,
            main => extern "C" fn(usize) -> usize, 0 => usize) -> i32)
    };
    let started = BANS.load(SeqCst) == 0 && create() == Some(0);
    THREAD.store(if started { thread } else { NONE }, SeqCst);
}

/// As [`ban`], for a process that has no runtime yet. It makes no system call.
pub fn ban_in_advance() {
    BANS.fetch_add(1, SeqCst);
}

/// Ends it, puts the pools back as they were, and starts no other until [`allow`].
pub fn ban() {
    ban_in_advance();
    ENDING.with(|()| {
        if ![0, sys::pid()].contains(&PID.load(SeqCst)) {
            return;
        }
        while THREAD.load(SeqCst) == STARTING {
            sys::sleep(50);
        }
        let thread = THREAD.load(SeqCst);
        if thread == NONE {
            return;
        }
        // One that has no id yet sees the ban before it first sleeps.
        alarm::wake(TID.load(SeqCst));
        // SAFETY: the thread is ours, and is joined only here.
        unsafe {
            const CANCEL_DISABLE: i32 = 1;
            let mut before = 0;
            call_next!(pthread_setcancelstate(CANCEL_DISABLE => i32, &mut before => *mut i32) -> i32);
            call_next!(pthread_join(thread => usize, 0 => usize) -> i32);
            call_next!(pthread_setcancelstate(before => i32, &mut before => *mut i32) -> i32);
        }
        // The kernel counts a thread for a moment longer than a join waits.
        // A debugger can keep it for ever, so this wait has a limit.
        (0..100).take_while(|_| sys::has_thread(TID.load(SeqCst))).for_each(|_| sys::sleep(20));
        TID.store(0, SeqCst);
        THREAD.store(NONE, SeqCst);
        controls::release();
    });
}

/// Lifts one ban. The watcher comes back if some pool is running.
pub fn allow() {
    let running = loaded::all().any(|(_, loaded)| loaded.has_waiters()) || torch::is_following();
    // A handler that is registered during a fork can be called after it alone.
    if BANS.fetch_update(SeqCst, SeqCst, |bans| bans.checked_sub(1)) == Ok(1) && running {
        start();
    }
}

pub extern "C" fn before_fork() {
    ban();
    CONTROLS.with(|controls| controls.running_openblas().for_each(|(_, blas)| blas.before_fork()));
    // OpenBLAS's own handler is about to end its threads.
    let openblas = loaded::all().filter(|(_, loaded)| loaded.is(Runtime::OpenBlas));
    openblas.for_each(|(_, loaded)| loaded.workers.store(0, Relaxed));
}

pub extern "C" fn after_fork_in_parent() {
    allow();
}

/// There is a handler for each runtime, and the first does the work.
pub extern "C" fn after_fork_in_child() {
    static DONE_IN: AtomicU32 = AtomicU32::new(0);
    let pid = sys::pid();
    if DONE_IN.swap(pid, SeqCst) == pid && BANS.load(SeqCst) == 0 {
        return;
    }
    loaded::all().for_each(|(_, loaded)| loaded.workers.store(0, Relaxed));
    workers::clear();
    [&TID, &PID].into_iter().for_each(|id| id.store(0, SeqCst));
    THREAD.store(NONE, SeqCst);
    BANS.store(0, SeqCst);
    CONTROLS.with(|controls| {
        controls.holds = 0;
        controls.each_openblas().for_each(|(loaded, blas)| blas.after_fork_in_child(loaded));
    });
}
