//! Experiments: runs workloads under several strategies, keeps each result, and reports on them.
//!
//! An `Experiment` is read from a `file`, and the `agenda` lays it out as interleaved trials. The `TrialRunner`
//! runs each trial: it starts each workload under a [`warden`], on the host or in a guest, puts them under the
//! trial's strategy, and times them. Each `Outcome` is stored at once in the `results` directory, so a run can
//! be resumed. [`report`] turns the stored outcomes into figures with intervals, plots and a page.
//! [`compare`] is an experiment with no file, which chooses its next trial by the times so far.
#![allow(missing_docs, reason = "only this workspace uses it, and plain names need no comment")]

mod agenda;
mod check;
pub mod command;
pub mod compare;
mod file;
mod machine;
mod qemu;
pub mod report;
mod results;
mod runner;
mod subject;
pub mod warden;
