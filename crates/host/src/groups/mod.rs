//! The registered groups: who is in each, and what each has done.

pub(crate) mod busy;
pub(crate) mod group;
pub(crate) mod meter;
pub(crate) mod offload;
pub mod readings;
pub(crate) mod table;
