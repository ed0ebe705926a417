//! `fit`, on real programs and real runtimes.

mod answers;
mod asked;
mod budget;
mod command;
mod harmless;
mod libraries;
mod runtimes;
mod suites;
pub mod support;
mod unnoticed;
mod widths;
