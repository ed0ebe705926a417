//! Holds processes to CPUs, caps, cache ways and core-scheduling cookies.

pub(crate) mod cookies;
pub(crate) mod fence;
pub(crate) mod limits;
pub(crate) mod resctrl;
pub(crate) mod weights;
