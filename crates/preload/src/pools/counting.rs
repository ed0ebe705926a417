//! Keeps OpenMP's default team and the program's count of CPUs equal.
//!
//! Some programs cut their work into a part for each CPU. With a smaller team they skip parts or hang, and
//! with a larger one they overrun their arrays. So the team of a program that may do that has as many threads
//! as the program is told of. Whatever counts CPUs only after a team has been narrowed is given its size.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use fit::story::{Reason, Width};

use super::imports::{self, Uses, is_runtime};
use super::{loaded, unseen};
use crate::os::cpus::Cpus;
use crate::os::elf::{self, Object};
use crate::os::environment::{self, Environment};
use crate::os::libc;
use crate::peers::limits::Limits;
use crate::peers::{budget, start};

/// Whether CPUs have been counted by code that uses OpenMP, and by other code, which may pass that on.
static BY_OPENMP_CODE: AtomicBool = AtomicBool::new(false);
static BY_OTHER_CODE: AtomicBool = AtomicBool::new(false);
/// Whether code that uses OpenMP has been told the truth, in spite of a budget.
static PAST_THE_BUDGET: AtomicBool = AtomicBool::new(false);
/// The size of the smallest default team that we have made.
static NARROWED_TO: AtomicU32 = AtomicU32::new(u32::MAX);

/// Whether the program has been handed this number, as `$(nproc)` would do: in an argument, or if it
/// `reads_variables`, in one whose name suggests that.
fn is_handed(count: u32, reads_variables: bool) -> bool {
    let is_count = |text: &[u8]| fit::kernel::number(text) == Some(count.into());
    let after_equals = |word: &[u8]| word.rsplit(|byte| *byte == b'=').next().is_some_and(is_count);
    let in_argument = |word: &[u8]| {
        after_equals(word) || word.starts_with(b"-") && word.get(2..).is_some_and(is_count)
    };
    let in_variable = |entry: &[u8]| {
        after_equals(entry)
            && !entry.starts_with(fit::settings::XDIST_WORKERS.as_bytes())
            && ["CPU", "PROC", "CORE", "THREAD", "JOBS", "WORKERS"]
                .iter()
                .any(|sign| unseen::has(entry, sign))
    };
    Environment::arguments().entries().skip(1).any(in_argument)
        || reads_variables && Environment::ours().entries().any(in_variable)
}

/// Gives the budget up if this OpenMP code could meet a team or a count that is not within it.
fn check_budget(object: &Object, uses: Uses) {
    /// The object that passed last, since that takes a search of its constants.
    static PASSED: core::sync::atomic::AtomicUsize = core::sync::atomic::AtomicUsize::new(0);
    let address = core::ptr::from_ref(object) as usize;
    let is_open = |_: &_| !uses.is_trusted(object) && PASSED.swap(address, Relaxed) != address;
    let Some(budget) = budget::of_command().filter(is_open) else { return };
    let asked = loaded::width_from(&["OMP_NUM_THREADS"]).map(|asked| asked.threads);
    if asked.is_some_and(|asked| Some(asked) > budget::count())
        || loaded::binds() && budget.share.is_none()
        || is_handed(budget.cpus(), uses.variables)
        || uses.counts_unseen(object)
    {
        budget::give_up();
    }
}

/// The budget's count, unless this object must be told the truth. One that asks which CPU it is on may use
/// that number as an index. Python does not, and is asked on behalf of its scripts.
pub fn budget_for(object: &Object, uses: Uses) -> Option<u32> {
    let may_index = || uses.own_cpu && object.defines(b"Py_Initialize").is_none();
    budget::of_command().filter(|_| !is_runtime(object) && !may_index())?;
    budget::count()
}

/// What is asked about the CPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    /// How many are online, or which of them a thread may use.
    Usable,
    /// How many there could be, which programs size their tables by.
    Possible,
    /// By a system call, which always gets the truth.
    Direct,
}

/// The code at this address counts CPUs. Returns the most that it should be told of, if there is a limit.
pub fn note(caller: usize, question: Question) -> Option<u32> {
    environment::sizes_pools().then_some(())?;
    let Some(object) = libc::object_at(caller) else {
        BY_OTHER_CODE.store(true, Relaxed);
        return None;
    };
    (!is_runtime(object)).then_some(())?;
    let uses = Uses::of(object);
    if !uses.openmp {
        BY_OTHER_CODE.store(true, Relaxed);
        return budget_for(object, uses).filter(|_| question == Question::Usable);
    }
    BY_OPENMP_CODE.store(true, Relaxed);
    check_budget(object, uses);
    let narrowed = narrowed_to().filter(|_| !uses.needs_lasting_count());
    let told = budget_for(object, uses);
    PAST_THE_BUDGET.fetch_or(told.is_none() || question == Question::Direct, Relaxed);
    told.into_iter().chain(narrowed).min()
}

