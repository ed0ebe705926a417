//! `demo`: times the same built-in jobs under plain Linux, one after another, and consolidated.

use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use api::base::{Format, ourselves, print_report, proc_root, row, say, table};
use api::client::render;
use api::config::flags::DaemonOptions;
use api::protocol::Report;
use launch::batch;
use launch::fitting::args::Fitting;
use launch::jobs::args::RunArgs;
use serde::Serialize;

use super::workload;

const JOBS: usize = 2;
const JOB_ALONE: Duration = Duration::from_secs(3);
/// Plain Linux can be slower without bound, and the demo should be over within a minute.
const LONGEST_BASELINE: Duration = Duration::from_secs(35);

#[derive(Serialize)]
struct Outcome {
    jobs: usize,
    threads: usize,
    linux_s: f64,
    /// If false, the jobs were stopped at `linux_s`, and `speedup` is a lower bound.
    linux_finished: bool,
    /// One job after another.
    serial_s: f64,
    consolidated_s: f64,
    speedup: f64,
    speedup_over_serial: f64,
    status: Option<Report>,
}

/// Seconds until this many jobs, started at once, have all ended, and whether they did within the limit.
fn under_linux(jobs: usize, arguments: &[String]) -> anyhow::Result<(f64, bool)> {
    let began = Instant::now();
    let start = |_| ourselves("workload").args(arguments).stdout(Stdio::null()).spawn();
    let mut children: Vec<Child> = (0..jobs).map(start).collect::<Result<_, _>>()?;
    let mut finished = true;
    for child in &children {
        let left = LONGEST_BASELINE.saturating_sub(began.elapsed());
        finished &= host::Process::open(child.id() as i32)?.ends_within(left);
    }
    let seconds = began.elapsed().as_secs_f64();
    for child in &mut children {
        child.kill()?;
        anyhow::ensure!(child.wait()?.success() || !finished, "a built-in job failed");
    }
    Ok((seconds, finished))
}

pub fn main(format: Format) -> anyhow::Result<()> {
    let threads = host::cpus(proc_root())?.1.0.ceil() as usize;
    let (began, mut steps, mut state) = (Instant::now(), 0, 1);
    while began.elapsed() < JOB_ALONE / 20 {
        (steps, state) = (steps + 20, std::hint::black_box(workload::step(state)));
    }
    let arguments = [threads.to_string(), steps.to_string()];
    say(format!(
        "{JOBS} jobs of {threads} threads that meet at barriers, about {JOB_ALONE:?} each alone."
    ));
    say("Running them under plain Linux...");
    let (linux_s, linux_finished) = under_linux(JOBS, &arguments)?;

    say("Running them one after another...");
    let serial_s: f64 =
        (0..JOBS).map(|_| Ok(under_linux(1, &arguments)?.0)).sum::<anyhow::Result<_>>()?;

    say("Running them consolidated...");
    let command = format!(
        "exec /proc/{}/exe workload {} >/dev/null",
        std::process::id(),
        arguments.join(" ")
    );
    // The demo has a daemon of its own, which learns from nothing.
    let daemon = DaemonOptions { no_memory: true, ..DaemonOptions::default() };
    let summary = batch::execute(&RunArgs {
        commands: vec![command.into(); JOBS],
        shell: Some("/bin/sh".into()),
        daemon,
        fitting: Fitting { fit: false, no_fit: true, no_calm: false },
        ..RunArgs::default()
    })?;
    anyhow::ensure!(summary.exit_code() == 0, "the built-in jobs did not finish");
    let consolidated_s = summary.wall.as_secs_f64();
    let (speedup, speedup_over_serial) = (linux_s / consolidated_s, serial_s / consolidated_s);
    let status = summary.report().cloned();
    let outcome = Outcome {
        jobs: JOBS,
        threads,
        linux_s,
        linux_finished,
        serial_s,
        consolidated_s,
        speedup,
        speedup_over_serial,
        status,
    };
    print_report(format, &outcome, |outcome| {
        let over = if linux_finished { "" } else { "over " };
        let schedule = outcome
            .status
            .iter()
            .map(|report| row!["schedule", render::schedule(&report.status.schedule)]);
        let times = [
            row!["plain Linux", format!("{over}{linux_s:.1} s")],
            row!["one after another", format!("{serial_s:.1} s")],
            row!["consolidated", format!("{consolidated_s:.1} s")],
            row![
                "speed-up",
                format!(
                    "{over}{speedup:.2}x over plain Linux, {speedup_over_serial:.2}x over one after another"
                )
            ],
        ];
        table(times.into_iter().chain(schedule))
    })
}
