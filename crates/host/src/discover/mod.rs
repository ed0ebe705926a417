//! Finds the processes and cgroups that an operator names.

pub(crate) mod containers;
pub(crate) mod finder;
pub(crate) mod steps;
pub(crate) mod target;
