//! Open MPI and MPICH. A rank polls while it waits, and each can be made to yield between polls.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use fit::settings::{MPICH_POLLS, MPICH_THROTTLE};

use crate::os::elf::{self, Object};
use crate::os::environment::variable;
use crate::os::redirect::Memory;
use crate::os::{libc, sys};

/// It returns the value that it has replaced.
pub type Setter = extern "C" fn(bool) -> bool;
pub const SETTER: &[u8] = b"opal_progress_set_yield_when_idle";
/// Every MPICH defines this, and no other MPI.
pub const MPICH: &[u8] = b"MPIR_Err_create_code";
const UCX_POLL: &[u8] = b"ucp_worker_progress";

static IS_YIELDING: AtomicBool = AtomicBool::new(false);
static REAL_POLL: AtomicUsize = AtomicUsize::new(0);
static EMPTY_POLLS: AtomicU32 = AtomicU32::new(0);

/// A race only miscounts.
fn is_one_in(many: u32, count: &AtomicU32) -> bool {
    let before = count.load(Relaxed);
    count.store(before.wrapping_add(1), Relaxed);
    before.is_multiple_of(many)
}

pub fn set_yielding(wanted: bool) {
    IS_YIELDING.store(wanted, Relaxed);
}

/// Open MPI's [`SETTER`], given its address, unless the user has chosen how ranks wait.
pub fn open_mpi_setter(setter: usize) -> Option<Setter> {
    variable("OMPI_MCA_mpi_yield_when_idle").is_none().then_some(())?;
    // SAFETY: this is the function's published signature. It only swaps a flag.
    Some(unsafe { core::mem::transmute::<usize, Setter>(setter) })
}

/// MPICH reads its settings only as it starts. So the environment has it yield always, and this drops
/// most of those calls unless CPUs are short. A few must pass, since its threads also yield to each other.
extern "C" fn yield_if_calm() -> i32 {
    static CALLS: AtomicU32 = AtomicU32::new(0);
    if IS_YIELDING.load(Relaxed) || is_one_in(64, &CALLS) {
        // SAFETY: this is the call that MPICH made.
        unsafe { sys::call_even_in_sandbox(sys::SCHED_YIELD, []) };
    }
    0
}

/// Before release 4.3, MPICH has no such setting. It polls UCX as it waits, so this yields for it.
extern "C" fn poll_ucx(worker: usize) -> u32 {
    // SAFETY: this is the call that MPICH made.
    let events = unsafe {
        core::mem::transmute::<usize, extern "C" fn(usize) -> u32>(REAL_POLL.load(Relaxed))(worker)
    };
    if events == 0 && IS_YIELDING.load(Relaxed) && is_one_in(MPICH_POLLS, &EMPTY_POLLS) {
        sys::yield_cpu();
    }
    events
}

/// Has this MPICH obey [`set_yielding`], unless the user has asked for a throttle of their own.
pub fn hook_mpich(mpich: &Object) -> Option<()> {
    (variable(MPICH_THROTTLE) == Some(fit::settings::OUR_YES.as_bytes())).then_some(())?;
    let memory = Memory::open()?;
    let yields = memory.rebind_import(mpich, b"sched_yield", yield_if_calm as *const () as usize);
    let mut real = None;
    libc::with_objects_locked(&mut |_| real = elf::objects().find_map(|it| it.defines(UCX_POLL)));
    let polls = real.and_then(|real| {
        REAL_POLL.store(real, Relaxed);
        memory.rebind_import(mpich, UCX_POLL, poll_ucx as *const () as usize)
    });
    yields.or(polls).map(drop)
}

/// The ranks of this job on this machine.
pub struct Ranks {
    pub ours: usize,
    pub count: usize,
}

static LOCAL_RANK: AtomicUsize = AtomicUsize::new(0);
static LOCAL_RANKS: AtomicUsize = AtomicUsize::new(1);

/// Call from a thread of the program's, since only those may read its environment.
pub fn note_ranks() {
    let number = |name| u16::try_from(fit::kernel::number(variable(name)?)?).ok();
    let names = [
        ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
        ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ];
    let found = names.into_iter().find_map(|(ours, count)| number(ours).zip(number(count)));
    let (ours, count) = found.unwrap_or((0, 0));
    LOCAL_RANK.store(ours.into(), Relaxed);
    LOCAL_RANKS.store(count.into(), Relaxed);
}

/// A process that is no rank is the only one. The count is zero if the launcher has not said.
pub fn local_ranks() -> Ranks {
    Ranks { ours: LOCAL_RANK.load(Relaxed), count: LOCAL_RANKS.load(Relaxed) }
}
