//! Slurm: the hook that registers each task, and the agent that gives jobs their turns.

pub mod agent;
mod jobs;
pub mod task;
