//! One file or folder for each command, or for a few that belong together.

pub mod args;
pub mod auto;
pub mod calibrate;
pub mod control;
pub mod demo;
pub mod details;
pub mod doctor;
pub mod exec;
pub mod fit;
pub mod offline;
pub mod qemu;
pub mod reports;
pub mod results;
pub mod run;
pub mod stat;
pub mod top;
pub mod workload;
pub mod writes;
