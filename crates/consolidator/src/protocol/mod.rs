//! What a client and a daemon say to each other.

pub mod messages;
pub mod options;
pub mod rule;
pub mod source;
