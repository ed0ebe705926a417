//! Slurm: the agent that makes groups of a node's jobs and gives them their turns, and the hook that can
//! register a task sooner.

pub mod agent;
mod hostlist;
mod jobs;
pub mod task;
