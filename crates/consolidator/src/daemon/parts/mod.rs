//! The parts that own the daemon's state. Each can be used without the others.

pub mod cluster;
pub mod decider;
pub mod enforcer;
pub mod hindsight;
pub mod isolation;
pub mod lookout;
pub mod notebook;
pub mod pauses;
pub mod registry;
pub mod rulebook;
pub mod sessions;
pub mod store;
