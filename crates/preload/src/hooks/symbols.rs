//! A program that looks a BLAS's getter or setter up by name, as threadpoolctl does, gets a stand-in.
//! That is how we know the counts that it asks for.

use core::ffi::{CStr, c_char};

use super::discover;
use super::trampoline::{Call, trampoline};
use crate::os::libc::{self, ENOSYS, call_next};
use crate::pools::blas::Blas;
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, Loaded, MOST};
use crate::pools::unseen;

trampoline!(dlsym, look_up);

fn with_blas<T>(place: usize, work: impl FnOnce(&mut Blas, &Loaded) -> T) -> Option<T> {
    let (_, loaded) = loaded::all().find(|(at, _)| *at == place)?;
    CONTROLS.with(|controls| Some(work(controls.blas.get_mut(place)?.as_mut()?, loaded)))
}

extern "C" fn get<const PLACE: usize>() -> i32 {
    // SAFETY: this is the function that the program looked up. No lock is held, since it may start OpenMP.
    let count = with_blas(PLACE, |blas, _| blas.get).map_or(1, |get| unsafe { get() });
    with_blas(PLACE, |blas, _| blas.program_got(count));
    count
}

extern "C" fn set<const PLACE: usize>(count: i32) {
    with_blas(PLACE, |blas, _| *blas).inspect(Blas::prepare);
    with_blas(PLACE, |blas, loaded| blas.program_sets(loaded, count));
}

macro_rules! stand_ins {
    ($($place:literal)*) => { [$((get::<$place>, set::<$place>)),*] };
}

static STAND_INS: [(extern "C" fn() -> i32, extern "C" fn(i32)); MOST] =
    stand_ins!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

fn stand_in_for(function: usize) -> Option<usize> {
    let object = libc::object_at(function)?;
    discover::add_quiet_blas(object);
    let (place, _) = loaded::find(object)?;
    let (get, set) = *STAND_INS.get(place)?;
    let pairs = with_blas(place, |blas, _| {
        [(blas.get as usize, get as usize), (blas.set as usize, set as usize)]
    })?;
    pairs.into_iter().find(|(real, _)| *real == function).map(|(_, ours)| ours)
}

fn look_up(call: &mut Call, next: Option<usize>) -> Option<usize> {
    // With these two handles, the answer depends on who calls.
    const DEFAULT_AND_NEXT: [usize; 2] = [0, usize::MAX];
    let [handle, name] = call.first();
    if name == 0 {
        return next;
    }
    // SAFETY: the name ends in a zero.
    let text = unsafe { CStr::from_ptr(name as *const c_char) }.to_bytes();
    if !unseen::has(text, "_threads")
        || libc::object_at(call.caller).is_some_and(unseen::is_part_of_mkl)
    {
        return next;
    }
    if DEFAULT_AND_NEXT.contains(&handle) {
        unseen::note(text);
        return next;
    }
    // SAFETY: this is the call that the program made.
    let function = unsafe {
        core::mem::transmute::<usize, unsafe extern "C" fn(usize, usize) -> usize>(next?)(
            handle, name,
        )
    };
    let stand_in = stand_in_for(function);
    // An OpenBLAS that is not in the table, such as its OpenMP build, is none of ours to leave.
    if stand_in.is_none() && loaded::at(function).is_some() {
        unseen::note(text);
    }
    call.answer(stand_in.unwrap_or(function))
}

/// No runtime is touched while it may be being unloaded.
#[unsafe(no_mangle)]
unsafe extern "C" fn dlclose(handle: usize) -> i32 {
    let has_runtimes = loaded::all().next().is_some();
    if has_runtimes {
        CONTROLS.with(|controls| controls.holds += 1);
    }
    // SAFETY: this is the call that the program made.
    let status = unsafe { call_next!(dlclose(handle => usize) -> i32) };
    if has_runtimes {
        loaded::forget_unloaded();
        CONTROLS.with(|controls| controls.holds = controls.holds.saturating_sub(1));
    }
    status.unwrap_or(ENOSYS)
}
