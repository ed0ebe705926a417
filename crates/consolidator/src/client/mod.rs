//! A client's side: the connection, and reports as text.

pub mod connection;
pub mod details;
pub mod membership;
pub mod render;
pub mod rivals;
pub mod watcher;
