//! The files that the daemon is given or writes: config, traces and recorded counts.

pub mod config;
pub mod counts;
pub mod explained;
pub mod flags;
pub mod lists;
pub mod preferences;
pub mod results;
mod running;
pub mod trace;
