//! How many CPUs this process is told that it has, under a quota or as a job of a batch.
//!
//! That is settled when it is first needed, and then stays, since a program may count several times and in
//! several ways.

use core::ffi::{CStr, c_char};
use core::ptr::NonNull;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, AtomicU64};

use fit::budget::{Budget, Mask};
use fit::settings::{BUDGET, LEDGER, Mode};
use fit::width_log::{Reason, Width};

use super::ledger::Ledger;
use super::limits::Limits;
use crate::os::cpus::Cpus;
use crate::os::environment::{self, Environment, variable};
use crate::os::file::Path;
use crate::os::sys;

/// It is zero until it is settled.
static COUNT: AtomicU32 = AtomicU32::new(0);
/// The CPUs that the process had then.
static OWN: [AtomicU64; size_of::<Mask>() / 8] = [const { AtomicU64::new(0) }; _];
/// Whether the program has been given the count.
static IS_TOLD: AtomicBool = AtomicBool::new(false);
static IS_GIVEN_UP: AtomicBool = AtomicBool::new(false);
static FIRST_BUDGET: FirstValue = FirstValue(AtomicPtr::new(core::ptr::null_mut()));
static FIRST_LEDGER: FirstValue = FirstValue(AtomicPtr::new(core::ptr::null_mut()));

/// What a variable held as the process started. It may since have cleared its environment, as `env -i` does.
struct FirstValue(AtomicPtr<c_char>);

impl FirstValue {
    fn note(&self, name: &str) {
        self.0.store(Environment::ours().find(name).unwrap_or_default(), Relaxed);
    }

    fn get(&self) -> Option<&'static [u8]> {
        let text = NonNull::new(self.0.load(Relaxed))?;
        // SAFETY: a value ends in a zero, and the first environment lasts as long as the process.
        Some(unsafe { CStr::from_ptr(text.as_ptr()) }.to_bytes())
    }
}

/// A team that binds its threads is never narrowed, so it is within a budget only on a share.
pub fn of_command() -> Option<Budget> {
    let text = variable(BUDGET)?;
    matches!(environment::mode()?, Mode::Follow | Mode::Steady).then_some(())?;
    Budget::parse(text).filter(|budget| budget.share.is_some() || !environment::binds())
}

/// Call as the library starts.
pub fn note_start() {
    FIRST_BUDGET.note(BUDGET);
    FIRST_LEDGER.note(LEDGER);
}

/// The budget that the process started with.
pub fn at_start() -> Option<Budget> {
    Budget::parse(FIRST_BUDGET.get()?)
}

/// The ledger, and the id that the process's command or job has there.
fn record() -> Option<(Ledger, u32)> {
    let id = of_command().or_else(at_start)?.id;
    Some((Ledger::open(&Path::of(&[variable(LEDGER).or(FIRST_LEDGER.get())?]))?, id))
}

/// Whether any program of the command or the job may have been told the count. If none has, then an argument or a
/// variable that equals it does so by chance.
pub fn may_be_known() -> bool {
    record().is_none_or(|(ledger, id)| ledger.has_counted(id))
}

/// How many CPUs its job was started on, if that was given a share.
pub fn share() -> Option<u32> {
    Some(of_command()?.share?.count)
}

/// `None` if it has no budget.
pub fn count() -> Option<u32> {
    let budget = of_command()?;
    if COUNT.load(Acquire) == 0 {
        let own = Cpus::of(0);
        OWN.iter().zip(own.0).for_each(|(word, cpus)| word.store(cpus, Relaxed));
        // In a sandbox its CPUs cannot be read.
        let on_share = |share| if own == Cpus::NONE { share } else { own.count() };
        let count = budget.share.map_or(budget.most, |it| on_share(it.count).min(budget.most));
        let _ = COUNT.compare_exchange(0, count, Release, Relaxed);
    }
    Some(COUNT.load(Acquire))
}

/// The CPUs that it had when its [`count`] was settled.
pub fn own_cpus() -> Cpus {
    Cpus(OWN.each_ref().map(|word| word.load(Relaxed)))
}

pub fn note_told() {
    if !IS_TOLD.swap(true, Relaxed) {
        record().inspect(|(ledger, id)| ledger.note_counted(*id));
    }
}

pub fn is_told() -> bool {
    IS_TOLD.load(Relaxed)
}

/// For a process whose OpenMP code may count CPUs in a way that we cannot answer. It leaves its share, and that
/// code is as it would be without a budget. So is all else, and each program that it starts, unless it has
/// been told a count already.
pub fn give_up() {
    let Some(budget) = of_command() else { return };
    IS_GIVEN_UP.store(true, Relaxed);
    for thread in [0, sys::pid()].into_iter().filter(|it| budget.is_share(&Cpus::of(*it).0)) {
        Cpus(budget.all).give_to(thread);
    }
    if !is_told() {
        keep_from_children();
    }
}

pub fn is_given_up() -> bool {
    IS_GIVEN_UP.load(Relaxed)
}

/// Spoils the variable where it is, which allocates nothing.
pub fn keep_from_children() {
    let value = variable(BUDGET).and(Environment::ours().find(BUDGET));
    // SAFETY: the value is not empty, and is writable, since it was not known when the program was built.
    value.into_iter().for_each(|value| unsafe { *value = b'x' as _ });
}

/// The most threads that a pool could come to use. A job is given the CPUs of others as they end.
pub fn reach(limits: &Limits) -> u32 {
    let is_on_its_share = |budget: &Budget| budget.is_share(&limits.cpus.0);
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
