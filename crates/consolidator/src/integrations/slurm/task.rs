//! `slurm-task`: Slurm's TaskProlog. It puts the task that is about to start in its job's group.

use anyhow::Context;
use api::base::{bad, runtime};
use api::client::Client;
use api::protocol::{Registration, Request};

fn number(variable: &str) -> Option<u32> {
    std::env::var(variable).ok()?.parse().ok()
}

pub fn main() -> anyhow::Result<()> {
    let (job, pid) = number("SLURM_JOB_ID").zip(number("SLURM_TASK_PID")).ok_or_else(|| {
        bad("this is for Slurm's TaskProlog, which sets SLURM_JOB_ID and SLURM_TASK_PID")
    })?;
    let registration = Registration {
        name: super::jobs::group_name(job),
        pids: vec![pid as i32],
        // A job of several components may have one node in each.
        spans_nodes: number("SLURM_JOB_NUM_NODES") != Some(1) || number("SLURM_HET_SIZE") > Some(1),
        in_place: true,
        ..Registration::default()
    };
    // A daemon started from here would be part of the job, and would know of no other user's.
    let dir = runtime::system_dir().unwrap_or_else(runtime::dir);
    let mut client =
        Client::connect(&dir).with_context(|| format!("no daemon answers in {}", dir.display()))?;
    client.ask::<Vec<String>>(Request::Register(registration)).map(drop)
}
