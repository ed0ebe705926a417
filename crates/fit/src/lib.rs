//! How many threads a fitted process gets, and the records through which such processes meet.
//!
//! The command tells the preloaded library its [`settings::Mode`] and its [`budget::Budget`], through the
//! environment. Each busy process writes a [`ledger::LoadEntry`], reads those of its peers, and works out its own
//! [`share`] from them. A daemon may add a [`lease::Lease`], which says how to wait. Each new width is a
//! [`width_log::Change`], for `fit -v` and `status`. [`pools`] lists the runtimes that a variable sizes.
//!
//! It is no stable interface. It has no clock, file or heap, since the library runs inside other people's programs.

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
pub mod width_log;
