//! A client's side: the connection, and reports as text.

pub mod connection;
pub mod render;
pub mod watcher;
