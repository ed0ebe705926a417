//! GCC's OpenMP. As it is loaded it asks for its CPUs, and their number becomes its default width.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::Mode;
use fit::story::{Reason, Width};

use super::loaded::{self, Loaded};
use crate::os::environment::variable;
use crate::peers::limits::Limits;

/// How often it spins before it sleeps: usually, and when it knows that it has too many threads.
const USUAL_SPINS: u64 = 300_000;
const FEW_SPINS: u64 = 100;

/// Returns the number of CPUs that it is to be told of, unless that is the truth.
pub fn start(gomp: &Loaded, mode: Mode, limits: &Limits) -> Option<u32> {
    // It would bind its threads to the CPUs that it is told of, and so would every other process.
    let binds = variable("OMP_PROC_BIND").is_some_and(|how| !how.eq_ignore_ascii_case(b"false"))
        || variable("OMP_PLACES").or(variable("GOMP_CPU_AFFINITY")).is_some();
    let bound = binds.then(|| Width { threads: limits.cpus.count(), reason: Reason::Bound });
    if let Some(theirs) = loaded::width_from(&["OMP_NUM_THREADS"]).or(bound) {
        gomp.set_width(Some(theirs));
        return None;
    }
    let width = loaded::width_for_life(mode, limits);
    gomp.set_width(Some(width));
    Some(width.threads)
}

/// Its count of spins, which has no public setter. This takes the one word of its data that has the
/// usual count, and only if the other count is next to it. So a count that the user has chosen stays,
/// and so does a build that is laid out otherwise.
fn spins(gomp: &Loaded) -> Option<&'static AtomicU64> {
    let data = gomp.object().segments().filter(|(_, writable)| *writable);
    let mut found = data.flat_map(|(range, _)| {
        let start = range.start.next_multiple_of(8);
        // SAFETY: the segment is mapped, and stays so while the runtime is in the table.
        let words = unsafe {
            core::slice::from_raw_parts(
                start as *const AtomicU64,
                range.end.saturating_sub(start) / 8,
            )
        };
        words.array_windows().filter(|[_, word, _]| word.load(Relaxed) == USUAL_SPINS)
    });
    let [before, word, after] = found.next().filter(|_| found.next().is_none())?;
    [before, after].iter().any(|other| other.load(Relaxed) == FEW_SPINS).then_some(word)
}

/// What was changed in one runtime, so that it can be changed back.
#[derive(Clone, Copy)]
pub enum Spins {
    NotSought,
    NotFound,
    At(&'static AtomicU64),
}

impl Spins {
    /// Has a team that is `crowded` sleep while it waits, and any other spin as usual.
    pub fn set(&mut self, gomp: &Loaded, crowded: bool) {
        if crowded && matches!(self, Self::NotSought) {
            *self = spins(gomp).map_or(Self::NotFound, Self::At);
        }
        if let Self::At(spins) = self
            && gomp.passive.swap(crowded, Relaxed) != crowded
        {
            spins.store(if crowded { FEW_SPINS } else { USUAL_SPINS }, Relaxed);
        }
    }
}
