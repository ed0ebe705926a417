//! What measuring has taught: how each slot runs, or would run, and what the groups have got done.

pub(crate) mod account;
pub(crate) mod average;
pub(crate) mod counterfactual;
pub(crate) mod forecast;
pub(crate) mod gangs;
pub(crate) mod knowledge;
pub(crate) mod learning;
pub(crate) mod ledger;
pub(crate) mod lessons;
pub(crate) mod outside;
