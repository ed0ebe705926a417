//! What every command needs: input, output, signals and paths.

pub mod any_path;
pub mod inherited;
pub mod input;
pub mod mitigation;
pub mod output;
pub mod paths;
pub mod runtime;
pub mod signals;
pub mod sink;
