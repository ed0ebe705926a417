//! Which processes belong together, and which daemon holds them.

pub(crate) mod deed;
pub(crate) mod family;
pub(crate) mod forks;
