//! The daemon: it measures the registered groups in each window, asks the scheduler what to do, and does that.
//!
//! [`main`] builds a `Daemon`, and runs two tasks over it on one thread. The `event_loop` ends each window on
//! time and answers what is quick. The `work_queue` does all that may take long, one task at a time, and hands
//! each slow step to another thread.
//!
//! A `Daemon` has a part for each feature, and each has a folder with its state and its handlers. `groups` has
//! `State`: the registry of groups, the scheduler, the `sensors`, and the `Enforcer`, which alone applies a plan.
//! `rules` and `auto` find processes and make groups of them. `restart` saves all that for the next daemon, and
//! `server` has the socket and the metrics. [`guardian`] runs another process, which undoes everything if this
//! one dies.

mod auto;
mod blocking;
mod daemon;
mod enforce;
mod event_loop;
mod groups;
mod reload;
mod restart;
mod rules;
mod sensors;
mod server;
mod service;
mod shutdown;
mod start;
mod window;
mod work_queue;

pub use enforce::guardian::main as guardian;
pub use start::main;
