//! The ways to pause processes: signals, the freezer and the shim.

pub(crate) mod foreign;
pub(crate) mod freezer;
pub(crate) mod gang;
pub(crate) mod gates;
pub(crate) mod leftovers;
mod notices;
pub(crate) mod salvage;
pub(crate) mod scope;
pub(crate) mod stops;
