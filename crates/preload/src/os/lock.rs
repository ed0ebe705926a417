//! A lock that is safe in signal handlers and after a fork.

use core::cell::UnsafeCell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Release};

use super::sys;

pub struct Lock<T> {
    /// The PID of the process that holds it. The child of a fork can find its parent's here, and
    /// takes the lock, since it has no thread that would free it.
    holder: AtomicU32,
    value: UnsafeCell<T>,
}

// SAFETY: `with` lets one thread at a time reach the value.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self { holder: AtomicU32::new(0), value: UnsafeCell::new(value) }
    }

    /// No signal handler runs meanwhile, since it could call a hook that needs this lock.
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        // In a sandbox the PID reads as zero.
        let (_blocked, pid) = (sys::Blocked::all(), sys::pid().max(1));
        while self.holder.swap(pid, Acquire) == pid {
            // Unlike a yield, a sleep lets a holder of lower priority go on.
            sys::sleep(50);
        }
        // SAFETY: we hold the lock.
        let result = work(unsafe { &mut *self.value.get() });
        self.holder.store(0, Release);
        result
    }
}
