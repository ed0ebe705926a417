//! The functions that this library exports. Each does what the C library's does, and a little more.

mod affinity;
mod discover;
mod exec;
mod life;
mod symbols;
mod tool;
mod trampoline;
