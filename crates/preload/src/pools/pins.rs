//! Translates between the CPUs that a program has been told of, and the [stripes](fit::budget::stripes) that
//! they stand for.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::width_log::Runtime;

use super::counting;
use super::imports::Uses;
use crate::os::cpus::Cpus;
use crate::os::{environment, libc, sys};
use crate::peers::budget;

static HAS_PINNED: AtomicBool = AtomicBool::new(false);

/// What to say of a thread that may run on these CPUs, to code that is told of `count`.
pub fn told(real: &Cpus, count: u32) -> Cpus {
    Cpus(fit::budget::told(&budget::own_cpus().0, count, &real.0, HAS_PINNED.load(Relaxed)))
}

/// The CPUs to give a thread instead, when the code at this address asks for these.
pub fn instead(caller: usize, asked: impl FnOnce() -> Option<Cpus>) -> Option<Cpus> {
    let (budget, object) = (budget::of_command()?, libc::object_at(caller)?);
    if Runtime::suggested_by(object.path()) == Some(Runtime::Omp) {
        // It gives each new thread the CPUs that the process began with, which may have grown since.
        let now = Cpus::of(sys::pid());
        let is_stale = budget.is_share(&asked()?.0) && now == Cpus(budget.all);
        return (is_stale && !environment::binds() && sys::tid() != sys::pid()).then_some(now);
    }
    // A program that has not counted, such as `taskset`, means the very CPUs that it names.
    budget::is_told().then_some(())?;
    let count = counting::budget_for(object, Uses::of(object))?;
    let stripes = fit::budget::stripes(&budget::own_cpus().0, count, &asked()?.0)?;
    HAS_PINNED.store(true, Relaxed);
    Some(Cpus(stripes))
}
