//! The ways to count CPUs through the C and C++ libraries. Who counts decides whether a team can be narrowed.

use core::ffi::{CStr, c_char};

use super::trampoline::{Call, trampoline};
use crate::pools::counting;

const SC_NPROCESSORS_CONF: i32 = 83;
const SC_NPROCESSORS_ONLN: i32 = 84;

fn count(call: &mut Call, next: Option<usize>) -> Option<usize> {
    match counting::note(call.caller) {
        Some(most) => call.answer_at_most(next?, most),
        None => next,
    }
}

/// For a function whose first argument names a file or a command to read from.
pub fn before_reading(call: &mut Call, next: Option<usize>) -> Option<usize> {
    let [text] = call.first();
    if text != 0 {
        // SAFETY: the text ends in a zero.
        counting::note_source(
            unsafe { CStr::from_ptr(text as *const c_char) }.to_bytes(),
            call.caller,
        );
    }
    next
}

trampoline!(fopen, before_reading);
trampoline!(fopen64, before_reading);
trampoline!(get_nprocs, count);
trampoline!(get_nprocs_conf, count);
// This is `std::thread::hardware_concurrency`.
trampoline!(_ZNSt6thread20hardware_concurrencyEv, count);
trampoline!(sysconf, |call, next| match call.first::<1>()[0] as i32 {
    SC_NPROCESSORS_CONF | SC_NPROCESSORS_ONLN => count(call, next),
    _ => next,
});
