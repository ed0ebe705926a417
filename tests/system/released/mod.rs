//! Files that released builds wrote still open whole, and their JSON keeps every field.

mod inputs;
mod reports;
mod results;
mod state;
mod support;
mod traces;
