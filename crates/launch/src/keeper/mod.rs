//! The keeper: a small parent for each job that we launch.
//!
//! - It waits while it is registered, so the job is in its group from its first instruction.
//! - It is a subreaper, so the job's orphans stay in the group, and it knows when all have ended.
//! - It is the job's parent, so no shell sees the job stop.
//! - It is in the job's session but not its process group, so that group is not orphaned, and the
//!   kernel does not hang it up for having a stopped member.
//! - It writes the job's result, so that outlasts the launcher.

pub mod anchor;
mod attempt;
pub mod handle;
mod job;
pub mod orphans;
pub mod process;
pub mod wire;
