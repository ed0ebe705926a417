//! Finds out whether a program may count on OpenMP's default team having a thread for each CPU.
//!
//! Such a program cuts its work into a part for each CPU, and with a smaller team it skips parts or
//! hangs. So its team is not narrowed. Whatever counts CPUs only after that is given the team's size.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32};

use fit::story::{Reason, Runtime, Width};

use super::unseen;
use crate::os::elf::{self, Object};
use crate::os::environment::{self, Environment};
use crate::os::libc;
use crate::peers::limits::Limits;

/// Whether CPUs have been counted by code that uses OpenMP, and by other code, which may pass that on.
static BY_OPENMP_CODE: AtomicBool = AtomicBool::new(false);
static BY_OTHER_CODE: AtomicBool = AtomicBool::new(false);
/// The size of the smallest default team that we have made.
static NARROWED_TO: AtomicU32 = AtomicU32::new(u32::MAX);

/// What an object's imports say of it.
#[derive(Clone, Copy, Default)]
struct Uses {
    openmp: bool,
    /// It asks OpenMP for the default width, a team's size, a thread's number, and the number of CPUs.
    width: bool,
    team_size: bool,
    thread_number: bool,
    processors: bool,
    sets_width: bool,
    /// It can ask the C library how many CPUs there are, and which.
    cpu_count: bool,
    cpu_mask: bool,
    /// It names CPUs by their numbers, so it must be told of them all.
    cpu_numbers: bool,
    variables: bool,
}

impl Uses {
    fn of(object: &Object) -> Self {
        let mut uses = Self::default();
        for name in object.imports() {
            uses.openmp |=
                ["GOMP_", "__kmpc_", "omp_"].iter().any(|start| name.starts_with(start.as_bytes()));
            // Fortran's names end in an underscore.
            match name.strip_suffix(b"_").unwrap_or(name) {
                b"omp_get_max_threads" => uses.width = true,
                b"omp_set_num_threads" => uses.sets_width = true,
                b"omp_get_num_threads" => uses.team_size = true,
                b"omp_get_thread_num" => uses.thread_number = true,
                b"omp_get_num_procs" => uses.processors = true,
                b"sysconf" | b"get_nprocs" | b"get_nprocs_conf" => uses.cpu_count = true,
                // C++'s `hardware_concurrency` counts for its caller out of our sight, and so can a command.
                b"_ZNSt6thread20hardware_concurrencyEv" | b"popen" => uses.cpu_mask = true,
                b"getenv" | b"secure_getenv" | b"_gfortran_get_environment_variable_i4" => {
                    uses.variables = true
                }
                b"sched_getaffinity" | b"pthread_getaffinity_np" => uses.cpu_mask = true,
                b"sched_setaffinity" | b"pthread_setaffinity_np" | b"sched_getcpu" => {
                    uses.cpu_numbers = true
                }
                _ => {}
            }
        }
        uses
    }

    /// Whether it can count CPUs, and could not be given a team's size instead.
    fn needs_true_count(self) -> bool {
        self.cpu_mask || self.cpu_count && self.cpu_numbers
    }
}

/// OpenMP and the BLAS libraries count CPUs, and work with a team of any size.
fn is_runtime(object: &Object) -> bool {
    unseen::is_part_of_mkl(object) || Runtime::suggested_by(object.path()).is_some()
}

/// Whether it has the name of a file that lists the CPUs.
fn names_cpu_list(object: &Object) -> bool {
    let begins_name = |text: &[u8]| {
        text.starts_with(b"/proc/cpuinfo") || text.starts_with(b"/sys/devices/system/cpu")
    };
    object.constants(libc::segments_of(object)).any(|bytes| {
        bytes
            .iter()
            .enumerate()
            .any(|(at, byte)| *byte == b'/' && bytes.get(at..).is_some_and(begins_name))
    })
}

/// The code at this address counts CPUs. Returns the most that it should be told of, if there is a limit.
pub fn note(caller: usize) -> Option<u32> {
    environment::sizes_pools().then_some(())?;
    let object = libc::object_at(caller);
    if object.is_some_and(is_runtime) {
        return None;
    }
    let uses = object.map(Uses::of).unwrap_or_default();
    if uses.openmp { &BY_OPENMP_CODE } else { &BY_OTHER_CODE }.store(true, Relaxed);
    narrowed_to().filter(|_| uses.openmp && !uses.needs_true_count())
}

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
            && ["CPU", "PROC", "CORE", "THREAD", "JOBS", "WORKERS"]
                .iter()
                .any(|sign| unseen::has(entry, sign))
    };
    Environment::arguments().entries().skip(1).any(in_argument)
        || reads_variables && Environment::ours().entries().any(in_variable)
}

pub fn narrowed_to() -> Option<u32> {
    Some(NARROWED_TO.load(Relaxed)).filter(|threads| *threads < u32::MAX)
}

pub fn note_narrowed(threads: u32) {
    NARROWED_TO.fetch_min(threads, Relaxed);
}

/// The width of a team that may not be narrowed.
pub fn full_width(limits: &Limits) -> Width {
    Width { threads: limits.cpus.count(), reason: Reason::Counted }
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

/// Whether the default team may be smaller than the number of CPUs. Call it with no lock of ours held.
pub fn allows_narrowing(moment: Moment, limits: &Limits) -> bool {
    let (mut is_allowed, mut any, mut program) = (false, Uses::default(), false);
    libc::with_objects_locked(&mut |_| {
        is_allowed = elf::objects().enumerate().all(|(at, object)| {
            let (uses, is_program) = (Uses::of(object), at == 0);
            any.width |= uses.width;
            if !uses.openmp || is_runtime(object) {
                return true;
            }
            any.thread_number |= uses.thread_number;
            any.team_size |= uses.team_size || uses.width;
            any.variables |= uses.variables;
            program |= is_program;
            // A library that both reads and sets the width goes by that.
            let is_trusted = !is_program && uses.width && uses.sets_width;
            let may_count_later =
                !is_trusted && (uses.needs_true_count() || names_cpu_list(object));
            !(may_count_later || uses.processors && moment == Moment::Unknown)
        });
    });
    let is_counted = BY_OTHER_CODE.load(Relaxed) || is_handed(limits.cpus.count(), any.variables);
    // A library's caller can count at any time, so the library must be one that asks for the width.
    let may_be_given_a_count = match moment {
        _ if program => is_counted,
        Moment::Asks => false,
        Moment::Starts => is_counted || !any.width,
        Moment::Unknown => !any.width,
    };
    // Threads that go by their numbers, and never ask how many they are, have that from elsewhere.
    let assumes_size = any.thread_number && !any.team_size;
    is_allowed && !BY_OPENMP_CODE.load(Relaxed) && !may_be_given_a_count && !assumes_size
}
