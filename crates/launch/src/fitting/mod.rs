//! This program's side of fitting: the library's file, a fitted command's environment, and what
//! fitted processes report.

pub mod activity;
pub mod args;
pub mod budget;
pub mod census;
pub mod environment;
pub mod last;
mod library;
mod seccomp;
pub mod verdict;
pub mod width_logs;
