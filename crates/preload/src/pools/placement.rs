//! Keeps a calmed process's team on its job's own CPUs, without the program seeing that.
//!
//! Whatever a thread starts inherits its CPUs, and a program that counts them would choose other widths
//! and get other results. So every thread has its own CPUs back before any thread asks for them, changes
//! them, or starts a thread or a program.
//!
//! That call may then be held up for any length of time, so the clock cannot tell when it is over. A call
//! that names a thread is made from within [`hidden`]. Any other depends only on the CPUs of the thread
//! that makes it, and a thread is placed again only once it has run for longer than such a call takes.

use core::sync::atomic::Ordering::SeqCst;
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::{loaded, mpi, workers};
use crate::os::cpus::Cpus;
use crate::os::lock::Lock;
use crate::os::sys;

/// A process with more threads than this in its pools is not placed.
const MOST: usize = 256;
/// The CPU time after which a thread has surely left the call that it was in.
const CALL_MICROS: u64 = 8000;

/// Where the team is to run.
#[derive(Clone, Copy, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "there is no heap")]
pub enum Wanted {
    Own,
    Leased(Cpus),
    /// Each thread has the CPUs of them all.
    Unpinned,
    /// Each thread has one of them, if there are just as many.
    Spread,
}

#[derive(Clone, Copy)]
struct Thread {
    tid: u32,
    /// Its CPU time when it was listed.
    listed_at: u64,
    /// Its own CPUs, which are empty unless it is placed, and those that it has instead.
    own: Cpus,
    given: Cpus,
}

struct Placement {
    wanted: Wanted,
    /// The part of that which the process may use.
    target: Cpus,
    /// The process, and its count of [`USES`], when its threads were listed.
    listed: (u32, u32),
    /// All but the first are a BLAS's own threads, and not OpenMP's.
    is_blas: bool,
    count: usize,
    threads: [Thread; MOST],
}

static PLACEMENT: Lock<Placement> = Lock::new(Placement {
    wanted: Wanted::Own,
    target: Cpus::NONE,
    listed: (0, 0),
    is_blas: false,
    count: 0,
    threads: [Thread::NONE; MOST],
});
static IS_PLACED: AtomicBool = AtomicBool::new(false);
/// The process that is placed. A child of `vfork` shares this memory, and must leave it alone.
static PLACED_PID: AtomicU32 = AtomicU32::new(0);
/// How often the program has used its CPUs, and how many of its calls are within [`hidden`].
static USES: AtomicU32 = AtomicU32::new(0);
static CALLS: AtomicU32 = AtomicU32::new(0);

impl Thread {
    const NONE: Self = Self { tid: 0, listed_at: 0, own: Cpus::NONE, given: Cpus::NONE };

    fn is_placed(&self) -> bool {
        self.own != Cpus::NONE
    }
}

impl Placement {
    /// A thread that someone else has moved since stays where it is. So does any thread of a parent's.
    fn undo(&mut self) {
        let is_ours = self.listed.0 == sys::pid();
        for thread in self.threads.iter_mut().take(self.count).filter(|it| it.is_placed()) {
            let is_there = is_ours && sys::has_thread(thread.tid);
            if is_there && Cpus::of(thread.tid) == thread.given {
                thread.own.give_to(thread.tid);
            }
            thread.own = Cpus::NONE;
        }
        self.wanted = Wanted::Own;
        IS_PLACED.store(false, SeqCst);
    }

    fn list(&mut self, pid: u32, uses: u32) -> Option<()> {
        (self.listed, self.count) = ((pid, uses), 0);
        self.is_blas = workers::tids(true).next().is_none();
        let mut count = 0;
        for tid in [pid].into_iter().chain(workers::tids(!self.is_blas)) {
            let Some(listed_at) = sys::cpu_time_of(tid) else { continue };
            *self.threads.get_mut(count)? = Thread { tid, listed_at, ..Thread::NONE };
            count += 1;
        }
        self.count = count;
        Some(())
    }

