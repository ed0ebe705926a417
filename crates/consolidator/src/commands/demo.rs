//! `demo`: has `compare` time a batch of built-in jobs.

use std::time::{Duration, Instant};

use api::base::{Format, print_report, proc_root, say};
use experiment::compare::{CompareArgs, Comparison, compare};
use serde::Serialize;

use super::workload;

const JOBS: usize = 3;
const JOB_ALONE: Duration = Duration::from_millis(400);
const TIME: Duration = Duration::from_secs(18);

#[derive(Serialize)]
struct Outcome {
    #[serde(flatten)]
    comparison: Comparison,
    jobs: usize,
    threads: usize,
    linux_s: Option<f64>,
    /// If false, the jobs were ended at `linux_s`, and `speedup` is a lower bound.
    linux_finished: bool,
    /// One job after another.
    serial_s: Option<f64>,
    /// Under `run --fit`.
    consolidated_s: Option<f64>,
    speedup: Option<f64>,
    speedup_over_serial: Option<f64>,
}

pub fn main(format: Format) -> anyhow::Result<u8> {
    let (cpus, capacity) = host::cpus(proc_root())?;
    let (began, mut steps, mut state) = (Instant::now(), 0, 1);
    while began.elapsed() < JOB_ALONE / 10 {
        (steps, state) = (steps + 10, std::hint::black_box(workload::step(state)));
    }
    let steps = (f64::from(steps) * capacity.0) as u64;
    say(format!(
        "These are {JOBS} jobs of about {JOB_ALONE:?}. Each has a thread for each CPU that it counts, and those wait for each other by spinning."
    ));
    let program = std::env::current_exe()?;
    let program = shlex::try_quote(&program.to_string_lossy())?.into_owned();
    let job = format!("{program} workload $(nproc) $(({steps} / $(nproc))) >/dev/null");
    let command = vec![job.into(); JOBS];
    let comparison =
        compare(&CompareArgs { batch: true, time: Some(TIME), command, ..Default::default() })?;
    let way = |name| comparison.ways.iter().find(|way| way.name == name);
    let [linux_s, serial_s, consolidated_s] =
        ["plain", "loop", "fit"].map(|name| way(name)?.seconds);
    let outcome = Outcome {
        jobs: JOBS,
        threads: cpus.len(),
        linux_s,
        linux_finished: way("plain").is_some_and(|way| way.cut_off == 0),
        serial_s,
        consolidated_s,
        speedup: linux_s.zip(consolidated_s).map(|(theirs, ours)| theirs / ours),
        speedup_over_serial: serial_s.zip(consolidated_s).map(|(theirs, ours)| theirs / ours),
        comparison,
    };
    print_report(format, &outcome, |outcome| outcome.comparison.text())?;
    Ok(outcome.comparison.exit_code())
}
