//! Keeps OpenMP's default team and the program's count of CPUs equal.
//!
//! Some programs cut their work into a part for each CPU. With a smaller team they skip parts or hang, and
//! with a larger one they overrun their arrays. So the team of a program that may do that has as many threads
//! as the program is told of. Whatever counts CPUs only after a team has been narrowed is given its size.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use fit::story::{Reason, Width};

use super::imports::{self, Uses, is_runtime};
use super::{loaded, unseen};
use crate::os::cpus::Cpus;
use crate::os::elf::{self, Object};
use crate::os::environment::{self, Environment};
use crate::os::{file, libc};
use crate::peers::limits::Limits;
use crate::peers::{budget, start};

/// Whether CPUs have been counted by code that uses OpenMP, and by other code, which may pass that on.
static BY_OPENMP_CODE: AtomicBool = AtomicBool::new(false);
static BY_OTHER_CODE: AtomicBool = AtomicBool::new(false);
/// The same for counts that were the machine's own, in spite of a budget.
static TRULY_BY_OPENMP_CODE: AtomicBool = AtomicBool::new(false);
static TRULY_BY_OTHER_CODE: AtomicBool = AtomicBool::new(false);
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
    // A runtime that the program is linked to starts before we have been given the arguments.
    let in_early_argument = || {
        let mut buffer = [0; 4096];
        let words = file::read(&[b"/proc/self/cmdline"], &mut buffer).unwrap_or_default();
        words.split(|byte| *byte == 0).skip(1).any(in_argument)
    };
    let mut arguments = Environment::arguments().entries();
    arguments.next().map_or_else(in_early_argument, |_| arguments.any(in_argument))
        || reads_variables && Environment::ours().entries().any(in_variable)
}

/// Whether this object is met for the first time, as far as there is room to remember.
fn is_new(object: &Object) -> bool {
    static MET: [AtomicUsize; 64] = [const { AtomicUsize::new(0) }; 64];
    let address = core::ptr::from_ref(object) as usize;
    let mut before = MET.iter().map(|met| met.compare_exchange(0, address, Relaxed, Relaxed));
    before.find(|before| before.is_ok() || *before == Err(address)) != Some(Err(address))
}

/// Whether a loop from zero up to the budget's count would miss CPUs of the mask that it is told.
fn has_higher_numbers(count: u32) -> bool {
    fit::budget::cpus_of(&budget::own_cpus().0).take(count as usize).any(|cpu| cpu >= count)
}

/// Gives the budget up if this OpenMP code could meet a team or a count that is not within it.
fn check_budget(object: &Object, uses: Uses) -> Option<()> {
    let budget = budget::of_command().filter(|_| !uses.is_trusted(object) && is_new(object))?;
    let (count, asked) = (budget::count()?, loaded::width_from(&["OMP_NUM_THREADS"]));
    // A program that has been handed the count most likely goes by that.
    let may_count_unseen = !is_handed(count, uses.variables)
        && (uses.commands
            || uses.own_cpu && (uses.cpu_count || uses.cpu_mask)
            || uses.cpu_count && uses.cpu_mask && has_higher_numbers(count));
    let is_past = may_count_unseen
        || asked.is_some_and(|asked| asked.threads > count)
        || count < budget.cpus() && is_handed(budget.cpus(), uses.variables)
        || imports::names_cpu_list(object);
    is_past.then(budget::give_up)
}

/// Call before an OpenMP reads its CPUs. If it binds its threads to those, it is never sized afterwards.
pub fn before_binding() {
    if environment::binds() && budget::share().is_some() {
        Survey::take(Moment::Unknown);
    }
}

fn is_python(object: &Object) -> bool {
    object.defines(b"Py_Initialize").is_some()
}

/// Code that asks which CPU it is on may use that number as an index. Python does not, and is asked on behalf
/// of its scripts.
fn may_index(object: &Object, uses: Uses) -> bool {
    uses.own_cpu && !is_python(object)
}

