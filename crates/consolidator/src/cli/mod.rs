//! The command line as a whole.

pub mod command;
pub mod dispatch;
pub mod manuals;
