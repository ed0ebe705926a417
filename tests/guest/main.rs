//! Tests that need systemd, pure cgroup v2 and a machine of their own. `tests/guest/run` boots one.
#![allow(clippy::unwrap_used)]

mod containers;
mod faults;
mod machine;
#[allow(dead_code)]
#[path = "../sandbox.rs"]
mod sandbox;
mod service;
mod units;
