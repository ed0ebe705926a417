//! Why a request can fail.

use crate::tracker::Tracker;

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
