//! The demo's built-in job: threads that compute a little, then spin until all have caught up, as
//! OpenMP and MPI programs do. It prints a checksum of its work.

use std::hint::spin_loop;
use std::sync::atomic::{AtomicU64, Ordering};

use api::base::print;

/// About 0.4 ms of work between barriers.
const ROUNDS_PER_STEP: u32 = 200_000;

/// Kept apart from the waiting, as a program's own code is from its runtime's.
#[inline(never)]
pub fn step(mut state: u64) -> u64 {
    for _ in 0..ROUNDS_PER_STEP {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
    }
    state
}

pub fn main(threads: u16, steps: u64) -> anyhow::Result<()> {
    let (arrivals, checksum) = (AtomicU64::new(0), AtomicU64::new(0));
    let work = |seed: u64| {
        let mut state = seed;
        for done in 1..=steps {
            state = step(state);
            arrivals.fetch_add(1, Ordering::Relaxed);
            while arrivals.load(Ordering::Relaxed) < done * u64::from(threads) {
                spin_loop();
            }
        }
        checksum.fetch_xor(state, Ordering::Relaxed);
    };
    std::thread::scope(|scope| {
        for seed in 1..=u64::from(threads) {
            scope.spawn(move || work(seed));
        }
    });
    print(format!("{:016x}", checksum.into_inner()))
}
