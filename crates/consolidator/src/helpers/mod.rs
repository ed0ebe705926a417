//! The small processes that keep jobs safe, each with the handle that its parent holds.

mod anchor;
pub mod guardian;
pub mod keeper;
pub mod relay;
pub mod tree;
pub mod warden;
pub mod witness;
