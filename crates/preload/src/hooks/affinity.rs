//! libgomp and OpenBLAS ask for their CPUs as they are loaded, which is how we meet them. They alone
//! may then be told of as many as they are to have threads. The program is told of its budget, if it has one.

use fit::settings::{Mode, OPENBLAS_TIMEOUT};
use fit::width_log::Runtime;

use super::trampoline::{Call, trampoline};
use super::{discover, first_use};
use crate::os::cpus::Cpus;
use crate::os::elf::Object;
use crate::os::environment::variable;
use crate::os::{libc, sys};
use crate::peers::limits::Limits;
use crate::pools::controls::CONTROLS;
use crate::pools::counting::{self, Question};
use crate::pools::loaded::MOST;
use crate::pools::openblas::OpenBlas;
use crate::pools::waits::Lever;
use crate::pools::{gomp, pins, placement, team};

trampoline!(pthread_getaffinity_np, |call, next| answer(call, next, Runtime::Gomp));
trampoline!(sched_getaffinity, |call, next| answer(call, next, Runtime::OpenBlas));

/// The number of CPUs that a runtime is to be told of, if this is its first question.
fn first_answer(object: &Object, code: usize, runtime: Runtime) -> Option<u32> {
    let blas = match runtime {
        Runtime::Gomp => object.defines(b"GOMP_parallel_start").map(|_| None)?,
        _ => Some(OpenBlas::of(object)?),
    };
    discover::add(object, code, runtime, |place, loaded, mode| {
        let limits = Limits::on(Cpus::of(0))?;
        let Some(mut blas) = blas else {
            let count = gomp::start(loaded, mode, &limits, || first_use::wait_for(loaded))?;
            first_use::answer_counts(loaded);
            return Some(count);
        };
        let is_chosen = variable(OPENBLAS_TIMEOUT.0)
            .is_some_and(|time| mode == Mode::Calm || time != OPENBLAS_TIMEOUT.1.as_bytes());
        if is_chosen {
            CONTROLS.with(|controls| controls.levers[place % MOST] = Lever::NotFound);
        }
        (mode != Mode::Calm).then_some(())?;
        let count = blas.start(place, loaded, mode, &limits);
        CONTROLS.with(|controls| controls.openblas[place % MOST] = Some(blas));
        count
    })?
}

/// A thread is named by its `pthread_t` if it `is_handle`, and otherwise by an id, which may be of any process.
fn answer_program(call: &mut Call, next: usize, is_handle: bool) -> Option<usize> {
    let [thread, size, mask] = call.first();
    let most = counting::note(call.caller, Question::Mask);
    // SAFETY: the function has those three arguments.
    let status = placement::hidden(|| unsafe { call.make(next) });
    let is_ours = || is_handle || thread as u32 == 0 || sys::has_thread(thread as u32);
    if let Some(most) = most.filter(|_| status as i32 == 0 && is_ours()) {
        // SAFETY: the call has just filled in a mask of this size.
        let mask = unsafe { core::slice::from_raw_parts_mut(mask as *mut u8, size) };
        pins::told(&Cpus::from_bytes(mask), most).write_to(mask);
    }
    call.answer(status)
}

/// Both functions take a thread, a size and a mask, and return zero if all is well.
fn answer(call: &mut Call, next: Option<usize>, runtime: Runtime) -> Option<usize> {
    let is_runtime = |object: &&Object| Runtime::suggested_by(object.path()) == Some(runtime);
    let Some(object) = libc::object_at(call.caller).filter(is_runtime) else {
        return answer_program(call, next?, runtime == Runtime::Gomp);
    };
    let ([_, size, mask], next) = (call.first(), next?);
    if runtime == Runtime::Gomp {
        team::before_binding();
    }
    // SAFETY: the function has those three arguments.
    let status = placement::hidden(|| unsafe { call.make(next) }) as i32;
    // A mask can be too small for the kernel. libgomp then asks again, and OpenBLAS does not.
    let is_last = status == 0 || runtime == Runtime::OpenBlas;
    let count = is_last.then(|| first_answer(object, call.caller, runtime)).flatten();
    let Some(count) = count else { return call.answer(status as usize) };
    // SAFETY: the runtime has given a mask of this size.
    resize(unsafe { core::slice::from_raw_parts_mut(mask as *mut u8, size) }, count);
    call.answer(0)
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
