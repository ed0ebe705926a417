//! Chooses who shares a slot, and for how long. Each planner has a file of its own.

pub(crate) mod appraisal;
pub(crate) mod exhaustive;
pub(crate) mod fairness;
pub(crate) mod fixed;
pub(crate) mod layout;
pub(crate) mod order;
pub(crate) mod partition;
pub(crate) mod planner;
pub(crate) mod proposer;
pub(crate) mod purse;
pub(crate) mod study;
pub(crate) mod survey;
pub(crate) mod trial;
pub(crate) mod urgency;
