//! Starts jobs and looks after them, for `run`, `exec` and `fit`.
//!
//! Each job is the child of a [`keeper`], a small process that is registered with the daemon before the job
//! begins, and that reports its end. The launcher holds a `Keeper` handle to it.
//!
//! [`jobs`] turns the command line of `run` into a list of `Job`s. [`batch`] runs that list: its `Starter` gives
//! each job a `Worker`, which is a keeper and its group, when there is room, and the [`relay`] carries their
//! output. [`foreground`] runs one command instead, and stands in for it towards the shell and the terminal.
//! [`fitting`] carries the preloaded library, and makes the environment that loads it.
#![allow(missing_docs, reason = "only this workspace uses it, and plain names need no comment")]

pub mod batch;
pub mod fitting;
pub mod foreground;
pub mod inherited;
pub mod jobs;
pub mod keeper;
pub mod relay;
pub mod tree;
