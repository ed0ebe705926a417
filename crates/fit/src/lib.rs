//! How many threads a fitted process gets, and the records through which such processes meet.
//!
//! The preloaded library and the `fit` command share this crate, and it is no stable interface. It
//! has no clock, file or heap, since the library runs inside other people's programs.

#![cfg_attr(not(test), no_std)]

pub mod asked;
pub mod budget;
pub mod calls;
pub mod kernel;
pub mod lease;
pub mod ledger;
pub mod outside;
pub mod pools;
pub mod seccomp;
pub mod settings;
pub mod share;
pub mod story;
