//! Tests of the built binary on real processes, sockets and terminals.
#![allow(clippy::unwrap_used)]

mod crashes;
mod errors;
mod groups;
mod pausing;
mod run;
mod sandbox;
mod scheduling;
mod terminal;
