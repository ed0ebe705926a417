//! `fit`, on real programs and real runtimes.

mod command;
mod harmless;
mod libraries;
mod support;
mod widths;
