//! The small processes that keep jobs safe, each with the handle that its parent holds.

pub mod guardian;
pub mod keeper;
pub mod warden;
pub mod witness;
