//! Protects groups from each other, with cores, caps and cache ways.

pub(crate) mod allocator;
pub(crate) mod blame;
pub(crate) mod calm;
pub(crate) mod detector;
pub(crate) mod exposure;
pub(crate) mod offload;
pub(crate) mod placement;
pub(crate) mod policies;
pub(crate) mod shuffle;
pub(crate) mod slo;
pub(crate) mod spread;
