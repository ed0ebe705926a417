//! libgomp and OpenBLAS size themselves by the CPUs that they may use. As they are loaded, they alone
//! are told of fewer. No thread's real affinity changes, and the program gets the truth.

use fit::story::Runtime;

use super::discover;
use super::trampoline::{Call, trampoline};
use crate::os::cpus::Cpus;
use crate::os::elf::Object;
use crate::os::libc;
use crate::peers::limits::Limits;
use crate::pools::blas::Blas;
use crate::pools::gomp;

trampoline!(pthread_getaffinity_np, |call, next| answer(call, next, Runtime::Gomp));
trampoline!(sched_getaffinity, |call, next| answer(call, next, Runtime::OpenBlas));

/// The number of CPUs that a runtime is to be told of, if this is its first question.
fn first_answer(object: &Object, code: usize, runtime: Runtime) -> Option<u32> {
    let mut blas = match runtime {
        Runtime::Gomp => object.defines(b"GOMP_parallel_start").map(|_| None)?,
        _ => Some(Blas::of(object, runtime)?),
    };
    discover::add(object, code, runtime, |loaded, mode| {
        let count = Limits::on(Cpus::of(0)).and_then(|limits| match &mut blas {
            Some(blas) => blas.start_openblas(loaded, mode, &limits),
            None => gomp::start(loaded, mode, &limits),
        });
        (blas, count)
    })?
}

/// Both functions take a thread, a size and a mask, and return zero if all is well.
fn answer(call: &mut Call, next: Option<usize>, runtime: Runtime) -> Option<usize> {
    let is_runtime = |object: &&Object| Runtime::suggested_by(object.path()) == Some(runtime);
    let Some(object) = libc::object_at(call.caller).filter(is_runtime) else { return next };
    let [thread, size, mask] = call.first();
    // SAFETY: this is the call that the runtime made.
    let status = unsafe {
        core::mem::transmute::<usize, unsafe extern "C" fn(usize, usize, usize) -> i32>(next?)(
            thread, size, mask,
        )
    };
    if status == 0
        && let Some(count) = first_answer(object, call.caller, runtime)
    {
        // SAFETY: the call has just filled the mask.
        let mask = unsafe { core::slice::from_raw_parts_mut(mask as *mut u8, size) };
        resize(mask, count);
    }
    call.answer(status as usize)
}

/// Takes the highest CPUs away, or adds the lowest.
fn resize(mask: &mut [u8], count: u32) {
    let mut present: u32 = mask.iter().map(|byte| byte.count_ones()).sum();
    for byte in mask.iter_mut().rev() {
        while present > count && *byte != 0 {
            (*byte, present) = (*byte ^ 1 << byte.ilog2(), present - 1);
        }
    }
    for byte in mask {
        while present < count && *byte != u8::MAX {
            (*byte, present) = (*byte | (*byte + 1), present + 1);
        }
    }
}
