//! What measuring has taught: how each slot runs, or would run.

pub(crate) mod forecast;
pub(crate) mod knowledge;
pub(crate) mod learning;
pub(crate) mod ledger;
pub(crate) mod outside;
