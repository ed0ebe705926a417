//! The one thread that this library adds, and only to a process that has a pool of threads.

mod alarm;
mod others;
mod pinning;
mod room;
mod shortage;
mod squeeze;
pub mod thread;
mod usage;
mod watch;
