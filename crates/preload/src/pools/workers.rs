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

/// Some may have ended.
pub fn tids() -> impl Iterator<Item = u32> {
    // A thread's clock is its id, inverted and shifted.
    clocks().map(|clock| !(clock.load(Relaxed) >> 3)).filter(|tid| *tid > 0).map(|tid| tid as u32)
}

/// Where the process may run. If it binds its threads, no one of them tells that.
pub fn cpus() -> Cpus {
    tids().fold(Cpus::of(sys::pid()), |cpus, tid| cpus.with(Cpus::of(tid)))
}

/// The threads of the largest pool, with the one that gives them work.
pub fn largest_team() -> u32 {
    let pools = loaded::all().filter(|(_, loaded)| loaded.has_waiters());
    1 + pools.map(|(_, pool)| pool.workers.load(Relaxed)).max().unwrap_or(0)
}

/// Measures their CPU time together.
pub struct Meter([u64; MOST]);

impl Meter {
    pub const NEW: Self = Self([0; MOST]);

    /// Microseconds since it was last asked.
    pub fn spent(&mut self) -> u64 {
        let mut spent = 0;
        for ((clock, place), last) in clocks().zip(&PLACES).zip(&mut self.0) {
            match Some(clock.load(Relaxed)).filter(|clock| *clock != 0).map(sys::clock) {
                Some(Some(time)) => spent += time.saturating_sub(core::mem::replace(last, time)),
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
