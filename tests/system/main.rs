//! Tests of the built binary on real processes, sockets and terminals.
#![allow(clippy::unwrap_used)]

mod access;
mod calm;
mod churn;
mod compare;
mod counters;
mod crashes;
mod errors;
mod experiments;
mod fit;
mod gains;
mod gangs;
mod groups;
mod isolation;
mod jobs;
#[cfg(feature = "kubernetes")]
mod kubernetes;
mod layout;
#[path = "../support/manual.rs"]
mod manual;
mod metrics;
mod newcomer;
mod pausing;
mod priority;
mod protect;
mod released;
mod reload;
mod reports;
mod restart;
mod rules;
mod run;
#[path = "../support/sandbox.rs"]
mod sandbox;
mod scheduling;
mod slurm;
mod soak;
mod terminal;
mod turns;
mod vms;
mod wheel;
mod writes;
