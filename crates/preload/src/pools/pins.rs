//! Translates between the CPUs that a program has been told of, and the [stripes](fit::budget::Budget::stripes)
//! that they stand for.

use core::sync::atomic::AtomicBool;
use core::sync::atomic::Ordering::Relaxed;

use fit::story::Runtime;

use super::imports::Uses;
use super::{counting, loaded};
use crate::os::cpus::Cpus;
use crate::os::{libc, sys};
use crate::peers::budget;

/// A program that has not counted, such as `taskset`, means the very CPUs that it names.
static IS_TOLD: AtomicBool = AtomicBool::new(false);
static HAS_PINNED: AtomicBool = AtomicBool::new(false);

pub fn note_told() {
    IS_TOLD.store(true, Relaxed);
}

/// What to say of a thread that may run on these CPUs, to code that is told of `count`.
pub fn told(real: &Cpus, count: u32) -> Option<Cpus> {
    let budget = budget::of_command()?;
    note_told();
    Some(Cpus(budget.told(&real.0, count, HAS_PINNED.load(Relaxed))))
}

/// The CPUs to give a thread instead, when the code at this address asks for these.
pub fn instead(caller: usize, asked: impl FnOnce() -> Option<Cpus>) -> Option<Cpus> {
    let (budget, object) = (budget::of_command()?, libc::object_at(caller)?);
    if Runtime::suggested_by(object.path()) == Some(Runtime::Omp) {
        // It gives each new thread the CPUs that the process began with, which may have grown since.
        let (asked, now) = (asked()?, Cpus::of(sys::pid()));
        let is_stale = budget.share == Some(asked.count()) && now == Cpus(budget.all);
        return (is_stale && !loaded::binds() && sys::tid() != sys::pid()).then_some(now);
    }
    IS_TOLD.load(Relaxed).then_some(())?;
    let stripes = budget.stripes(&asked()?.0, counting::budget_for(object, Uses::of(object))?)?;
    HAS_PINNED.store(true, Relaxed);
    Some(Cpus(stripes))
}
