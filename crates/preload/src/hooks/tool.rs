//! LLVM's OpenMP looks for a profiling tool as it starts. We offer one that sizes it and then declines.

use core::sync::atomic::AtomicUsize;

use fit::width_log::Runtime;

use super::trampoline::{Call, trampoline};
use super::{discover, first_use};
use crate::os::cpus::Cpus;
use crate::os::environment::{self, variable};
use crate::os::{elf, libc, sys};
use crate::peers::limits::Limits;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, MOST};
use crate::pools::omp;
use crate::pools::waits::Lever;

trampoline!(ompt_start_tool, offer);

/// An `ompt_start_tool_result_t`.
#[repr(C)]
struct Tool {
    initialise: extern "C" fn(usize, i32, usize) -> i32,
    finalise: extern "C" fn(usize),
    data: AtomicUsize,
}

static TOOL: Tool = Tool { initialise, finalise, data: AtomicUsize::new(0) };

/// `lookup` is one of the runtime's functions. A result of zero switches the tool off.
extern "C" fn initialise(lookup: usize, _device: i32, _data: usize) -> i32 {
    if let Some(object) =
        libc::object_at(lookup).filter(|object| object.defines(omp::SETTER).is_some())
    {
        discover::add(object, lookup, Runtime::Omp, |place, openmp, mode| {
            let lever = omp::lever(openmp).unwrap_or(Lever::NotFound);
            CONTROLS.with(|controls| controls.levers[place % MOST] = lever);
            omp::start(openmp, mode, &Limits::on(Cpus::of(0))?)?;
            first_use::answer_counts(openmp);
            Some(())
        });
        loaded::find(object).inspect(|(_, openmp)| discover::openmp_starts(openmp));
    }
    0
}

extern "C" fn finalise(_data: usize) {}

/// A real tool comes first. It is a later definition that is not a runtime's own, or is named in the
/// environment, or is the one that the runtime loads for ThreadSanitizer.
fn offer(call: &mut Call, _next: Option<usize>) -> Option<usize> {
    let (mut other, mut sanitised) = (None, false);
    libc::with_objects_locked(&mut |_| {
        let tools = elf::after_us().filter(|object| object.defines(omp::SETTER).is_none());
        other = tools.filter_map(|object| object.defines(b"ompt_start_tool")).next();
        sanitised = elf::objects().any(|object| object.defines(b"__tsan_init").is_some());
    });
    let wanted = environment::mode().is_some()
        && !sys::is_sandboxed()
        && !sanitised
        && variable("OMP_TOOL_LIBRARIES").is_none();
    other.or_else(|| call.answer(if wanted { &raw const TOOL as usize } else { 0 }))
}
