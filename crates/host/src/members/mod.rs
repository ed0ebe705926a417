//! Which processes belong together, and which daemon holds them.

pub(crate) mod family;
pub(crate) mod forks;
pub(crate) mod ownership;
