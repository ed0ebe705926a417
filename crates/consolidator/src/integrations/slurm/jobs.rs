//! Slurm's own lists: of the cluster's jobs, and of their processes on this node.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyhow::Context;
use scheduler::Turn;

use crate::integrations::turns;

/// Jobs that have ended are listed too, so that a node can tell what ran at a moment that has passed.
const STATES: &str = "--states=R,S,CG,CD,CA,F,TO,NF,PR,OOM";
const FIELDS: &str = "--Format=JobID:|,HetJobID:|,State:|,StartTime:|,EndTime:|,NodeList:|";
/// The whole cluster asks for about this many lists a second at most.
const LISTS_A_SECOND: usize = 8;
/// Slurm forgets a job 300 s after its end, and a list must reach back two periods.
const LONGEST_PERIOD: u64 = 128;

pub fn group_name(job: u32) -> String {
    format!("slurm:{job}")
}

pub fn job_of(group: &str) -> Option<u32> {
    group.strip_prefix("slurm:")?.parse().ok()
}

struct SlurmJob {
    /// The first component of a job that has several.
    whole: Option<u32>,
    /// In seconds since the Unix epoch, by the controller's clock.
    start: u64,
    end: Option<u64>,
    nodes: Vec<String>,
}

pub struct Listing(BTreeMap<u32, SlurmJob>);

fn output(program: &str, arguments: &[&str]) -> anyhow::Result<std::process::Output> {
    let run = Command::new(program).args(arguments).env("SLURM_TIME_FORMAT", "%s").output();
    run.with_context(|| format!("cannot run {program}"))
}

fn job(line: &str) -> Option<(u32, SlurmJob)> {
    let [id, whole, state, start, end, nodes, _] = line.split('|').collect::<Vec<_>>()[..] else {
        return None;
    };
    let end = if ["RUNNING", "SUSPENDED"].contains(&state) { None } else { end.parse().ok() };
    // One that was cancelled in the queue has no nodes, and may have no start.
    let nodes = if nodes.is_empty() { Vec::new() } else { hostlist_parser::parse(nodes).ok()? };
    let start = start.parse().unwrap_or(u64::MAX);
    Some((id.parse().ok()?, SlurmJob { whole: whole.parse().ok(), start, end, nodes }))
}

impl Listing {
    /// It makes one request of the controller.
    pub fn fetch() -> anyhow::Result<Self> {
        let listed = output("squeue", &["--noheader", "--all", STATES, FIELDS])?;
        anyhow::ensure!(
            listed.status.success(),
            "squeue failed: {}",
            String::from_utf8_lossy(&listed.stderr).trim()
        );
        Self::parse(&String::from_utf8_lossy(&listed.stdout))
    }

    fn parse(text: &str) -> anyhow::Result<Self> {
        let read =
            |line| job(line).with_context(|| format!("cannot read squeue's line {line:.200}"));
        text.lines().map(read).collect::<anyhow::Result<_>>().map(Self)
    }

    /// `None` if the job is not listed.
    pub fn spans_nodes(&self, job: u32) -> Option<bool> {
        self.0.get(&job).map(|job| job.nodes.len() > 1 || job.whole.is_some())
    }

    /// The seconds between a node's requests. It grows with the nodes that may ask, by doubling.
    pub fn period(&self) -> u64 {
        let wide = self.0.values().filter(|job| job.nodes.len() > 1 && job.end.is_none());
        let nodes: BTreeSet<&String> = wide.flat_map(|job| &job.nodes).collect();
        (nodes.len().div_ceil(LISTS_A_SECOND).next_power_of_two() as u64).min(LONGEST_PERIOD)
    }

    /// The turns of the jobs that were running as this second began. Any later list gives the same.
    pub fn turns(&self, second: u64) -> BTreeMap<u32, Option<Turn>> {
        let running = self
            .0
            .iter()
            .filter(|(_, job)| job.start < second && job.end.is_none_or(|end| end >= second));
        let mut wholes: BTreeMap<u32, Vec<&str>> = BTreeMap::new();
        for (id, job) in running.clone() {
            wholes
                .entry(job.whole.unwrap_or(*id))
                .or_default()
                .extend(job.nodes.iter().map(|node| &**node));
        }
        let turns = turns::assign(&wholes);
        running
            .filter_map(|(id, job)| Some((*id, *turns.get(&job.whole.unwrap_or(*id))?)))
            .collect()
    }
}

/// Each job's processes on this node. It asks only the node's own step daemons.
pub fn processes() -> anyhow::Result<BTreeMap<u32, Vec<i32>>> {
    // It fails if there is no job.
    let listed = output("scontrol", &["listpids"])?;
    let mut jobs: BTreeMap<u32, Vec<i32>> = BTreeMap::new();
    for line in String::from_utf8_lossy(&listed.stdout).lines() {
        // Only tasks have a local id. Their descendants come with them.
        if let [pid, job, _step, task, _] = line.split_whitespace().collect::<Vec<_>>()[..]
            && let (Ok(pid @ 1..), Ok(job), Ok(_)) = (pid.parse(), job.parse(), task.parse::<u32>())
        {
            jobs.entry(job).or_default().push(pid);
        }
    }
    Ok(jobs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_taken_at_different_times_give_the_same_turns() {
        let both = "7|7|RUNNING|90|NONE|n01|\n8|7|RUNNING|90|NONE|n03|\n";
        let early = format!("{both}5|N/A|RUNNING|80|NONE|n[01-02]|\n6|N/A|CANCELLED|N/A|70||");
        let late =
            format!("5|N/A|COMPLETED|80|101|n[01-02]|\n{both}9|N/A|RUNNING|100|900|n[01-03]|");
        let [early, late] = [early, late].map(|text| Listing::parse(&text).unwrap());
        let expected = [(5, Turn::new(1, 2)), (7, Turn::new(2, 2)), (8, Turn::new(2, 2))];
        assert_eq!([early.turns(100), late.turns(100)], [expected.into(), expected.into()]);
        assert_eq!(late.turns(102).into_keys().collect::<Vec<_>>(), [7, 8, 9]);
        assert!(Listing::parse("5|RUNNING").is_err());
    }

    #[test]
    fn a_larger_cluster_asks_no_more_often() {
        let period = |nodes| {
            Listing::parse(&format!("1|N/A|RUNNING|1|NONE|n[1-{nodes}]|")).unwrap().period()
        };
        assert_eq!([2, 8, 100, 1000].map(period), [1, 1, 16, 128]);
    }
}
