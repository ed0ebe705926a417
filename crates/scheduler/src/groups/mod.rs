//! The groups as they are now. Nothing here depends on a decision.

pub(crate) mod contention;
pub(crate) mod group;
pub(crate) mod snapshot;
pub(crate) mod solo;
