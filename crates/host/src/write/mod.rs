//! The single changes that can be made to the machine. Whoever makes one logs it first.

pub(crate) mod affinity;
pub(crate) mod aside;
pub(crate) mod cgroupfs;
pub(crate) mod cookie;
pub(crate) mod leases;
pub(crate) mod masks;
pub(crate) mod ourselves;
pub(crate) mod settings;
pub(crate) mod signals;
pub(crate) mod throttle;
