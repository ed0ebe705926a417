//! Who else wants this process's CPUs.

pub mod budget;
pub mod lease;
pub mod ledger;
pub mod limits;
pub mod start;
