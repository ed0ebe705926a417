//! The threads that the runtimes have started, by their CPU clocks.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicI32, AtomicUsize};

use crate::os::cpus::Cpus;
use crate::os::sys;

/// Past this many, a new thread takes the place of the oldest.
const MOST: usize = 1024;

static CLOCKS: [AtomicI32; MOST] = [const { AtomicI32::new(0) }; MOST];
static EVER: AtomicUsize = AtomicUsize::new(0);

pub fn add(clock: i32) {
    CLOCKS[EVER.fetch_add(1, Relaxed) % MOST].store(clock, Relaxed);
}

/// The child of a fork has none.
pub fn clear() {
    EVER.store(0, Relaxed);
}

fn clocks() -> impl Iterator<Item = &'static AtomicI32> {
    CLOCKS.iter().take(EVER.load(Relaxed))
}

/// Where the process may run. If it binds its threads, no one of them tells that.
pub fn cpus() -> Cpus {
    // A thread's clock is its id, inverted and shifted.
    let threads = clocks().map(|clock| !(clock.load(Relaxed) >> 3)).filter(|tid| *tid > 0);
    threads.fold(Cpus::of(sys::pid()), |cpus, tid| cpus.with(Cpus::of(tid as u32)))
}

/// Measures their CPU time together.
pub struct Meter([u64; MOST]);

impl Meter {
    pub const NEW: Self = Self([0; MOST]);

    /// Microseconds since it was last asked.
    pub fn spent(&mut self) -> u64 {
        let mut spent = 0;
        for (clock, last) in clocks().zip(&mut self.0).filter(|(clock, _)| clock.load(Relaxed) != 0)
        {
            match sys::clock(clock.load(Relaxed)) {
                Some(time) => spent += time.saturating_sub(core::mem::replace(last, time)),
                None => clock.store(0, Relaxed),
            }
        }
        spent
    }
}
