//! Which groups should share a time slot? This crate holds the arithmetic: the thesis's
//! enumeration, the score, a model of interference, and a search over its predictions.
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
pub use search::Search;
pub use types::{CpuListError, CpuSet, Cpus, GroupId, Joules, Speed, Watts};
