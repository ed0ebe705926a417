//! `fit`, on real programs and real runtimes.

mod answers;
mod asked;
mod command;
mod harmless;
mod libraries;
mod suites;
pub mod support;
mod unnoticed;
mod widths;
