//! Answers code that counts CPUs, and notes who has counted.
//!
//! Code is told of the process's budget, unless it needs the truth. OpenMP code that counts only after a team
//! has been narrowed is given that team's size.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};

use super::handed::is_handed;
use super::imports::{self, Uses, is_runtime};
use super::loaded;
use crate::os::elf::{self, Object};
use crate::os::{environment, libc};
use crate::peers::budget;

/// What some code has learnt of the CPUs.
pub struct Counts {
    any: AtomicBool,
    truth: AtomicBool,
}

impl Counts {
    const fn new() -> Self {
        Self { any: AtomicBool::new(false), truth: AtomicBool::new(false) }
    }

    fn note(&self, is_truth: bool) {
        self.any.store(true, Relaxed);
        self.truth.fetch_or(is_truth, Relaxed);
    }

    pub fn has_counted(&self) -> bool {
        self.any.load(Relaxed)
    }

    /// It got the machine's own count, in spite of any budget.
    pub fn has_truth(&self) -> bool {
        self.truth.load(Relaxed)
    }
}

/// Code that uses OpenMP, and other code, which may pass its count on.
pub static OPENMP_CODE: Counts = Counts::new();
pub static OTHER_CODE: Counts = Counts::new();
/// The size of the smallest default team that we have made.
static NARROWED_TO: AtomicU32 = AtomicU32::new(u32::MAX);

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

/// A program that has been handed the budget's count most likely goes by that.
fn goes_by(count: u32, uses: Uses) -> bool {
    is_handed(count, uses.variables) && budget::may_be_known()
}

/// Gives the budget up if this OpenMP code could meet a team or a count that is not within it.
pub fn check_budget(object: &Object, uses: Uses) -> Option<()> {
    let budget = budget::of_command().filter(|_| !uses.is_trusted(object) && is_new(object))?;
    let (count, asked) = (budget::count()?, loaded::width_from(&["OMP_NUM_THREADS"]));
    let may_count_unseen = uses.commands
        || uses.own_cpu && (uses.cpu_count || uses.cpu_mask)
        || uses.cpu_count && uses.cpu_mask && has_higher_numbers(count);
    let is_past = may_count_unseen && !goes_by(count, uses)
        || asked.is_some_and(|asked| asked.threads > count)
        || count < budget.cpus() && is_handed(budget.cpus(), uses.variables)
        || imports::names_cpu_list(object);
    is_past.then(budget::give_up)
}

/// An OpenMP that is linked into the program asks for its CPUs as it starts. Its imports do not show how the
/// program counts, so the budget is given up.
fn check_own_openmp(program: &Object, uses: Uses) -> Option<()> {
    let count = budget::count().filter(|_| is_new(program))?;
    (imports::has_own_openmp(program) && !goes_by(count, uses)).then(budget::give_up)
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
pub fn program_may_index() -> bool {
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
        OTHER_CODE.note(true);
        return None;
    };
    (!is_runtime(object)).then_some(())?;
    let uses = Uses::of(object);
    if uses.openmp {
        check_budget(object, uses);
    } else if question == Question::Mask && object.path().is_empty() {
        check_own_openmp(object, uses);
    }
    let is_for_a_team = uses.openmp && !uses.needs_lasting_count();
    let told = budget_for(object, uses).filter(|count| match question {
        Question::Online => !uses.cpu_mask || is_python(object) || !has_higher_numbers(*count),
        Question::Mask => true,
        Question::Possible => is_for_a_team,
        Question::Direct => false,
    });
    let counts = if uses.openmp { &OPENMP_CODE } else { &OTHER_CODE };
    counts.note(told.is_none());
    told.inspect(|_| budget::note_told());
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
