//! Sizes GCC's OpenMP again when a program first asks for its width.
//!
//! Python programs load it long before they use it, and often fork a pool of workers in between. Until
//! the program has read or set the default width, or run a team, it cannot depend on that width, so
//! narrowing it is still safe. To know that moment, the functions that read and set it are redirected
//! through stand-ins. They cannot be exported like the other hooks, since a program that finds them
//! would think that it has OpenMP.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU64, AtomicUsize};

use super::loaded::{self, Loaded};
use super::teller;
use crate::os::cpus::Cpus;
use crate::os::lock::Lock;
use crate::os::redirect;
use crate::peers::limits::Limits;
use crate::peers::start;

/// The first two are getters. Those that end in an underscore are Fortran's.
const FUNCTIONS: [&str; 5] = [
    "omp_get_max_threads",
    "omp_get_max_threads_",
    "omp_set_num_threads",
    "omp_set_num_threads_",
    "omp_set_num_threads_8_",
];
const GETTERS: usize = 2;
/// Any further copies of the runtime are sized only as they are loaded.
const COPIES: usize = 4;

/// None of the functions has more than one argument, or a result that is wider than this.
type Function = unsafe extern "C" fn(usize) -> i32;

static USED: AtomicUsize = AtomicUsize::new(0);
static REAL: [[AtomicUsize; FUNCTIONS.len()]; COPIES] =
    [const { [const { AtomicUsize::new(0) }; FUNCTIONS.len()] }; COPIES];
/// Held while a width is chosen, so that every thread reads the same.
static SIZING: Lock<()> = Lock::new(());

/// # Safety
///
/// The argument must suit the function.
unsafe fn call_real(copy: usize, function: usize, argument: usize) -> i32 {
    // SAFETY: a stand-in is in use only after its address has been stored.
    unsafe { core::mem::transmute::<usize, Function>(REAL[copy][function].load(Relaxed))(argument) }
}

unsafe extern "C" fn stand_in<const COPY: usize, const FUNCTION: usize>(argument: usize) -> i32 {
    let gomp = loaded::at(REAL[COPY][FUNCTION].load(Relaxed));
    if let Some((_, gomp)) = gomp.filter(|(_, gomp)| gomp.unread.load(Acquire)) {
        first_use(gomp, COPY, FUNCTION < GETTERS);
    }
    // SAFETY: this is the call that the program made.
    unsafe { call_real(COPY, FUNCTION, argument) }
}

macro_rules! stand_ins {
    ($($copy:literal)*) => {
        [$([stand_in::<$copy, 0>, stand_in::<$copy, 1>, stand_in::<$copy, 2>, stand_in::<$copy, 3>, stand_in::<$copy, 4>]),*]
    };
}

static STAND_INS: [[Function; FUNCTIONS.len()]; COPIES] = stand_ins!(0 1 2 3);

fn first_use(gomp: &Loaded, copy: usize, reads: bool) {
    SIZING.with(|()| {
        if reads && gomp.unread.load(Acquire) {
            narrow(gomp, copy);
        }
        gomp.unread.store(false, Release);
    });
}

/// The public setter acts on one thread only, and all must agree. So this writes the runtime's own
/// default: the one word that has the width and is followed by the default schedule. It is put back
/// unless the getter then gives the new width.
fn narrow(gomp: &Loaded, copy: usize) -> Option<()> {
    const DYNAMIC_IN_CHUNKS_OF_ONE: u64 = 1 << 32 | 2;
    let before = u64::from(gomp.width()?.threads);
    let width = start::width(&Limits::on(Cpus::of(0))?);
    (u64::from(width.threads) < before).then_some(())?;
    let is_default = |pair: &&[AtomicU64; 2]| {
        pair.each_ref().map(|word| word.load(Relaxed)) == [before, DYNAMIC_IN_CHUNKS_OF_ONE]
    };
    let mut found = gomp.object().data().flat_map(|words| words.array_windows()).filter(is_default);
    let [default, _] =
        found.next().filter(|_| found.next().is_none() && gomp.unread.load(Acquire))?;
    default.store(width.threads.into(), Relaxed);
    // SAFETY: the getter takes no argument.
    if unsafe { call_real(copy, 0, 0) } != width.threads as i32 {
        default.store(before, Relaxed);
        return None;
    }
    gomp.set_width(Some(width));
    teller::tell();
    Some(())
}

/// Call as the runtime is loaded. If any step fails, it keeps the width that it has.
pub fn watch(gomp: &Loaded) -> Option<()> {
    let copy = USED.fetch_add(1, Relaxed);
    let mut redirects = [("", 0); FUNCTIONS.len()];
    for (at, name) in FUNCTIONS.into_iter().enumerate() {
        REAL.get(copy)?[at].store(gomp.object().defines(name.as_bytes())?, Relaxed);
        redirects[at] = (name, STAND_INS.get(copy)?[at] as usize);
    }
    redirect::functions(gomp.object(), &redirects)?;
    gomp.unread.store(true, Release);
    Some(())
}
