//! Puts a task in its job's group. The agent does that for each task that it finds, and `slurm-task`, as Slurm's
//! TaskProlog, for the one that is about to start.

use std::collections::BTreeMap;

use anyhow::Context;
use api::base::{bad, runtime};
use api::client::Client;
use api::protocol::{Registration, Request};
use host::SlurmTask;

fn number(environment: &BTreeMap<String, String>, name: &str) -> Option<u32> {
    environment.get(name)?.parse().ok()
}

pub(super) fn register(client: &mut Client, task: &SlurmTask) -> anyhow::Result<()> {
    let number = |name| number(&task.environment, name);
    let registration = Registration {
        name: super::jobs::group_name(task.job),
        pids: vec![task.pid],
        // A job of several components may have one node in each.
        spans_nodes: number("SLURM_JOB_NUM_NODES") != Some(1) || number("SLURM_HET_SIZE") > Some(1),
        in_place: true,
        ..Registration::default()
    };
    client.ask::<Vec<String>>(Request::Register(registration)).map(drop)
}

pub fn main() -> anyhow::Result<()> {
    let text = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        Some((name.into_string().ok()?, value.into_string().ok()?))
    };
    let environment = std::env::vars_os().filter_map(text).collect();
    let ids = number(&environment, "SLURM_JOB_ID").zip(number(&environment, "SLURM_TASK_PID"));
    let (job, pid) = ids.ok_or_else(|| {
        bad("this is for Slurm's TaskProlog, which sets SLURM_JOB_ID and SLURM_TASK_PID")
    })?;
    // A daemon started from here would be part of the job, and would know of no other user's.
    let dir = runtime::system_dir().unwrap_or_else(runtime::dir);
    let mut client =
        Client::connect(&dir).with_context(|| format!("no daemon answers in {}", dir.display()))?;
    register(&mut client, &SlurmTask { pid: pid as i32, job, environment })
}
