//! The calls that set a thread's CPUs or pass them on, and that no other hook sees.

use super::trampoline::{Call, trampoline};
use crate::pools::placement;

/// Their numbers, and those of the calls that read CPUs or start a program, for the hook on `syscall`.
pub const CALLS: &[usize] = match cfg!(target_arch = "x86_64") {
    true => &[56, 57, 58, 59, 203, 204, 322, 435],
    false => &[122, 123, 220, 221, 281, 435],
};

fn hide(_call: &mut Call, next: Option<usize>) -> Option<usize> {
    placement::hide();
    next
}

trampoline!(sched_setaffinity, hide);
trampoline!(pthread_setaffinity_np, hide);
trampoline!(vfork, hide);
trampoline!(clone, hide);
trampoline!(thrd_create, hide);
