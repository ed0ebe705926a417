//! Keeps a calmed process's team on its job's own CPUs, without the program seeing that.
//!
//! Whatever a thread starts inherits its CPUs, and a program that counts them would choose other widths
//! and get other results. So every thread has its own CPUs back before any thread asks for them, changes
//! them, or starts a thread or a program.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicU32};

use super::{loaded, workers};
use crate::os::cpus::Cpus;
use crate::os::lock::Lock;
use crate::os::sys;

/// A process with more threads than this in its pools is not placed.
const MOST: usize = 256;
/// After the program has used its CPUs, so many looks pass before it is placed. Its call is over by then.
const QUIET_LOOKS: u32 = 2;

#[derive(Clone, Copy)]
struct Thread {
    tid: u32,
    own: Cpus,
}

struct Placement {
    /// What was asked for, and the part of that which the process may use.
    leased: Cpus,
    target: Cpus,
    pid: u32,
    count: usize,
    threads: [Thread; MOST],
}

static PLACEMENT: Lock<Placement> = Lock::new(Placement {
    leased: Cpus::NONE,
    target: Cpus::NONE,
    pid: 0,
    count: 0,
    threads: [Thread { tid: 0, own: Cpus::NONE }; MOST],
});
static IS_PLACED: AtomicBool = AtomicBool::new(false);
/// The process that is placed. A child of `vfork` shares this memory, and must leave it alone.
static PLACED_PID: AtomicU32 = AtomicU32::new(0);
/// The looks since the program last used its CPUs.
static QUIET: AtomicU32 = AtomicU32::new(0);

impl Thread {
    /// It keeps its own pinning as far as that lies within the `target`.
    fn within(&self, target: &Cpus) -> Cpus {
        Some(self.own.and(target)).filter(|both| both.count() > 0).unwrap_or(*target)
    }
}

impl Placement {
    fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.iter().take(self.count)
    }

    /// A thread that someone else has moved since stays where it is. So does any thread of a parent's.
    fn undo(&mut self) {
        for thread in self.threads().filter(|_| self.pid == sys::pid()) {
            if sys::has_thread(thread.tid) && Cpus::of(thread.tid) == thread.within(&self.target) {
                thread.own.give_to(thread.tid);
            }
        }
        (self.count, self.leased) = (0, Cpus::NONE);
        IS_PLACED.store(false, SeqCst);
    }

    fn apply(&mut self, leased: &Cpus) -> Option<()> {
        (self.pid, self.leased) = (sys::pid(), *leased);
        let tids =
            [self.pid].into_iter().chain(workers::tids().filter(|tid| sys::has_thread(*tid)));
        let mut count = 0;
        for tid in tids {
            *self.threads.get_mut(count)? = Thread { tid, own: Cpus::of(tid) };
            count += 1;
        }
        // A launcher has pinned each rank, and the daemon leases only CPUs that some rank of the job has.
        // For any other process, its own CPUs may be a limit of the user's.
        let threads = self.threads.iter().take(count);
        self.target = match loaded::all().any(|(_, loaded)| loaded.is_mpi()) {
            true => *leased,
            false => leased.and(&threads.fold(Cpus::NONE, |all, thread| all.with(thread.own))),
        };
        self.count = if self.target.count() > 0 { count } else { 0 };
        self.threads().for_each(|thread| thread.within(&self.target).give_to(thread.tid));
        Some(())
    }
}

/// Call at each look, with the CPUs that are leased. Returns whether the process is on them. Unless it
/// `has_run` since the last look, a call of its own may still be under way.
pub fn follow(leased: Option<&Cpus>, has_run: bool) -> bool {
    let is_quiet = || QUIET.load(SeqCst) > QUIET_LOOKS;
    let _ = QUIET.fetch_update(SeqCst, Relaxed, |looks| looks.checked_add(has_run.into()));
    let Some(leased) = leased.filter(|_| is_quiet()) else {
        release();
        return false;
    };
    PLACEMENT.with(|placement| {
        if placement.leased != *leased {
            placement.undo();
            // A hook writes one of these two and then reads the other, so one of us sees the other.
            PLACED_PID.store(sys::pid(), SeqCst);
            IS_PLACED.store(true, SeqCst);
            is_quiet().then(|| placement.apply(leased));
        }
        placement.count > 0
    })
}

pub fn release() {
    if IS_PLACED.load(SeqCst) {
        PLACEMENT.with(Placement::undo);
    }
}

/// Call before the program reads, sets or passes on a thread's CPUs. Unless it is placed, this makes no
/// system call.
pub fn hide() {
    QUIET.store(0, SeqCst);
    if IS_PLACED.load(SeqCst) && PLACED_PID.load(SeqCst) == sys::pid() {
        release();
    }
}
