//! What every command needs: input, output, signals and paths.

pub mod any_path;
mod input;
pub mod mitigation;
mod output;
mod paths;
pub mod runtime;
pub mod signals;
pub mod sink;

pub use input::*;
pub use output::*;
pub use paths::*;
