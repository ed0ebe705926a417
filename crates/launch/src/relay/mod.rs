//! The relay: the one process that carries a batch's output to its logs, and to our own stdout and stderr.
//!
//! - It is the only writer, so no job's line is cut by another's.
//! - It is in no job's group, so a pause never stops it in the middle of a line.
//! - It outlasts the launcher and the keepers, so a job goes on writing when those are killed.
//!
//! A job writes to a pipe and not to its log, which `echo >/dev/stderr` would empty.

mod carrier;
pub mod handle;
mod lines;
mod order;
pub mod process;
pub mod wire;
