//! The commands, other than `run` and `daemon`.

pub mod calibrate;
pub mod control;
pub mod demo;
pub mod doctor;
pub mod exec;
pub mod manuals;
pub mod offline;
mod qemu;
pub mod reports;
pub mod slurm;
pub mod workload;
