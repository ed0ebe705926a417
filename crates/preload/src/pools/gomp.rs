//! GCC's OpenMP. As it is loaded it asks for its CPUs, and their number becomes its default width.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed};

use fit::settings::Mode;
use fit::width_log::{Reason, Runtime, Width};

use super::counting;
use super::loaded::{self, Loaded, Waits};
use super::team::{self, Moment};
use crate::peers::budget;
use crate::peers::limits::Limits;

/// How often it spins before it sleeps: usually, and when it knows that it has too many threads.
const USUAL_SPINS: u64 = 300_000;
const FEW_SPINS: u64 = 100;

/// Call as it is loaded. Where it can, it leaves the sizing until its first use, which `wait` arranges.
/// Otherwise it returns the number of CPUs that the runtime is to be told of, unless that is the truth.
pub fn start(
    gomp: &Loaded,
    mode: Mode,
    limits: &Limits,
    wait: impl FnOnce() -> Option<()>,
) -> Option<u32> {
    (mode != Mode::Calm).then_some(())?;
    if let Some(theirs) =
        loaded::width_from(&["OMP_NUM_THREADS"]).or(loaded::width_if_bound(limits))
    {
        gomp.set_width(Some(theirs));
        return None;
    }
    let is_fixed = matches!(mode, Mode::Threads(_));
    if !is_fixed && wait().is_some() {
        return None;
    }
    let width = match is_fixed {
        true => loaded::width_for_life(mode, limits),
        false => {
            team::team_width(team::required_width(Moment::Unknown, limits.cpus.count()), limits)
        }
    };
    gomp.set_width(Some(width));
    counting::note_narrowed(width.threads);
    Some(width.threads)
}

/// Its default width, given the address of `omp_get_max_threads`.
pub fn default_width(getter: usize) -> u32 {
    // SAFETY: this is the function's published signature.
    unsafe { core::mem::transmute::<usize, unsafe extern "C" fn() -> i32>(getter)() as u32 }
}

/// Call at its first use, with that address.
pub fn size(gomp: &Loaded, getter: usize, limits: &Limits, required: Option<Width>) {
    let get = || default_width(getter);
    let full = Width { threads: get(), reason: Reason::Alone };
    let mut width = team::team_width(required, limits);
    if required.is_none() && budget::share().is_none() {
        width.threads = width.threads.min(full.threads);
    }
    let is_changed =
        width.threads != full.threads && set_default(gomp, width.threads, get).is_some();
    // A job that has a share may be given more CPUs, which `omp_get_num_procs` would then count.
    if is_changed && width.threads < full.threads || budget::share().is_some() {
        counting::note_narrowed(get());
    }
    if get() > width.threads {
        budget::give_up();
    }
    gomp.set_width(Some(if is_changed || width.threads == full.threads { width } else { full }));
}

/// The public setter acts on one thread only, and all must agree. So this writes the runtime's own
/// default: the one word that has the width, and is followed by the default schedule, or by another
/// schedule and no limit on threads. It is put back unless the getter then gives the new width.
fn set_default(gomp: &Loaded, threads: u32, get: impl Fn() -> u32) -> Option<()> {
    const DYNAMIC_IN_CHUNKS_OF_ONE: u64 = 1 << 32 | 2;
    let before = u64::from(get());
    let is_default = |words: &&[AtomicU64; 3]| {
        let [width, schedule, limit] = words.each_ref().map(|word| word.load(Relaxed));
        let is_schedule = (1..=4).contains(&(schedule as u32 & !(1 << 31)));
        width == before
            && (schedule == DYNAMIC_IN_CHUNKS_OF_ONE
                || is_schedule && limit >> 32 == u64::from(u32::MAX))
    };
    let mut found = gomp.object().data().flat_map(|words| words.array_windows()).filter(is_default);
    let [default, ..] =
        found.next().filter(|_| found.next().is_none() && gomp.unread.load(Acquire))?;
    default.store(threads.into(), Relaxed);
    if get() != threads {
        default.store(before, Relaxed);
        return None;
    }
    Some(())
}

/// Its two counts of spins, which have no public setter. This takes the one word of its data that has
/// the usual count, and only if the other count is within two words of it. So a count that the user has chosen
/// stays, and so does a build that is laid out otherwise.
pub fn spins(gomp: &Loaded) -> Option<[&'static AtomicU64; 2]> {
    let runs = gomp.object().data().flat_map(|words| words.array_windows());
    let mut found = runs.filter(|[_, _, word, _, _]| word.load(Relaxed) == USUAL_SPINS);
    let near @ [_, _, usual, _, _] = found.next().filter(|_| found.next().is_none())?;
    let mut few = near.iter().filter(|other| other.load(Relaxed) == FEW_SPINS);
    Some([usual, few.next().filter(|_| few.next().is_none())?])
}

/// Whether a team is wider than the CPUs that the runtime was told of. It then hardly spins, even if
/// there is room.
pub fn is_past_its_width(gomp: &Loaded) -> bool {
    let is_ours = |width: &Width| ![Reason::Alone, Reason::Asked].contains(&width.reason);
    gomp.is(Runtime::Gomp)
        && gomp.width().filter(is_ours).is_some_and(|it| gomp.workers.load(Relaxed) >= it.threads)
}

/// Writes the counts that [`spins`] has found.
pub fn set_spins(gomp: &Loaded, words: [&AtomicU64; 2], waits: Waits) {
    let counts = match waits {
        Waits::Squeezed => [0; 2],
        Waits::Calm => [FEW_SPINS; 2],
        Waits::Usual if is_past_its_width(gomp) => [USUAL_SPINS; 2],
        Waits::Usual => [USUAL_SPINS, FEW_SPINS],
    };
    for (word, count) in
        words.iter().zip(counts).filter(|(word, count)| word.load(Relaxed) != *count)
    {
        word.store(count, Relaxed);
    }
}
