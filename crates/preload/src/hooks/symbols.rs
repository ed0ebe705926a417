//! A program that looks a BLAS's getter or setter up by name, as threadpoolctl does, gets a stand-in.
//! That is how we know the counts that it asks for.

use core::ffi::{CStr, c_char};

use super::trampoline::{Call, trampoline};
use super::{discover, lightgbm, torch};
use crate::os::environment;
use crate::os::libc::{self, ENOSYS, call_next};
use crate::pools::controls::CONTROLS;
use crate::pools::loaded::{self, Loaded, MOST};
use crate::pools::mkl::Mkl;
use crate::pools::openblas::OpenBlas;
use crate::pools::{self, imports, unseen};

trampoline!(dlsym, look_up);

fn with_openblas<T>(place: usize, work: impl FnOnce(&mut OpenBlas, &Loaded) -> T) -> Option<T> {
    let loaded = loaded::get(place)?;
    CONTROLS.with(|controls| Some(work(controls.openblas.get_mut(place)?.as_mut()?, loaded)))
}

extern "C" fn get<const PLACE: usize>() -> i32 {
    let read = |blas: &mut OpenBlas, _: &Loaded| {
        // SAFETY: this is the function that the program looked up.
        let count = unsafe { (blas.get)() };
        blas.program_got(count);
        count
    };
    with_openblas(PLACE, read).unwrap_or(1)
}

extern "C" fn set<const PLACE: usize>(count: i32) {
    with_openblas(PLACE, |blas, loaded| blas.program_sets(loaded, count));
}

macro_rules! stand_ins {
    ($($place:literal)*) => { [$((get::<$place>, set::<$place>)),*] };
}

static STAND_INS: [(extern "C" fn() -> i32, extern "C" fn(i32)); MOST] =
    stand_ins!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);

fn with_mkl<T>(work: impl FnOnce(&mut Mkl, &Loaded) -> T) -> Option<T> {
    CONTROLS.with(|controls| controls.loaded_mkl().map(|(loaded, mkl)| work(mkl, loaded)))
}

/// Stands in for one of MKL's three functions, the first of which is the getter. The call is made as it
/// is. No lock is held, since it may start OpenMP.
extern "C" fn mkl<const FUNCTION: usize>(count: i32) -> i32 {
    let Some(real) = with_mkl(|mkl, _| mkl.functions[FUNCTION]) else { return 1 };
    // SAFETY: this is the call that the program made.
    let answer =
        unsafe { core::mem::transmute::<usize, unsafe extern "C" fn(i32) -> i32>(real)(count) };
    with_mkl(|mkl, loaded| match FUNCTION {
        0 => mkl.program_got(answer),
        _ => mkl.program_sets(loaded, count),
    });
    answer
}

fn stand_in_for(function: usize) -> Option<usize> {
    let (place, _) = loaded::find(libc::object_at(function)?)?;
    let (get, set) = *STAND_INS.get(place)?;
    let of_openblas = with_openblas(place, |blas, _| {
        [(blas.get as usize, get as usize), (blas.set as usize, set as usize)]
    });
    let for_mkl = [mkl::<0>, mkl::<1>, mkl::<2>].map(|ours| ours as usize);
    let of_mkl = with_mkl(|mkl, _| mkl.functions).into_iter().flatten().zip(for_mkl);
    of_openblas
        .into_iter()
        .flatten()
        .chain(of_mkl)
        .find(|(real, _)| *real == function)
        .map(|(_, ours)| ours)
}

pub fn may_reach_a_width(name: &[u8]) -> bool {
    unseen::has(name, "_threads") || unseen::has(name, "openblas_")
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
    match text {
        torch::MODULE => _ = torch::meet(),
        lightgbm::FIRST_NAME => _ = lightgbm::meet(),
        _ => {}
    }
    // Python makes these calls between PyTorch's operations.
    let is_ctypes =
        || libc::object_at(call.caller).is_some_and(|it| it.file().starts_with(b"_ctypes"));
    let reaches_torchs_width = text.starts_with(b"omp_") || unseen::has(text, "mkl_");
    if pools::torch::is_following() && (text.starts_with(b"PyInit_") || is_ctypes()) {
        match reaches_torchs_width {
            true => pools::torch::settle(),
            false => pools::torch::note_library(),
        }
    }
    if !may_reach_a_width(text)
        || !environment::sizes_pools()
        || libc::object_at(call.caller).is_some_and(unseen::is_part_of_mkl)
    {
        return next;
    }
    unseen::note_seen(text);
    let is_runtimes = libc::object_at(call.caller).is_some_and(imports::is_runtime);
    // Other code may ask in the middle of an operation, when the width must not change.
    if !is_runtimes && reaches_torchs_width {
        pools::torch::stop_following();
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
    libc::object_at(function).and_then(discover::add_quiet_blas);
    call.answer(watched(text, function))
}

/// What to give a program that has looked this function up.
pub fn watched(name: &[u8], function: usize) -> usize {
    let stand_in = stand_in_for(function);
    // An OpenBLAS that is not in the table, such as its OpenMP build, is none of ours to leave.
    if stand_in.is_none() && loaded::at(function).is_some() {
        unseen::note(name);
    }
    stand_in.unwrap_or(function)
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
