//! The files that we write and read back: traces, results, explanations and recorded counts.

pub mod counts;
pub mod explained;
pub mod listing;
mod record;
pub mod results;
mod running;
pub mod trace;
