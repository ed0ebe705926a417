//! The registered groups: takes them in, reads them, and applies plans to them.

pub(crate) mod admission;
pub(crate) mod busy;
pub(crate) mod cages;
pub(crate) mod enrolment;
pub(crate) mod gauge;
pub(crate) mod group;
pub(crate) mod handover;
pub(crate) mod offload;
pub(crate) mod refusal;
pub(crate) mod roster;
pub(crate) mod shares;
pub(crate) mod surroundings;
pub(crate) mod switch;
pub(crate) mod weighing;
