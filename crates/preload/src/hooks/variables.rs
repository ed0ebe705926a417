//! Answers a runtime that reads its width from a variable which the user has not set.

use core::ffi::c_char;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use fit::pools::{POOLS, Pool};
use fit::settings::Mode;
use fit::story::{Reason, Width};

use super::discover;
use super::trampoline::trampoline;
use crate::os::cpus::Cpus;
use crate::os::environment::{self, Environment};
use crate::peers::limits::{self, Limits};
use crate::peers::{budget, start};
use crate::pools::{placement, teller};

/// The text of each runtime's latest answer, ending in a zero.
static ANSWERS: [AtomicU64; POOLS.len()] = [const { AtomicU64::new(0) }; POOLS.len()];

/// It is called for every variable that any program reads, so it looks no further than the first difference.
fn is_named(name: *const c_char, pool: &Pool) -> bool {
    let wanted = pool.variable.bytes().chain([0]);
    // SAFETY: nothing is read past the name's closing zero.
    !name.is_null()
        && !pool.variable.is_empty()
        && wanted.enumerate().all(|(at, byte)| unsafe { *name.add(at) } as u8 == byte)
}

fn is_chosen(pool: &Pool) -> bool {
    let is_flag = |word: &[u8]| pool.flags.iter().any(|flag| word == flag.as_bytes());
    Environment::ours().find(pool.variable).is_some()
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
        true => (limits.times()?.machine_cpus / limits::cpus_in_a_core()).max(1),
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
    let (width, is_ours) = width(pool, discover::arrive()?)?;
    teller::note_settings();
    teller::note_pool(row, width);
    given.store(text(width.threads), Relaxed);
    is_ours.then_some(given.as_ptr() as usize)
}

trampoline!(getenv, |call, next| {
    answer(call.first::<1>()[0] as _).and_then(|text| call.answer(text)).or(next)
});
