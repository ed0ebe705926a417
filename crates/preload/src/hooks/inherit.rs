//! The calls that set a thread's CPUs or pass them on, and that no other hook sees.

use super::trampoline::{Call, trampoline};
use crate::os::cpus::Cpus;
use crate::os::sys;
use crate::peers::budget;
use crate::pools::{pins, placement};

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

/// For a call that gives a thread CPUs, and has the size of its mask and the mask from this argument on.
pub fn pin(call: &mut Call, next: Option<usize>, at: usize) -> Option<usize> {
    // SAFETY: the call has these arguments.
    let [size, mask] = [at, at + 1].map(|at| unsafe { call.argument(at) });
    // SAFETY: the program is about to give this mask to the kernel.
    let asked = || (mask != 0).then(|| unsafe { core::slice::from_raw_parts(mask as _, size) });
    let instead = pins::instead(call.caller, || asked().map(Cpus::from_bytes));
    if let Some(cpus) = &instead {
        call.replace(at, [size_of::<Cpus>(), sys::from(cpus)]);
    }
    make_hidden(call, next)
}

trampoline!(sched_setaffinity, |call, next| {
    let [thread] = call.first().map(|thread| thread as u32);
    let is_ours = thread == 0 || budget::of_command().is_some() && sys::has_thread(thread);
    if is_ours { pin(call, next, 1) } else { make_hidden(call, next) }
});
trampoline!(pthread_setaffinity_np, |call, next| pin(call, next, 1));
trampoline!(pthread_attr_setaffinity_np, |call, next| pin(call, next, 1));
trampoline!(vfork, hide);
trampoline!(clone, hide);
trampoline!(thrd_create, hide);
