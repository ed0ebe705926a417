//! The functions that this library exports. Each does what the C library's does, and a little more.

mod affinity;
mod attach;
mod counts;
mod discover;
mod exec;
mod first_use;
mod inherit;
mod life;
mod lightgbm;
mod portable;
mod ranks;
mod sandbox;
mod symbols;
mod tool;
mod torch;
mod trampoline;
mod variables;
