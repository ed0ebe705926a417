//! The ways to count CPUs through the C library. Who counts decides whether a team can be narrowed.

use super::ranks;
use super::trampoline::{Call, trampoline};
use crate::pools::{counting, placement};

const SC_NPROCESSORS_CONF: i32 = 83;
const SC_NPROCESSORS_ONLN: i32 = 84;

fn count(call: &mut Call, next: Option<usize>) -> Option<usize> {
    placement::hide();
    match counting::note(call.caller) {
        Some(most) => call.answer_at_most(next?, most),
        None => next,
    }
}

trampoline!(get_nprocs, count);
trampoline!(get_nprocs_conf, count);
trampoline!(sysconf, |call, next| {
    ranks::meet(call.caller);
    match call.first::<1>()[0] as i32 {
        SC_NPROCESSORS_CONF | SC_NPROCESSORS_ONLN => count(call, next),
        _ => next,
    }
});
