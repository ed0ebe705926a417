//! What the Python package calls, once it has loaded this library into a running process.
//!
//! No hook stands in front of anything there. Only OpenBLAS is taken up, since its width may change at any time.
//! Two imports are rebound for that: its own `pthread_create`, and the `dlsym` by which Python reaches its setter.

use core::ffi::{CStr, c_char};

use fit::width_log::Runtime;

use super::{discover, life, symbols};
use crate::os::cpus::Cpus;
use crate::os::libc::{self, call_next};
use crate::os::redirect::Memory;
use crate::os::{elf, sys};
use crate::peers::limits::Limits;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, MOST};
use crate::pools::openblas::{self, OpenBlas};
use crate::pools::{unseen, workers};
use crate::watcher::thread;

/// What can be done with a library. The package has the same list.
#[repr(u32)]
#[derive(PartialEq)]
enum State {
    Unfittable,
    Following,
    Chosen,
    Ready,
}

unsafe extern "C" fn look_up(handle: usize, name: *const c_char) -> usize {
    // SAFETY: this is the call that the program made.
    let function = unsafe { call_next!(dlsym(handle => usize, name => *const c_char) -> usize) };
    let Some(function) = function.filter(|function| *function != 0) else { return 0 };
    // SAFETY: the name has been found, so it ends in a zero.
    let name = unsafe { CStr::from_ptr(name) }.to_bytes();
    if !symbols::may_reach_a_width(name) {
        return function;
    }
    unseen::note_seen(name);
    symbols::watched(name, function)
}

/// Call first, with an address in the code of Python's `ctypes`. Returns whether its lookups can be seen.
#[unsafe(no_mangle)]
extern "C" fn consolidator_attach(ctypes: usize) -> bool {
    elf::note_late_load();
    let stand_in = look_up as *const () as usize;
    let rebound = || Memory::open()?.rebind_import(libc::object_at(ctypes)?, b"dlsym", stand_in);
    rebound().is_some()
}

/// How many objects have ever been loaded.
#[unsafe(no_mangle)]
extern "C" fn consolidator_loads() -> usize {
    let mut loads = 0;
    libc::with_objects_locked(&mut |ever| loads = ever);
    loads
}

/// Of the library whose code has this address.
#[unsafe(no_mangle)]
extern "C" fn consolidator_state(code: usize) -> State {
    let Some(object) = libc::object_at(code) else { return State::Unfittable };
    let Some(blas) = OpenBlas::of(object) else { return State::Unfittable };
    unseen::check_imports();
    if let Some((place, pool)) = loaded::find(object) {
        let follows =
            CONTROLS.with(|it| it.openblas[place % MOST].is_some_and(|it| it.is_following()));
        return if follows && !unseen::can_set(pool) { State::Following } else { State::Chosen };
    }
    let cpus = Cpus::of(sys::pid()).count();
    let usual = openblas::most_threads(object).unwrap_or(cpus).min(cpus);
    let is_untouched =
        openblas::chosen_width(object, cpus).is_none() && blas.count() == usual as i32;
    if is_untouched { State::Ready } else { State::Chosen }
}

/// Takes up the OpenBLAS whose code has this address. Its threads are those that sleep on its own variables.
///
/// # Safety
///
/// `sleepers` has `count` pairs: the id of a sleeping thread, and the address that it waits on. If the process
/// `is_quiet`, no other thread is running.
#[unsafe(no_mangle)]
unsafe extern "C" fn consolidator_adopt(
    code: usize,
    sleepers: *const [usize; 2],
    count: usize,
    is_quiet: bool,
) {
    // SAFETY: the caller vouches for it.
    adopt(code, unsafe { core::slice::from_raw_parts(sleepers, count) }, is_quiet);
}

fn adopt(code: usize, sleepers: &[[usize; 2]], is_quiet: bool) -> Option<()> {
    let object = libc::object_at(code).filter(|_| consolidator_state(code) == State::Ready)?;
    let (mut blas, limits) = (OpenBlas::of(object)?, Limits::on(Cpus::of(sys::pid()))?);
    let is_its =
        |address: usize| object.data().any(|words| words.as_ptr_range().contains(&(address as _)));
    let tids = sleepers.iter().filter(|[_, address]| is_its(*address)).map(|[tid, _]| *tid as u32);
    // After a fork it has no threads until its next call.
    let found = tids.clone().count() as i32;
    (found + 1 >= blas.count() || found == 0 && is_quiet).then_some(())?;
    Memory::open()?.rebind_import(object, b"pthread_create", life::create as *const () as usize)?;
    discover::add(object, code, Runtime::OpenBlas, |place, pool, mode| {
        blas.start(place, pool, mode, &limits);
        blas.adopt();
        CONTROLS.with(|controls| controls.openblas[place % MOST] = Some(blas));
        tids.for_each(|tid| workers::add(sys::clock_of(tid), place));
        pool.workers.fetch_add(found as u32, core::sync::atomic::Ordering::Relaxed);
    })?;
    (found > 0).then(thread::start)
}

/// Gives the pools their widths back, until they are resumed.
#[unsafe(no_mangle)]
extern "C" fn consolidator_suspend() {
    thread::ban();
}

#[unsafe(no_mangle)]
extern "C" fn consolidator_resume() {
    thread::allow();
}
