//! Slurm's list of the cluster's jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use anyhow::Context;
use scheduler::Turn;

use super::hostlist;
use crate::integrations::turns;

/// Jobs that have ended are listed too, so that a node can tell what ran at a moment that has passed.
/// A job that has a flag, such as CONFIGURING, is chosen only by that flag.
const STATES: &str = "--states=R,S,CF,SI,RS,ST,CG,SO,CD,CA,F,TO,NF,PR,OOM,DL,BF";
/// How the states of jobs that have not ended are printed.
const LIVE: [&str; 6] = ["RUNNING", "SUSPENDED", "CONFIGURING", "SIGNALING", "RESIZING", "STOPPED"];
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

#[derive(Clone)]
struct SlurmJob {
    /// The first component of a job that has several.
    whole: Option<u32>,
    /// In seconds since the Unix epoch, by the controller's clock.
    start: u64,
    end: Option<u64>,
    nodes: Vec<String>,
}

#[derive(Default)]
pub struct Listing {
    jobs: BTreeMap<u32, SlurmJob>,
    /// The lines that could not be read. Their jobs get no turn.
    pub unread: Vec<String>,
}

fn job(line: &str) -> Option<(u32, SlurmJob)> {
    let [id, whole, state, start, end, nodes, _] = line.split('|').collect::<Vec<_>>()[..] else {
        return None;
    };
    let end = if LIVE.contains(&state) { None } else { Some(end.parse().unwrap_or(0)) };
    // One that was cancelled in the queue has no nodes, and may have no start.
    let nodes = hostlist::expand(nodes)?;
    let start = start.parse().unwrap_or(u64::MAX);
    Some((id.parse().ok()?, SlurmJob { whole: whole.parse().ok(), start, end, nodes }))
}

impl Listing {
    /// It makes one request of the controller.
    pub fn fetch() -> anyhow::Result<Self> {
        let mut squeue = Command::new("squeue");
        squeue.args(["--noheader", "--all", STATES, FIELDS]).env("SLURM_TIME_FORMAT", "%s");
        let listed = squeue.output().context("cannot run squeue")?;
        anyhow::ensure!(
            listed.status.success(),
            "squeue failed: {}",
            String::from_utf8_lossy(&listed.stderr).trim()
        );
        Ok(Self::parse(&String::from_utf8_lossy(&listed.stdout)))
    }

    fn parse(text: &str) -> Self {
        let mut listing = Self::default();
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            match job(line) {
                Some((id, job)) => drop(listing.jobs.insert(id, job)),
                None => listing.unread.push(format!("cannot read squeue's line {line:.200}")),
            }
        }
        listing
    }

    /// Fills in from the list before, which a node that asked sooner may still be going by. A job that is
    /// completing lists only the nodes that remain. One that has been requeued is gone, and is taken to
    /// have run until `now`.
    pub fn recall(&mut self, before: &Self, now: u64) {
        for (id, old) in &before.jobs {
            match self.jobs.get_mut(id) {
                Some(job) if job.end.is_some() && job.start == old.start => {
                    job.nodes.clone_from(&old.nodes);
                }
                Some(job) if job.end.is_none() => {}
                _ if old.end.is_some() => {}
                _ => drop(self.jobs.insert(*id, SlurmJob { end: Some(now), ..old.clone() })),
            }
        }
    }

    /// Whether it runs on one node, and in one piece.
    pub fn is_local(&self, job: u32) -> bool {
        let is_local = |job: &SlurmJob| job.nodes.len() == 1 && job.whole.is_none();
        self.jobs.get(&job).is_some_and(|job| job.end.is_none() && is_local(job))
    }

    /// The seconds between a node's requests. It grows with the nodes that may ask, by doubling.
    pub fn period(&self) -> u64 {
        let wide = self.jobs.values().filter(|job| job.nodes.len() > 1 && job.end.is_none());
        let nodes: BTreeSet<&String> = wide.flat_map(|job| &job.nodes).collect();
        (nodes.len().div_ceil(LISTS_A_SECOND).next_power_of_two() as u64).min(LONGEST_PERIOD)
    }

    /// The turns of the jobs that were running as this second began.
    pub fn turns(&self, second: u64) -> BTreeMap<u32, Option<Turn>> {
        let running = self
            .jobs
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_taken_at_different_times_give_the_same_turns() {
        let both = "7|7|RUNNING|90|NONE|n01|\n8|7|RUNNING|90|NONE|n03|\n";
        let early = format!("{both}5|N/A|RUNNING|80|NONE|n[01-02]|\n6|N/A|CANCELLED|N/A|70||");
        let late =
            format!("5|N/A|COMPLETED|80|101|n[01-02]|\n{both}9|N/A|RUNNING|100|900|n[01-03]|");
        let [early, late] = [early, late].map(|text| Listing::parse(&text));
        let expected = [(5, Turn::new(1, 2)), (7, Turn::new(2, 2)), (8, Turn::new(2, 2))];
        assert_eq!([early.turns(100), late.turns(100)], [expected.into(), expected.into()]);
        assert_eq!(late.turns(102).into_keys().collect::<Vec<_>>(), [7, 8, 9]);
    }

    #[test]
    fn a_job_that_completes_or_is_requeued_keeps_its_turn_for_the_moments_before() {
        let other = "9|N/A|CONFIGURING|90|900|n[2-3]|\n";
        let early = Listing::parse(&format!("{other}5|N/A|SIGNALING|80|900|n[1-2]|"));
        assert_eq!(early.turns(100), [(5, Turn::new(1, 2)), (9, Turn::new(2, 2))].into());
        for line in ["5|N/A|COMPLETING|80|101|n1|", "5|N/A|COMPLETING|101|N/A|n1|", ""] {
            let mut late = Listing::parse(&format!("{other}{line}"));
            late.recall(&early, 101);
            assert_eq!(late.turns(100), early.turns(100), "{line}");
            assert_eq!(late.turns(102), [(9, Turn::new(1, 1))].into(), "{line}");
            assert!(!late.is_local(5));
        }
    }

    #[test]
    fn a_line_that_cannot_be_read_costs_only_its_own_job_a_turn() {
        let listing = Listing::parse(
            "5|RUNNING\n6|N/A|RUNNING|1|NONE|n[2-1]|\n7|N/A|RUNNING|1|NONE|a_[1-2]|",
        );
        assert_eq!((listing.unread.len(), listing.turns(9)), (2, [(7, Turn::new(1, 1))].into()));
    }

    #[test]
    fn a_larger_cluster_asks_no_more_often() {
        let period =
            |nodes| Listing::parse(&format!("1|N/A|RUNNING|1|NONE|n[1-{nodes}]|")).period();
        assert_eq!([2, 8, 100, 1000].map(period), [1, 1, 16, 128]);
    }
}
