//! The ways in for cluster managers.

#[cfg(feature = "kubernetes")]
pub mod kubernetes;
pub mod slurm;
mod turns;
