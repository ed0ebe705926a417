//! GCC's OpenMP. As it is loaded it asks for its CPUs, and their number becomes its default width.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use fit::settings::Mode;

use super::first_read;
use super::loaded::{self, Loaded};
use crate::peers::limits::Limits;

/// How often it spins before it sleeps: usually, and when it knows that it has too many threads.
const USUAL_SPINS: u64 = 300_000;
const FEW_SPINS: u64 = 100;

/// Returns the number of CPUs that it is to be told of, unless that is the truth.
pub fn start(gomp: &Loaded, mode: Mode, limits: &Limits) -> Option<u32> {
    if let Some(theirs) =
        loaded::width_from(&["OMP_NUM_THREADS"]).or(loaded::width_if_bound(limits))
    {
        gomp.set_width(Some(theirs));
        return None;
    }
    let width = loaded::width_for_life(mode, limits);
    gomp.set_width(Some(width));
    if mode == Mode::Follow && width.threads > 1 {
        first_read::watch(gomp);
    }
    Some(width.threads)
}

/// Its count of spins, which has no public setter. This takes the one word of its data that has the
/// usual count, and only if the other count is next to it. So a count that the user has chosen stays,
/// and so does a build that is laid out otherwise.
fn spins(gomp: &Loaded) -> Option<&'static AtomicU64> {
    let triples = gomp.object().data().flat_map(|words| words.array_windows());
    let mut found = triples.filter(|[_, word, _]| word.load(Relaxed) == USUAL_SPINS);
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
