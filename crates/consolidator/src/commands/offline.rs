//! `plan`, `replay` and `simulate`: the scheduler's logic, with no machine behind it.

use std::path::Path;

use api::base::{Format, bad, print_report, row, table};
use api::client::render;
use api::formats::trace;
use partitioner::Candidate;
use scheduler::Scheduler;
use scheduler::report::Phase;
use serde::Serialize;

use super::args::SimulateArgs;

#[derive(Serialize)]
struct Partitions {
    partitions: Vec<Candidate>,
}

pub fn plan(usage: &[f64], alpha: f64, format: Format) -> anyhow::Result<()> {
    let partitions = partitioner::enumerate(usage, alpha).map_err(bad)?;
    print_report(format, &Partitions { partitions }, |all| {
        let line = |candidate: &Candidate| {
            let slots = candidate.slots.iter();
            slots.map(|slot| format!("{:?} weight {:.2}", slot.groups, slot.weight)).collect()
        };
        table(all.partitions.iter().map(line))
    })
}

#[derive(Serialize)]
struct Decision {
    at_s: f64,
    phase: Phase,
    schedule: Vec<Vec<String>>,
}

#[derive(Serialize)]
struct Replay {
    events: u64,
    /// Each change of phase or schedule.
    decisions: Vec<Decision>,
    /// Whether every plan equals the recorded one.
    identical: bool,
    first_difference_line: Option<u64>,
}

pub fn replay(path: &Path, format: Format) -> anyhow::Result<()> {
    let (mut reader, header) = trace::Reader::open(path)?;
    let is_earlier = header.trace_version < trace::VERSION;
    let mut scheduler = Scheduler::new(header.settings, header.machine);
    let (mut events, mut decisions, mut difference) = (0, Vec::<Decision>::new(), None);
    while let Some(step) = reader.next_step()? {
        events += 1;
        if *scheduler.step(step.at, step.event) != step.plan {
            difference.get_or_insert(reader.line());
        }
        let scheduler::report::Status { phase, schedule, .. } = scheduler.status();
        if decisions.last().is_none_or(|last| (last.phase, &last.schedule) != (phase, &schedule)) {
            decisions.push(Decision { at_s: step.at.as_secs_f64(), phase, schedule });
        }
    }
    let replay = Replay {
        events,
        decisions,
        identical: difference.is_none(),
        first_difference_line: difference,
    };
    print_report(format, &replay, |replay| {
        let line = |made: &Decision| {
            row![format!("{:8.2} s", made.at_s), made.phase, render::schedule(&made.schedule)]
        };
        let verdict = match difference {
            None => "every plan equals the recorded one".into(),
            Some(line) if is_earlier => format!(
                "an earlier release recorded it, and from line {line} this one decides otherwise"
            ),
            Some(_) => "the plans differ".into(),
        };
        format!("{}\n{events} events; {verdict}", table(replay.decisions.iter().map(line)))
    })?;
    match difference.filter(|_| !is_earlier) {
        Some(line) => anyhow::bail!(
            "the plan first differs at line {line}: the trace was edited, or is from another release"
        ),
        None => Ok(()),
    }
}

pub fn simulate(args: &SimulateArgs) -> anyhow::Result<()> {
    let outcome = scheduler::simulator::benchmark(args.groups as usize, args.cpus, args.seed);
    print_report(args.format, &outcome, |outcome| {
        let part = |useful: types::Cpus| {
            format!(
                "{:.1} useful CPUs, {:.1}% of the optimum",
                useful.0,
                100.0 * useful.0 / outcome.optimum.0
            )
        };
        table([
            row![
                "simulated",
                format!(
                    "{} groups on {} CPUs; nothing here is a measurement",
                    args.groups, args.cpus
                )
            ],
            row![
                "optimum",
                format!("{:.1} useful CPUs ({})", outcome.optimum.0, outcome.optimum_by)
            ],
            row!["plain Linux", part(outcome.linux)],
            row!["found", part(outcome.found)],
            row!["trial rounds", outcome.trial_rounds],
        ])
    })
}
