//! Ordinary inputs that could harm a job or lose its result, and `run` as the runner of a sweep.

mod neighbours;
mod output;
mod queues;
mod resume;
mod room;
mod stops;
mod streams;
mod support;
mod sweeps;
mod syntax;
mod trees;
mod urgent;
mod values;
mod wrappers;
