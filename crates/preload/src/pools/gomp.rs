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

/// Its two counts of spins, which have no public setter. This takes the one word of its data that has
/// the usual count, and only if the other count is next to it. So a count that the user has chosen
/// stays, and so does a build that is laid out otherwise.
fn spins(gomp: &Loaded) -> Option<[&'static AtomicU64; 2]> {
    let triples = gomp.object().data().flat_map(|words| words.array_windows());
    let mut found = triples.filter(|[_, word, _]| word.load(Relaxed) == USUAL_SPINS);
    let [before, usual, after] = found.next().filter(|_| found.next().is_none())?;
    let mut few = [before, after].into_iter().filter(|other| other.load(Relaxed) == FEW_SPINS);
    Some([usual, few.next().filter(|_| few.next().is_none())?])
}

/// Where one runtime's counts are.
#[derive(Clone, Copy)]
pub enum Spins {
    NotSought,
    NotFound,
    At([&'static AtomicU64; 2]),
}

impl Spins {
    /// Has a team that is too wide for its `room` sleep while it waits, and any other spin as usual.
    /// That includes a team that is wider than the CPUs which the runtime was told of. With no room
    /// given, the runtime has its own counts back.
    pub fn set(&mut self, gomp: &Loaded, room: Option<u32>) {
        let workers = gomp.workers.load(Relaxed);
        let crowded = room.is_some_and(|room| workers >= room);
        let was_narrowed = gomp.width().is_some_and(|width| workers >= width.threads);
        if matches!(self, Self::NotSought) && (crowded || was_narrowed) {
            *self = spins(gomp).map_or(Self::NotFound, Self::At);
        }
        let Self::At(words) = self else { return };
        let counts = match room {
            Some(_) if crowded => [FEW_SPINS; 2],
            Some(_) => [USUAL_SPINS; 2],
            None => [USUAL_SPINS, FEW_SPINS],
        };
        gomp.passive.store(crowded, Relaxed);
        for (word, count) in
            words.iter().zip(counts).filter(|(word, count)| word.load(Relaxed) != *count)
        {
            word.store(count, Relaxed);
        }
    }
}
