//! One file or folder for each command, or for a few that belong together.

pub mod args;
pub mod auto;
pub mod calibrate;
pub mod control;
pub mod demo;
pub mod doctor;
pub mod exec;
pub mod fit;
mod foreground;
pub mod offline;
pub mod qemu;
pub mod reports;
pub mod run;
pub mod stat;
mod terminal;
pub mod top;
pub mod workload;
pub mod writes;
