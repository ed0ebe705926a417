//! The threads that the runtimes have started, by their CPU clocks.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicU8, AtomicUsize};

use super::loaded;
use crate::os::cpus::Cpus;
use crate::os::sys;

/// Past this many, a new thread takes the place of the oldest.
const MOST: usize = 1024;

static CLOCKS: [AtomicI32; MOST] = [const { AtomicI32::new(0) }; MOST];
/// For each, its runtime's place in the table.
static PLACES: [AtomicU8; MOST] = [const { AtomicU8::new(0) }; MOST];
static EVER: AtomicUsize = AtomicUsize::new(0);

/// It takes the place of one that has ended, if there is one.
pub fn add(clock: i32, place: usize) {
    let free = clocks().position(|free| free.compare_exchange(0, clock, Relaxed, Relaxed).is_ok());
    let at = free.unwrap_or_else(|| EVER.fetch_add(1, Relaxed)) % MOST;
    PLACES[at].store(place as u8, Relaxed);
    CLOCKS[at].store(clock, Relaxed);
}

/// OpenBLAS's threads end only together, at a fork, and are counted out there.
fn count_out(place: usize) {
    if let Some(team) = loaded::get(place).filter(|loaded| loaded.is_openmp()) {
        let _ = team.workers.fetch_update(Relaxed, Relaxed, |workers| workers.checked_sub(1));
    }
}

/// The child of a fork has none.
pub fn clear() {
    EVER.store(0, Relaxed);
}

fn clocks() -> impl Iterator<Item = &'static AtomicI32> {
    CLOCKS.iter().take(EVER.load(Relaxed))
}

fn tid_of(clock: &AtomicI32) -> Option<u32> {
    // A thread's clock is its id, inverted and shifted.
    Some(!(clock.load(Relaxed) >> 3)).filter(|tid| *tid > 0).map(|tid| tid as u32)
}

fn is_openmp(place: &AtomicU8) -> bool {
    loaded::get(place.load(Relaxed).into()).is_some_and(loaded::Loaded::is_openmp)
}

/// OpenMP's threads, or else a BLAS's own. Some may have ended.
pub fn tids(of_openmp: bool) -> impl Iterator<Item = u32> {
    let chosen = clocks().zip(&PLACES).filter(move |(_, place)| is_openmp(place) == of_openmp);
    chosen.filter_map(|(clock, _)| tid_of(clock))
}

/// Where the process may run. If it binds its threads, no one of them tells that.
pub fn cpus() -> Cpus {
    clocks().filter_map(tid_of).fold(Cpus::of(sys::pid()), |cpus, tid| cpus.with(Cpus::of(tid)))
}

/// The threads of the largest pool, with the one that gives them work.
pub fn largest_team() -> u32 {
    let pools = loaded::all().filter(|(_, loaded)| loaded.has_waiters());
    1 + pools.map(|(_, pool)| pool.workers.load(Relaxed)).max().unwrap_or(0)
}

/// CPU time in microseconds: that of OpenMP's threads, and that of a BLAS's own.
#[derive(Default)]
pub struct Spent {
    pub team: u64,
    pub blas: u64,
    /// How many of them have run at all.
    pub active: u32,
}

/// Measures their CPU time.
pub struct Meter([u64; MOST]);

impl Meter {
    pub const NEW: Self = Self([0; MOST]);

    /// Since it was last asked.
    pub fn spent(&mut self) -> Spent {
        let mut spent = Spent::default();
        for ((clock, place), last) in clocks().zip(&PLACES).zip(&mut self.0) {
            let sum = if is_openmp(place) { &mut spent.team } else { &mut spent.blas };
            match Some(clock.load(Relaxed)).filter(|clock| *clock != 0).map(sys::clock) {
                Some(Some(time)) => {
                    let more = time.saturating_sub(core::mem::replace(last, time));
                    *sum += more;
                    spent.active += u32::from(more > 0);
                }
                Some(None) => {
                    clock.store(0, Relaxed);
                    count_out(place.load(Relaxed).into());
                }
                None => {}
            }
        }
        spent
    }
}
