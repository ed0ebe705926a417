//! The arithmetic of which groups should share a time slot.
//!
//! [`score`] rates a partition from the [`SlotTerms`] of its slots. [`enumerate`] lists the [`Candidate`]s of
//! the thesis's method. For slots that have never run, a [`Model`] is fitted to those that have, and gives a
//! [`Predictor`]. An [`Optimizer`] looks for the cheapest partition by such costs.
//!
//! It is pure: no clock, no files, and no randomness that is not seeded.
#![forbid(unsafe_code)]

mod enumerate;
mod model;
mod score;
mod search;
mod sorter;

pub use enumerate::{Candidate, EXHAUSTIVE_LIMIT, EnumerateError, WeightedSlot, enumerate};
pub use model::{Model, Predictor};
pub use score::{Member, SlotTerms, score};
pub use search::Optimizer;
