//! The groups: who they are, how they come and go, and the state that every other feature works on.

pub mod cgroups;
pub mod checks;
pub mod cluster;
pub mod decider;
pub mod gang;
pub mod isolation;
pub mod last_explanation;
pub mod machine;
pub mod register;
pub mod registry;
pub mod sessions;
pub mod state;
