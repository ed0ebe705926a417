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

mod error;
mod log;
mod marks;
mod mprotect;
mod region;
mod sampled;
mod tracker;
mod userfaultfd;

pub use error::Error;
pub use log::Checkpoint;
pub use marks::Marker;
pub use region::Region;
pub use shim::Source;
pub use tracker::Tracker;
