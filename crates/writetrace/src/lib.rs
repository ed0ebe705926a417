//! Memory that knows where it has been written, and can be put back as it was.
//!
//! A [`Region`] has a tracker that finds the written pages. A checkpoint compares their chunks
//! with the last saved ones, and keeps only those that differ.
//!
//! ```
//! let mut region = writetrace::Region::new(1 << 20)?;
//! let before = region.checkpoint()?;
//! region.bytes_mut()[4711] = 7;
//! let after = region.checkpoint()?;
//! region.restore(before)?;
//! assert_eq!(region.bytes()[4711], 0);
//! region.restore(after)?;
//! assert_eq!(region.bytes()[4711], 7);
//! # Ok::<(), writetrace::Error>(())
//! ```

mod log;
mod marks;
mod mprotect;
mod region;
mod sampled;
mod userfaultfd;

pub use log::Checkpoint;
pub use marks::Marker;
pub use region::Region;
pub use shim::Source;

/// How a region learns of writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Tracker {
    /// Exact: [`Tracker::Userfaultfd`] where it works, else [`Tracker::Mprotect`].
    Auto,
    /// Exact, for system calls' writes too. It needs Linux 6.7, and no privilege.
    Userfaultfd,
    /// Exact. It installs a handler of SIGSEGV, which passes other faults on. A system call that
    /// writes to the region fails with EFAULT, unless its buffer comes from [`Region::edit`].
    /// A thread that blocks SIGSEGV must write through that too, or the kernel ends the process.
    Mprotect,
    /// No faults, and exact only if the caller marks every write.
    Marks,
    /// **Lossy**: the shim's samples of the threads given to [`Region::follow`]. PEBS drops stores,
    /// so an incremental checkpoint may miss a write, and a restore may leave one in place.
    Lossy(Source),
}

/// Why a request failed. The region and its checkpoints are as they were.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The sizes make no region.
    #[error(
        "cannot make a region of {0} bytes in chunks of {1}; give a chunk that is a power of two \
         from 8 to a page, and a length of 1 to 2^32 chunks"
    )]
    Size(usize, usize),
    /// It has been pruned or rolled back, or is another region's.
    #[error("this region does not keep that checkpoint")]
    NotKept,
    /// A child process has a copy of the memory, but not of the tracker.
    #[error("a region cannot be used after a fork; make a new one in the child")]
    Forked,
    /// The kernel refused.
    #[error("cannot track writes by {0:?}: {1}")]
    Tracker(Tracker, std::io::Error),
}

/// The memory that a tracker watches: whole pages.
#[derive(Clone, Copy, Debug)]
struct Span {
    start: usize,
    len: usize,
}
