//! Tests that need systemd, pure cgroup v2 and a machine of their own. `tests/guest/run` boots one.
#![allow(clippy::unwrap_used)]

mod auto;
#[path = "../../benches/hooks.rs"]
mod bench;
mod clocks;
mod containers;
mod faults;
mod fit;
mod hypervisor;
mod kubelet;
mod large;
mod logins;
mod machine;
mod managers;
#[path = "../support/manual.rs"]
mod manual;
mod priority;
mod release;
#[allow(dead_code, unused_imports)]
#[path = "../support/sandbox.rs"]
mod sandbox;
mod sanitiser;
mod servers;
mod service;
mod shim;
mod slurm;
mod stores;
mod units;
mod vhost;
mod wide;
