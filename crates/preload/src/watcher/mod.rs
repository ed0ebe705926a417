//! The one thread that this library adds, and only to a process that has a pool of threads.

mod alarm;
mod room;
mod shortage;
pub mod thread;
mod usage;
mod watch;
