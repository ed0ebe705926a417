//! How the outside reaches the daemon: the socket, the answers to its requests, and the metrics.

pub mod access;
pub mod exporter;
pub mod metrics;
pub mod requests;
pub mod socket;
pub mod status;
