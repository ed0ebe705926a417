//! What happens, step by step. Only these files use several parts together.

pub mod checks;
pub mod desk;
mod gang_report;
pub mod gangs;
pub mod groups;
pub mod machine;
pub mod reload;
pub mod report;
pub mod requests;
pub mod restart;
pub mod rules;
pub mod scouting;
pub mod state;
pub mod switching;
pub mod windows;
