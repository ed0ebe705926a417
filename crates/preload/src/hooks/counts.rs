//! The ways to count CPUs through the C library. Who counts decides the answer, and whether a team can be
//! narrowed.

use super::ranks;
use super::trampoline::{Call, trampoline};
use crate::pools::counting::{self, Question};
use crate::pools::placement;

const SC_NPROCESSORS_CONF: i32 = 83;
const SC_NPROCESSORS_ONLN: i32 = 84;

fn count(call: &mut Call, next: Option<usize>, question: Question) -> Option<usize> {
    placement::hide();
    match counting::note(call.caller, question) {
        Some(most) => call.answer_at_most(next?, most),
        None => next,
    }
}

trampoline!(get_nprocs, |call, next| count(call, next, Question::Online));
trampoline!(get_nprocs_conf, |call, next| count(call, next, Question::Possible));
trampoline!(sysconf, |call, next| {
    ranks::meet(call.caller);
    match call.first::<1>()[0] as i32 {
        SC_NPROCESSORS_ONLN => count(call, next, Question::Online),
        SC_NPROCESSORS_CONF => count(call, next, Question::Possible),
        _ => next,
    }
});

// C++'s `std::thread::hardware_concurrency` only calls `get_nprocs`, which would hide who is asking.
trampoline!(_ZNSt6thread20hardware_concurrencyEv = get_nprocs, |call, next| {
    count(call, next, Question::Online)
});
