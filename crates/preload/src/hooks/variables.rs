//! Answers a runtime that reads its width from a variable which the user has not set.

use core::ffi::c_char;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use fit::pools::{POOLS, Pool};
use fit::settings::Mode;
use fit::width_log::{Reason, Width};

use super::discover;
use crate::os::cpus::Cpus;
use crate::os::environment::{self, Environment};
use crate::os::libc::call_next;
use crate::os::sys;
use crate::peers::limits::{self, Limits};
use crate::peers::{budget, start};
use crate::pools::{placement, reporter};

/// The text of each runtime's latest answer, ending in a zero.
static ANSWERS: [AtomicU64; POOLS.len()] = [const { AtomicU64::new(0) }; POOLS.len()];
/// An answer stands for this long, since it takes a while to see a crowd last.
const ANSWER_MICROS: u64 = 1_000_000;
static CHOSEN_UNTIL: [AtomicU64; POOLS.len()] = [const { AtomicU64::new(0) }; POOLS.len()];

/// It is called for every variable that any program reads, so it looks no further than the first difference.
fn is_named(name: *const c_char, pool: &Pool) -> bool {
    let wanted = pool.variable.bytes().chain([0]);
    // SAFETY: nothing is read past the name's closing zero.
    !name.is_null()
        && !pool.variable.is_empty()
        && wanted.enumerate().all(|(at, byte)| unsafe { *name.add(at).cast::<u8>() } == byte)
}

fn is_chosen(pool: &Pool) -> bool {
    let is_flag = |word: &[u8]| pool.flags.iter().any(|flag| word == flag.as_bytes());
    pool.rivals.iter().chain([&pool.variable]).any(|name| Environment::ours().find(name).is_some())
        || Environment::arguments().entries().any(is_flag)
}

/// Its width, and whether that differs from what it would take by itself.
fn width(pool: &Pool, mode: Mode) -> Option<(Width, bool)> {
    if let Mode::Threads(threads) = mode {
        return Some((Width { threads, reason: Reason::Fixed }, true));
    }
    placement::hide();
    let limits = Limits::on(Cpus::of(0))?;
    let room = budget::limit(if pool.spins { start::width(&limits) } else { limits.widest() });
    let own = match pool.counts_cores {
        true => {
            let cpus = limits.times().map_or(limits.cpus.count(), |times| times.machine_cpus);
            (cpus / limits::cpus_in_a_core()).max(1)
        }
        false => limits.cpus.count(),
    };
    Some((Width { threads: room.threads.min(own), ..room }, room.threads < own))
}

fn text(threads: u32) -> u64 {
    let digits = core::iter::successors(Some(threads), |left| Some(left / 10).filter(|it| *it > 0));
    digits.fold(0, |text, left| text << 8 | u64::from(b'0' + (left % 10) as u8)).to_le()
}

fn answer(name: *const c_char) -> Option<usize> {
    let (row, (pool, given)) =
        POOLS.iter().zip(&ANSWERS).enumerate().find(|it| is_named(name, it.1.0))?;
    (environment::sizes_pools() && !is_chosen(pool)).then_some(())?;
    let (mode, now) = (discover::arrive()?, sys::now());
    if now >= CHOSEN_UNTIL[row % POOLS.len()].load(Relaxed) {
        let (width, is_ours) = width(pool, mode)?;
        reporter::note_settings();
        reporter::note_pool(row, width);
        is_ours.then_some(())?;
        given.store(text(width.threads), Relaxed);
        CHOSEN_UNTIL[row % POOLS.len()].store(now + ANSWER_MICROS, Relaxed);
    }
    Some(given.as_ptr() as usize)
}

/// Whether the loader has filled in this library's addresses. Another library's resolver of indirect functions
/// can call us before that.
fn is_relocated() -> bool {
    static TARGET: u8 = 0;
    static POINTER: &u8 = &TARGET;
    // SAFETY: this reads a static as a number.
    unsafe { (&raw const POINTER).cast::<usize>().read_volatile() == &raw const TARGET as usize }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn getenv(name: *const c_char) -> usize {
    // The C library has no environment yet either.
    if !is_relocated() {
        return 0;
    }
    // SAFETY: this is the call that the program made.
    answer(name)
        .or_else(|| unsafe { call_next!(getenv(name => *const c_char) -> usize) })
        .unwrap_or(0)
}
