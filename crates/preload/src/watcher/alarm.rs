//! Lets the watcher sleep until the process uses CPU time again, so that an idle process costs nothing.

use crate::os::sys::{self, from, into};

/// glibc keeps this signal for itself, so no program uses it. It sends it to a thread only to cancel it.
const SIGNAL: usize = 32;
const WAKES_AFTER_MICROS: u64 = 5000;

pub fn wake(tid: u32) {
    sys::signal_own_thread(tid, SIGNAL);
}

/// Sleeps until the time is up, or the thread is woken. The signal must be blocked.
pub fn wait(micros: u64) {
    let set = 1_u64 << (SIGNAL - 1);
    // SAFETY: the kernel only reads the set and the time.
    unsafe { sys::call(sys::SIGTIMEDWAIT, [from(&set), 0, from(&sys::timespec(micros)), 8]) };
}

/// The same, until the process has run a little or the `most` time is up. Where timers are denied, it looks every second.
pub fn wait_for_work(most: Option<u64>) {
    const SIGEV_THREAD_ID: u32 = 4;
    const A_DAY: u64 = 86_400_000_000;
    let (mut event, mut timer) = ([0_u32; 16], 0_i32);
    (event[2], event[3], event[4]) = (SIGNAL as u32, SIGEV_THREAD_ID, sys::tid());
    let times = [[0; 2], sys::timespec(WAKES_AFTER_MICROS)];
    // SAFETY: `event` has the layout of a sigevent and `times` that of an itimerspec. The timer is ours.
    unsafe {
        match sys::call(
            sys::TIMER_CREATE,
            [sys::PROCESS_CLOCK as usize, from(&event), into(&mut timer)],
        ) {
            Some(_) => {
                sys::call(sys::TIMER_SETTIME, [timer as usize, 0, from(&times)]);
                wait(most.unwrap_or(A_DAY));
                sys::call(sys::TIMER_DELETE, [timer as usize]);
            }
            None => wait(1_000_000),
        }
    }
}
