//! Keeps OpenMP's default team and the program's count of CPUs equal.
//!
//! Some programs cut their work into a part for each CPU. With a smaller team they skip parts or hang, and
//! with a larger one they overrun their arrays. So the team of a program that may do that has as many threads
//! as the program is told of.

use fit::width_log::{Reason, Width};

use super::counting::{OPENMP_CODE, OTHER_CODE, check_budget, program_may_index};
use super::handed::is_handed;
use super::imports::{self, Uses, is_runtime};
use crate::os::cpus::Cpus;
use crate::os::{elf, environment, libc};
use crate::peers::limits::Limits;
use crate::peers::{budget, start};

/// Call before an OpenMP reads its CPUs. If it binds its threads to those, it is never sized afterwards.
pub fn before_binding() {
    if environment::binds() && budget::share().is_some() {
        libc::with_objects_locked(&mut |_| {
            for object in elf::objects().filter(|object| !is_runtime(object)) {
                let uses = Uses::of(object);
                uses.openmp.then(|| check_budget(object, uses));
            }
        });
    }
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
struct OpenMpCode {
    any: Uses,
    /// Some of it is in the program itself.
    is_in_program: bool,
    /// It may yet count CPUs, in a way that a narrowed team's size could not answer.
    may_count_later: bool,
    /// It is asking OpenMP itself, and will get the truth.
    may_be_asking: bool,
}

impl OpenMpCode {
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
    let OpenMpCode { any, is_in_program, may_count_later, may_be_asking } =
        OpenMpCode::take(moment);
    let mut counts = [budget::count(), budget::share()].into_iter().flatten();
    let handed = counts.find(|count| is_handed(*count, any.variables));
    let is_handed_all = [own, Cpus::of(0).count()].iter().any(|all| is_handed(*all, any.variables));
    let is_counted = OTHER_CODE.has_counted() || handed.is_some() || is_handed_all;
    // A library's caller can count at any time, so the library must be one that asks for the width.
    let may_be_given_a_count = match moment {
        _ if is_in_program => is_counted,
        Moment::Asks => false,
        Moment::Starts => is_counted || !any.width,
        Moment::Unknown => !any.width,
    };
    // Threads that go by their numbers, and never ask how many they are, have that from elsewhere.
    let assumes_size = any.thread_number && !any.team_size;
    let has_counted = OPENMP_CODE.has_counted();
    if !(may_count_later || may_be_asking || has_counted || may_be_given_a_count || assumes_size) {
        return None;
    }
    // What it has been told or handed stays true. Otherwise it may have the machine's count.
    let may_have_the_truth = assumes_size && !(any.cpu_count || is_counted)
        || may_be_asking && budget::count() < Some(own)
        || OTHER_CODE.has_truth()
        || program_may_index();
    if may_have_the_truth && !budget::is_told() && handed.is_none() {
        budget::give_up();
    }
    let threads = match budget::count() {
        _ if budget::is_given_up() => own.max(Cpus::of(0).count()),
        Some(_) if OPENMP_CODE.has_truth() => own,
        Some(count) => handed.filter(|_| !budget::is_told()).unwrap_or(count),
        None => own,
    };
    Some(Width { threads, reason: Reason::Counted })
}

/// The width for a default team, given what is [required](required_width). It may wait to see a crowd last.
pub fn team_width(required: Option<Width>, limits: &Limits) -> Width {
    required.unwrap_or_else(|| budget::limit(start::team_width(limits)))
}