/// The same for the program itself, which may count through any library.
fn program_may_index() -> bool {
    static ANSWER: AtomicU8 = AtomicU8::new(u8::MAX);
    if ANSWER.load(Relaxed) == u8::MAX {
        let program = elf::objects().next();
        ANSWER.store(program.is_some_and(|it| may_index(it, Uses::of(it))).into(), Relaxed);
    }
    ANSWER.load(Relaxed) == 1
}

/// The budget's count, unless this object must be told the truth.
pub fn budget_for(object: &Object, uses: Uses) -> Option<u32> {
    budget::of_command()?;
    let needs_truth = is_runtime(object)
        || may_index(object, uses)
        || program_may_index()
        || uses.openmp && budget::is_given_up();
    (!needs_truth).then(budget::count)?
}

/// What is asked about the CPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum Question {
    /// How many are online.
    Online,
    /// Which of them a thread may use.
    Mask,
    /// How many there could be, which programs size their tables by.
    Possible,
    /// By a system call, which always gets the truth.
    Direct,
}

/// The code at this address counts CPUs. Returns the most that it should be told of, if there is a limit.
pub fn note(caller: usize, question: Question) -> Option<u32> {
    environment::sizes_pools().then_some(())?;
    let Some(object) = libc::object_at(caller) else {
        [&BY_OTHER_CODE, &TRULY_BY_OTHER_CODE].into_iter().for_each(|by| by.store(true, Relaxed));
        return None;
    };
    (!is_runtime(object)).then_some(())?;
    let uses = Uses::of(object);
    if uses.openmp {
        check_budget(object, uses);
    }
    let is_for_a_team = uses.openmp && !uses.needs_lasting_count();
    let told = budget_for(object, uses).filter(|count| match question {
        Question::Online => !uses.cpu_mask || is_python(object) || !has_higher_numbers(*count),
        Question::Mask => true,
        Question::Possible => is_for_a_team,
        Question::Direct => false,
    });
    let (by, truly) = match uses.openmp {
        true => (&BY_OPENMP_CODE, &TRULY_BY_OPENMP_CODE),
        false => (&BY_OTHER_CODE, &TRULY_BY_OTHER_CODE),
    };
    by.store(true, Relaxed);
    told.map_or_else(|| truly.store(true, Relaxed), |_| budget::note_told());
    told.into_iter().chain(narrowed_to().filter(|_| is_for_a_team)).min()
}

/// The code at this address is about to read a command's output, which may be a count of CPUs.
pub fn note_command(caller: usize) -> Option<()> {
    let object = budget::of_command().and_then(|_| libc::object_at(caller))?;
    let uses = Uses::of(object);
    (uses.openmp && !is_runtime(object)).then(|| check_budget(object, uses))?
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

/// The width that the default team must have, or `None` if the load may choose. The runtime would take `own`
/// by itself. Call it with no lock of ours held.
pub fn required_width(moment: Moment, own: u32) -> Option<Width> {
    let Survey { any, is_in_program, may_count_later, may_be_asking } = Survey::take(moment);
    let mut counts = [budget::count(), budget::share()].into_iter().flatten();
    let handed = counts.find(|count| is_handed(*count, any.variables));
    let is_handed_all = [own, Cpus::of(0).count()].iter().any(|all| is_handed(*all, any.variables));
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
    // What it has been told or handed stays true. Otherwise it may have the machine's count.
    let may_have_the_truth = assumes_size && !(any.cpu_count || is_counted)
        || may_be_asking && budget::count() < Some(own)
        || TRULY_BY_OTHER_CODE.load(Relaxed)
        || program_may_index();
    if may_have_the_truth && !budget::is_told() && handed.is_none() {
        budget::give_up();
    }
    let threads = match budget::count() {
        _ if budget::is_given_up() => own.max(Cpus::of(0).count()),
        Some(_) if TRULY_BY_OPENMP_CODE.load(Relaxed) => own,
        Some(count) => handed.filter(|_| !budget::is_told()).unwrap_or(count),
        None => own,
    };
    Some(Width { threads, reason: Reason::Counted })
}

/// The width for a default team, given what is [required](required_width). It may wait to see a crowd last.
pub fn team_width(required: Option<Width>, limits: &Limits) -> Width {
    required.unwrap_or_else(|| budget::limit(start::team_width(limits)))
}
