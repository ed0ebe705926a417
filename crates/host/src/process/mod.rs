//! The single changes that can be made to a process. Whoever makes one logs it first.

pub(crate) mod affinity;
pub(crate) mod cookie;
pub(crate) mod masks;
pub(crate) mod ourselves;
pub(crate) mod signals;
