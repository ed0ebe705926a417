//! How the outside reaches the daemon: the socket, metrics, signals and systemd.

pub mod access;
pub mod exporter;
pub mod home;
pub mod metrics;
pub mod service;
pub mod signals;
pub mod socket;
