//! The ways in which writes are tracked, and the memory that they watch.

use shim::Source;

/// How a region learns of writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tracker {
    /// Exact: [`Tracker::Userfaultfd`] where it works, else [`Tracker::Mprotect`].
    Auto,
    /// Exact, for system calls' writes too. It needs Linux 6.7, and no privilege.
    Userfaultfd,
    /// Exact. It installs a handler of SIGSEGV, which passes other faults on. A system call that
    /// writes to the region fails with EFAULT, unless its buffer comes from [`Region::edit`](crate::Region::edit).
    /// A thread that blocks SIGSEGV must write through that too, or the kernel ends the process.
    Mprotect,
    /// No faults, and exact only if the caller marks every write.
    Marks,
    /// **Lossy**: the shim's samples of the threads given to [`Region::follow`](crate::Region::follow). PEBS drops stores,
    /// so an incremental checkpoint may miss a write, and a restore may leave one in place.
    Lossy(Source),
}

/// The memory that a tracker watches: whole pages.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub start: usize,
    pub len: usize,
}
