//! Finds gangs among running processes, and takes hold of them. A gang is the set of threads that may wait
//! for each other by spinning: one process, or the ranks of one launch.

pub(crate) mod activity;
pub(crate) mod capture;
pub(crate) mod caution;
pub(crate) mod found;
pub(crate) mod members;
pub(crate) mod route;
pub(crate) mod scan_scope;
pub(crate) mod scanner;
pub(crate) mod width;
