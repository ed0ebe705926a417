//! Sizes GCC's OpenMP when a program first uses it, and keeps `omp_get_num_procs` true to a narrow team.
//!
//! Python programs load OpenMP long before they use it, and often fork a pool of workers in between.
//! Until the program has read or set the default width, or run a team, it cannot depend on that width.
//! To know that moment, those functions are redirected through stand-ins. They cannot be exported like
//! the other hooks, since a program that finds them would think that it has OpenMP.

use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::discover;
use super::trampoline::{Call, enter_and_jump};
use crate::os::cpus::Cpus;
use crate::os::lock::Lock;
use crate::os::redirect::{Memory, Move};
use crate::peers::limits::Limits;
use crate::pools::counting;
use crate::pools::gomp;
use crate::pools::loaded::{self, Loaded};
use crate::pools::team::{self, Moment};

/// Those that end in an underscore are Fortran's. A setter gives its thread a copy of the defaults. A
/// team that is started in a way that is not listed has the full width, which then stays.
const FUNCTIONS: [&str; 20] = [
    "omp_get_num_procs",
    "omp_get_num_procs_",
    "omp_get_max_threads",
    "omp_get_max_threads_",
    "omp_set_num_threads",
    "omp_set_num_threads_",
    "omp_set_num_threads_8_",
    "omp_set_dynamic",
    "omp_set_dynamic_",
    "omp_set_nested",
    "omp_set_max_active_levels",
    "GOMP_parallel",
    "GOMP_parallel_start",
    "GOMP_parallel_sections",
    "GOMP_parallel_loop_dynamic",
    "GOMP_parallel_loop_guided",
    "GOMP_parallel_loop_runtime",
    "GOMP_parallel_loop_nonmonotonic_dynamic",
    "GOMP_parallel_loop_nonmonotonic_guided",
    "GOMP_parallel_loop_maybe_nonmonotonic_runtime",
];
/// So many of the first count CPUs, and so many of the first tell the width in either way.
const COUNTERS: usize = 2;
const GETTERS: usize = 4;
/// Any further copies of a runtime are not redirected.
const COPIES: usize = 6;

static USED: AtomicUsize = AtomicUsize::new(0);
static MOVES: [[Move; FUNCTIONS.len()]; COPIES] =
    [const { [const { Move::new() }; FUNCTIONS.len()] }; COPIES];
/// Held while a width is chosen, so that every thread reads the same.
static SIZING: Lock<()> = Lock::new(());

#[inline(never)]
fn enter(call: &mut Call, copy: usize, function: usize) -> usize {
    let real = MOVES[copy][function].from();
    if let Some((_, gomp)) = loaded::at(real).filter(|(_, gomp)| gomp.unread.load(Acquire)) {
        size(gomp, copy, if function < GETTERS { Moment::Asks } else { Moment::Starts });
    }
    let most = counting::narrowed_to().filter(|_| function < COUNTERS);
    most.and_then(|most| call.answer_at_most(real, most)).unwrap_or(real)
}

extern "C" fn enter_as<const COPY: usize, const FUNCTION: usize>(call: &mut Call) -> usize {
    enter(call, COPY, FUNCTION)
}

#[unsafe(naked)]
extern "C" fn stand_in<const COPY: usize, const FUNCTION: usize>() {
    enter_and_jump!(enter_as::<COPY, FUNCTION>);
}

macro_rules! stand_ins {
    ($($copy:literal)*) => { [$(stand_ins!($copy: 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19)),*] };
    ($copy:literal: $($function:literal)*) => { [$(stand_in::<$copy, $function>),*] };
}

static STAND_INS: [[extern "C" fn(); FUNCTIONS.len()]; COPIES] = stand_ins!(0 1 2 3 4 5);

fn size(gomp: &Loaded, copy: usize, moment: Moment) {
    let Some(limits) = Limits::on(Cpus::of(0)) else { return gomp.unread.store(false, Release) };
    let getter = MOVES[copy][COUNTERS].from();
    let required = team::required_width(moment, gomp::default_width(getter));
    let has_sized = SIZING.with(|()| {
        let is_first = gomp.unread.load(Acquire);
        if is_first {
            gomp::size(gomp, getter, &limits, required);
        }
        gomp.unread.store(false, Release);
        is_first
    });
    if has_sized {
        discover::openmp_starts(gomp);
    }
}

fn redirect(openmp: &Loaded, count: usize) -> Option<()> {
    let (copy, memory) = (USED.fetch_add(1, Relaxed), Memory::open()?);
    let moves = MOVES.get(copy)?.get(..count)?;
    for ((name, entry), stand_in) in FUNCTIONS.into_iter().zip(moves).zip(STAND_INS.get(copy)?) {
        memory.redefine(openmp.object(), name.as_bytes(), entry, *stand_in as usize)?;
    }
    memory.rebind(openmp.object(), moves)
}

/// Call as GCC's OpenMP is loaded. `None` if its first use will not be seen.
pub fn wait_for(gomp: &Loaded) -> Option<()> {
    redirect(gomp, FUNCTIONS.len())?;
    gomp.unread.store(true, Release);
    Some(())
}

/// Call when either OpenMP has been sized in another way.
pub fn answer_counts(openmp: &Loaded) {
    counting::narrowed_to().inspect(|_| _ = redirect(openmp, COUNTERS));
}
