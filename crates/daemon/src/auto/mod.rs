//! Finds gangs among running processes, and makes groups of them for as long as they contend.

pub mod gangs;
pub mod report;
pub mod scan;
pub mod subscriptions;
