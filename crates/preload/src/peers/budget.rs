//! How many CPUs this process is told that it has, under a quota or as a job of a batch.
//!
//! That is settled when it is first needed, and then stays, since a program may count several times and in
//! several ways.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use fit::budget::Budget;
use fit::settings::{BUDGET, Mode};
use fit::story::{Reason, Width};

use super::limits::Limits;
use crate::os::cpus::Cpus;
use crate::os::environment::{self, Environment, variable};
use crate::os::sys;

const UNSETTLED: u32 = 0;
const TRUTH: u32 = u32::MAX;

static COUNT: AtomicU32 = AtomicU32::new(UNSETTLED);

pub fn of_command() -> Option<Budget> {
    let text = variable(BUDGET)?;
    matches!(environment::mode()?, Mode::Follow | Mode::Steady).then(|| Budget::parse(text))?
}

/// How many CPUs its job was started on, if that was given a share.
pub fn share() -> Option<u32> {
    of_command()?.share
}

/// `None` if it is told the truth.
pub fn count() -> Option<u32> {
    if COUNT.load(Relaxed) == UNSETTLED {
        let budget = of_command()?;
        let own = budget.share.map(|share| match Cpus::of(0).count() {
            0 => share,
            now => now,
        });
        let count = own.map_or(budget.most, |own| own.min(budget.most));
        let _ = COUNT.compare_exchange(UNSETTLED, count, Relaxed, Relaxed);
    }
    Some(COUNT.load(Relaxed)).filter(|count| *count != TRUTH)
}

/// For a process that may count CPUs in a way that we cannot answer. From now on it is as it would be without
/// a budget, and so are the programs that it starts.
pub fn give_up() {
    let Some(budget) = of_command() else { return };
    COUNT.store(TRUTH, Relaxed);
    if budget.share == Some(Cpus::of(0).count()) {
        [0, sys::pid()].into_iter().for_each(|thread| Cpus(budget.all).give_to(thread));
    }
    keep_from_children();
}

/// Spoils the variable where it is, which allocates nothing.
pub fn keep_from_children() {
    let value = variable(BUDGET).and(Environment::ours().find(BUDGET));
    // SAFETY: the value is not empty, and is writable, since it was not known when the program was built.
    value.into_iter().for_each(|value| unsafe { *value = b'x' as _ });
}

/// The most threads that a pool could come to use. A job is given the CPUs of others as they end.
pub fn reach(limits: &Limits) -> u32 {
    let is_on_its_share = |budget: &Budget| budget.share == Some(limits.cpus.count());
    of_command().filter(is_on_its_share).map_or(limits.widest().threads, |budget| budget.most)
}

/// Cuts a width that is to last down to the count, and names the share if that is the cause.
pub fn limit(width: Width) -> Width {
    let Some((count, budget)) = count().zip(of_command()) else { return width };
    match width.reason {
        _ if count < width.threads => Width { threads: count, reason: Reason::Share },
        Reason::Alone if width.threads < budget.cpus() => Width { reason: Reason::Share, ..width },
        _ => width,
    }
}
