//! What happens, step by step. Only these files use several parts together.

pub mod checks;
pub mod desk;
pub mod groups;
pub mod machine;
pub mod reload;
pub mod report;
pub mod requests;
pub mod restart;
pub mod rules;
pub mod state;
pub mod switching;
pub mod windows;
