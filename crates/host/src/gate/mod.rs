//! The ways to pause processes. Each has a file, and [`pause::Pause`] is what they have in common.

pub(crate) mod foreign;
pub(crate) mod freezer;
pub(crate) mod gates;
pub(crate) mod leftovers;
mod notices;
pub(crate) mod pause;
pub(crate) mod priority;
pub(crate) mod salvage;
pub(crate) mod scope;
pub(crate) mod shim;
pub(crate) mod signal;
