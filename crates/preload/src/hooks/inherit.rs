//! The calls that set a thread's CPUs or pass them on, and that no other hook sees.

use super::trampoline::{Call, trampoline};
use crate::pools::placement;

/// For the hook on `syscall`: the numbers of the calls that start a thread, a process or a program.
pub const CALLS: &[usize] = match cfg!(target_arch = "x86_64") {
    true => &[56, 57, 58, 59, 322, 435],
    false => &[220, 221, 281, 435],
};

fn hide(_call: &mut Call, next: Option<usize>) -> Option<usize> {
    placement::hide();
    next
}

/// For a call that reads or sets the CPUs of a thread that it names.
pub fn make_hidden(call: &mut Call, next: Option<usize>) -> Option<usize> {
    let next = next?;
    // SAFETY: each takes a thread, a size and a mask, and `syscall` a number before those.
    let result = placement::hidden(|| unsafe { call.make(next) });
    call.answer(result)
}

trampoline!(sched_setaffinity, make_hidden);
trampoline!(pthread_setaffinity_np, make_hidden);
trampoline!(vfork, hide);
trampoline!(clone, hide);
trampoline!(thrd_create, hide);