/// The code at this address is about to read a command's output, which may be a count of CPUs.
pub fn note_command(caller: usize) -> Option<()> {
    let object = budget::of_command().and_then(|_| libc::object_at(caller))?;
    let uses = Uses::of(object);
    (uses.openmp && !is_runtime(object)).then(|| check_budget(object, uses))
}

pub fn narrowed_to() -> Option<u32> {
    Some(NARROWED_TO.load(Relaxed)).filter(|threads| *threads < u32::MAX)
}

pub fn note_narrowed(threads: u32) {
    NARROWED_TO.fetch_min(threads, Relaxed);
}

/// How a runtime comes to be sized.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// The program is asking for the default width, so it will know it.
    Asks,
    /// It is starting a team, or doing anything else that we see. We answer `omp_get_num_procs`.
    Starts,
    /// It could be doing anything, and may be in a call of that function.
    Unknown,
}

/// What all the code that uses OpenMP, other than the runtimes, may do.
#[derive(Default)]
struct Survey {
    any: Uses,
    /// Some of it is in the program itself.
    is_in_program: bool,
    /// It may yet count CPUs, in a way that a narrowed team's size could not answer.
    may_count_later: bool,
    /// It is asking OpenMP itself, and will get the truth.
    may_be_asking: bool,
}

impl Survey {
    fn take(moment: Moment) -> Self {
        let mut survey = Self::default();
        libc::with_objects_locked(&mut |_| {
            for object in elf::objects() {
                let (uses, any) = (Uses::of(object), &mut survey.any);
                any.width |= uses.width;
                if !uses.openmp || is_runtime(object) {
                    continue;
                }
                check_budget(object, uses);
                any.thread_number |= uses.thread_number;
                any.team_size |= uses.team_size || uses.width;
                any.cpu_count |= uses.cpu_count || uses.cpu_mask || uses.processors;
                any.variables |= uses.variables;
                survey.is_in_program |= object.path().is_empty();
                survey.may_be_asking |= uses.processors && moment == Moment::Unknown;
                survey.may_count_later = survey.may_count_later
                    || !uses.is_trusted(object)
                        && (uses.needs_lasting_count() || imports::names_cpu_list(object));
            }
        });
        survey
    }
}

/// The width that the default team must have, or `None` if the load may choose. Call it with no lock of ours
/// held.
pub fn required_width(moment: Moment, limits: &Limits) -> Option<Width> {
    let Survey { any, is_in_program, may_count_later, may_be_asking } = Survey::take(moment);
    let told = budget::count();
    let counts = [Some(limits.cpus.count()), told, budget::share()];
    let handed = counts.into_iter().flatten().find(|count| is_handed(*count, any.variables));
    let has_given_up = told.is_none() && environment::variable(fit::settings::BUDGET).is_some();
    let is_handed_all = has_given_up && is_handed(Cpus::of(0).count(), any.variables);
    let is_counted = BY_OTHER_CODE.load(Relaxed) || handed.is_some() || is_handed_all;
    // A library's caller can count at any time, so the library must be one that asks for the width.
    let may_be_given_a_count = match moment {
        _ if is_in_program => is_counted,
        Moment::Asks => false,
        Moment::Starts => is_counted || !any.width,
        Moment::Unknown => !any.width,
    };
    // Threads that go by their numbers, and never ask how many they are, have that from elsewhere.
    let assumes_size = any.thread_number && !any.team_size;
    let has_counted = BY_OPENMP_CODE.load(Relaxed);
    if !(may_count_later || may_be_asking || has_counted || may_be_given_a_count || assumes_size) {
        return None;
    }
    if assumes_size && !(any.cpu_count || is_counted) {
        budget::give_up();
    }
    let is_past = may_be_asking || PAST_THE_BUDGET.load(Relaxed);
    let within_budget = budget::count().filter(|_| !is_past).map(|told| handed.unwrap_or(told));
    let all = || limits.cpus.with(Cpus::of(0)).count();
    Some(Width { threads: within_budget.unwrap_or_else(all), reason: Reason::Counted })
}

/// The width for a default team, given what is [required](required_width). It may wait to see a crowd last.
pub fn team_width(required: Option<Width>, limits: &Limits) -> Width {
    required.unwrap_or_else(|| budget::limit(start::team_width(limits)))
}
