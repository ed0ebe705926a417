//! Who else wants this process's CPUs.

pub mod ledger;
pub mod limits;
pub mod start;