    /// How many of the threads are moved. OpenBLAS's caller spins until the others are done, so they are not
    /// made to share its CPUs. In a rank they are most likely idle.
    fn moved(&self) -> usize {
        let is_rank = loaded::all().any(|(_, loaded)| loaded.is_mpi());
        let stay = self.is_blas && (is_rank || self.wanted != Wanted::Spread);
        if stay { self.count.min(1) } else { self.count }
    }

    fn aim_at(&mut self, wanted: &Wanted) {
        self.wanted = *wanted;
        let threads = self.threads.iter().take(self.moved());
        let ours = threads.fold(Cpus::NONE, |all, thread| all.with(Cpus::of(thread.tid)));
        // A launcher has pinned each rank, and the daemon leases only CPUs that some rank of the job has.
        // For any other process, its own CPUs may be a limit of the user's.
        self.target = match wanted {
            Wanted::Leased(cpus) if loaded::all().any(|(_, loaded)| loaded.is_mpi()) => *cpus,
            Wanted::Leased(cpus) => cpus.and(&ours),
            Wanted::Spread if mpi::local_ranks().count * self.moved() != ours.count() as usize => {
                Cpus::NONE
            }
            Wanted::Own | Wanted::Unpinned | Wanted::Spread => ours,
        };
    }

    fn place(&mut self) {
        let has_run = |thread: &Thread| {
            sys::cpu_time_of(thread.tid).is_some_and(|now| now >= thread.listed_at + CALL_MICROS)
        };
        let (count, rank) = (self.moved(), mpi::local_ranks().ours);
        for (at, thread) in self.threads.iter_mut().take(count).enumerate() {
            if self.target != Cpus::NONE && !thread.is_placed() && has_run(thread) {
                thread.own = Cpus::of(thread.tid);
                // It keeps its own pinning as far as that lies within the target.
                let kept = thread.own.and(&self.target);
                thread.given = match self.wanted {
                    Wanted::Spread if kept == self.target => kept.only(rank * count + at),
                    Wanted::Leased(_) | Wanted::Spread if kept != Cpus::NONE => kept,
                    _ => self.target,
                };
                thread.given.give_to(thread.tid);
            }
        }
    }
}

/// Call at each look. Returns whether any thread is placed.
pub fn follow(wanted: &Wanted) -> bool {
    PLACEMENT.with(|placement| {
        let (pid, uses) = (sys::pid(), USES.load(SeqCst));
        let is_used = placement.listed != (pid, uses);
        if is_used || *wanted != placement.wanted {
            placement.undo();
        }
        if is_used {
            placement.list(pid, uses);
        } else if *wanted != Wanted::Own {
            // A hook writes what we read here and then reads what we write, so one of us sees the other.
            PLACED_PID.store(pid, SeqCst);
            IS_PLACED.store(true, SeqCst);
            if CALLS.load(SeqCst) == 0 && USES.load(SeqCst) == uses {
                if placement.wanted != *wanted {
                    placement.aim_at(wanted);
                }
                placement.place();
            }
        }
        placement.threads.iter().take(placement.count).any(Thread::is_placed)
    })
}

pub fn release() {
    if IS_PLACED.load(SeqCst) {
        PLACEMENT.with(Placement::undo);
    }
}

/// Call before a thread reads or passes on its own CPUs. Unless the process is placed, this makes no system
/// call.
pub fn hide() {
    USES.fetch_add(1, SeqCst);
    if IS_PLACED.load(SeqCst) && PLACED_PID.load(SeqCst) == sys::pid() {
        release();
    }
}

/// Makes a call that reads or sets the CPUs of any thread, or that adds one to a pool.
pub fn hidden<T>(call: impl FnOnce() -> T) -> T {
    CALLS.fetch_add(1, SeqCst);
    hide();
    let result = call();
    USES.fetch_add(1, SeqCst);
    CALLS.fetch_sub(1, SeqCst);
    result
}
