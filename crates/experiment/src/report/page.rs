//! The report as one HTML page, with no script and nothing to fetch. `maud` escapes all text.

use std::collections::BTreeSet;

use api::base::row;
use api::client::render;
use api::client::watcher::Seen;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use scheduler::report::Matrix;

use super::analysis::{MixFigures, Row};
use super::figures::{Figure, Names};
use super::stats::Interval;
use super::verdict;
use crate::check::differences;
use crate::machine::Machine;
use crate::results::{Outcome, Results};

const STYLE: &str = "
body { font: 15px/1.45 system-ui, sans-serif; color: #1a1a1a; background: #fff; max-width: 1160px; margin: 2em auto; padding: 0 1em }
h2 { border-top: 1px solid #ccc; padding-top: .8em; margin-top: 1.6em }
table { border-collapse: collapse; margin: .8em 0; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2em .8em; border-bottom: 1px solid #e4e4e4; vertical-align: top }
figure { display: inline-block; margin: .4em .4em .4em 0; vertical-align: top; max-width: 100% }
svg { max-width: 100%; height: auto }
.timeline { overflow-x: auto } .timeline svg { min-width: 800px }
h1, h2, p { overflow-wrap: anywhere } .verdict { font-size: 1.2em; font-weight: 600 } .figures td { white-space: nowrap }
summary { cursor: pointer; margin: .4em 0 }
.note { color: #555 } .failed { color: #b3261e } .heat td { text-align: center }";

pub fn document(title: &str, body: &Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(STYLE)) }
            }
            body { h1 { (title) } (body) }
        }
    };
    page.into_string()
}

/// The first row is the heading.
pub fn table(rows: &[Vec<String>]) -> Markup {
    html! {
        table {
            @for (at, row) in rows.iter().enumerate() {
                tr { @for cell in row { @if at == 0 { th { (cell) } } @else { td { (cell) } } } }
            }
        }
    }
}

pub fn plots(figures: &[Figure]) -> Markup {
    // `plotters` has escaped the text in them.
    html! { div { @for figure in figures { figure.(figure.name) { (PreEscaped(&figure.svg)) } } } }
}

fn heat_map(matrix: &Matrix, names: &Names) -> Markup {
    // White is for no harm. The full colour is for the worst cell, or for four times slower if that is more.
    let cells = matrix.cells.iter().flatten().chain(&matrix.together).flatten();
    let worst = cells.map(|cell| cell.slowdown).fold(4.0, f64::max);
    let shade = |slowdown: f64| {
        format!("background: rgba(213, 94, 0, {:.2})", 0.85 * slowdown.log(worst).max(0.0))
    };
    let shown = || matrix.groups.iter().enumerate().filter(|(_, group)| names.has(group));
    html! {
        h3 { "Interference" }
        p.note { "How many times slower each row runs beside each column, by the daemon's meter. ~ marks a prediction, and > a job that all but stopped. The shades are on a log scale." }
        table.heat {
            tr { th {} @for (_, group) in shown() { th { (names.number(group)) } } th { "all" } }
            @for (row, group) in shown() {
                tr {
                    th { (names.label(group)) }
                    @for cell in shown().map(|(at, _)| matrix.cells.get(row)?.get(at)).chain([matrix.together.get(row)]) {
                        @if let Some(Some(cell)) = cell {
                            td style=(shade(cell.slowdown)) { (render::slowdown(cell)) }
                        } @else { td { "-" } }
                    }
                }
            }
        }
    }
}

/// What the daemon decided in one run, and knew.
pub fn decision(seen: &Seen, names: &Names) -> Markup {
    let status = &seen.status.status;
    let per = if seen.status.energy_source.is_some() {
        "joule"
    } else {
        "second, as energy cannot be read"
    };
    html! {
        h3 { "The daemon's decision" }
        p {
            (names.partition(&status.schedule)) ": " (status.reason) ". "
            @if let Some(gain) = render::gain(&seen.status) { "Gain: " (gain) ". " }
            "The score is useful work per " (per) ", by the " (status.meter) " meter."
        }
        @for note in &status.notes { p.note { (note) } }
        @if seen.matrix.cells.iter().flatten().any(Option::is_some) { (heat_map(&seen.matrix, names)) }
    }
}

fn members(mix: &MixFigures) -> Vec<Vec<String>> {
    let figure = |value: Option<_>| {
        value.map_or("-".into(), |value: super::stats::Interval| value.to_string())
    };
    let lines = |row: &Row| {
        let each = row.workloads.iter().enumerate().map(|(at, member)| {
            let [own, speed, metered] =
                [member.throughput, member.speed, member.metered_speed].map(figure);
            row![row.label(), format!("{} {}", at + 1, member.workload), own, speed, metered]
        });
        each.collect::<Vec<_>>()
    };
    let heading = row!["", "workload", "throughput", "true speed", "speed by the meter"];
    [heading].into_iter().chain(mix.rows.iter().flat_map(lines)).collect()
}

/// The only mix of a report has the report's verdict, and `among_others` its own.
pub fn mix(
    mix: &MixFigures,
    among_others: bool,
    figures: &[Figure],
    seen: Option<(&Seen, &Names)>,
) -> Markup {
    let strategies: Vec<&Row> = mix.rows.iter().filter(|row| row.is_strategy()).collect();
    let partitions: Vec<&Row> = mix.rows.iter().filter(|row| row.partition.is_some()).collect();
    let (others, timeline) =
        figures.split_at(figures.partition_point(|figure| figure.name != "timeline"));
    html! {
        h2 { (mix.name) }
        @if among_others { p { (verdict::of_mix(mix)) } }
        p { @for (at, name) in mix.workloads.iter().enumerate() { @if at > 0 { ", " } b { (at + 1) } " " (name) } }
        @if !strategies.is_empty() { div.figures { (table(&strategy_table(&strategies, &mix.baseline))) } }
        @if let Some(basis) = verdict::basis(mix) { p.note { (basis) } }
        (plots(others))
        @if !partitions.is_empty() {
            details { summary { "Every partition" } (table(&strategy_table(&partitions, &mix.baseline))) }
        }
        details { summary { "Every workload" } (table(&members(mix))) }
        @if let Some((seen, names)) = seen { (decision(seen, names)) }
        (plots(timeline))
    }
}

pub fn machine(machine: &Machine) -> Markup {
    html! {
        table { @for (what, fact) in machine.facts() { tr { th { (what) } td { (fact) } } } }
        details {
            summary { "The host's mitigations" }
            table { @for (name, state) in &machine.mitigations { tr { th { (name) } td { (state) } } } }
        }
    }
}

fn throttling(outcomes: &[&Outcome]) -> String {
    let thermal = outcomes.iter().filter_map(|o| o.throttling.thermal_events).reduce(|a, b| a + b);
    let stolen = |o: &&Outcome| {
        Some(o.throttling.stolen_ms? as f64 / 10.0 / o.wall_s / o.machine.cpus as f64)
    };
    let stolen = outcomes.iter().filter_map(stolen).reduce(f64::max);
    format!(
        "Thermal throttling: {}. Time stolen by a hypervisor: {}.",
        thermal.map_or("not reported by this kernel".into(), |events| format!("{events} events")),
        stolen.map_or("unknown".into(), |most| format!("at most {most:.1}% of a trial"))
    )
}

/// What comes before the mixes: how to read them, and what went wrong.
pub fn preface(results: &Results) -> Markup {
    let all = || results.outcomes.values();
    let failed: Vec<(&Outcome, &String)> =
        all().filter_map(|o| Some((o, o.failure.as_ref()?))).collect();
    let hypervisors: BTreeSet<&String> =
        all().filter_map(|o| o.machine.hypervisor.as_ref()).collect();
    let stalls = || all().flat_map(|o| o.stalls().map(move |(job, line)| (o, job, line)));
    html! {
        p { (results.experiment.about) }
        p {
            (all().count() - failed.len()) " trials ended well. "
            @for hypervisor in &hypervisors { "Guests ran on " (hypervisor) ". " }
            @if !hypervisors.is_empty() && stalls().count() == 0 { "No guest reported a stall or a lock-up. " }
            @if all().all(|o| o.joules.is_none()) { "Energy could not be read, so scores are per second and there are no joules." }
        }
        p.note {
            "± is a 95% confidence interval over rounds; a figure without it is from one round. "
            "True throughput is the part of the machine that the work done would have taken alone, by the workloads' own counts or times. "
            "Isolation is the mean speed: against running alone (performance), or against having no misbehaving neighbour (fault). "
            "In a partition, / parts slots that take turns."
        }
        @for (outcome, cause) in failed { p.failed { (outcome.trial.id) " (" (outcome.trial.mix) ", " (outcome.trial.strategy) ") failed: " (cause) } }
        @for (outcome, job, line) in stalls() { p.failed { (outcome.trial.id) ", " (job.workload) ": " (line) } }
    }
}

/// What comes after them: where they ran, and how that differs from the paper.
pub fn conditions(results: &Results) -> Markup {
    let ended: Vec<&Outcome> = results.outcomes.values().filter(|o| o.failure.is_none()).collect();
    let mut machines: Vec<&Machine> = Vec::new();
    for outcome in results.outcomes.values() {
        if !machines.contains(&&outcome.machine) {
            machines.push(&outcome.machine);
        }
    }
    let guests =
        ended.iter().flat_map(|o| o.jobs.iter().map(|job| (&o.trial.strategy, &job.mitigations)));
    let guests: BTreeSet<_> = guests.filter(|(_, said)| !said.is_empty()).collect();
    let names: BTreeSet<&String> = guests.iter().flat_map(|(_, said)| said.keys()).collect();
    let differ = |name: &&String| {
        guests.iter().map(|(_, said)| said.get(*name)).collect::<BTreeSet<_>>().len() > 1
    };
    let names: Vec<&String> = names.into_iter().filter(differ).collect();
    html! {
        h2 { "Conditions" }
        @if machines.len() > 1 { p.failed { "The machine or its settings changed between trials." } }
        @for each in &machines { (machine(each)) }
        p { (throttling(&ended)) }
        @if !names.is_empty() {
            h3 { "Where the guests' mitigations differed" }
            table {
                tr { th {} @for (strategy, _) in &guests { th { (strategy) } } }
                @for name in names { tr { th { (name) } @for (_, said) in &guests { td { (said.get(name).map_or("-", String::as_str)) } } } }
            }
        }
        @if let Some((paper, machine)) = results.experiment.paper.as_ref().zip(machines.first()) {
            h3 { "Differences from " (paper.title) }
            @let lines = differences(&results.experiment, machine).into_iter().map(|d| row![d.what, d.paper, d.here]);
            (table(&[row!["", "paper", "here"]].into_iter().chain(lines).collect::<Vec<_>>()))
            ul { @for text in &paper.differences { li { (text) } } }
        }
    }
}

/// With only the columns that some row has a figure for.
pub fn strategy_table(rows: &[&Row], baseline: &str) -> Vec<Vec<String>> {
    type Column = fn(&Row) -> Option<Interval>;
    let columns: [(&str, Column); 8] = [
        ("seconds", |row| row.seconds),
        (&format!("speed against {baseline}"), |row| row.speedup),
        ("true throughput", |row| row.true_throughput),
        ("score", |row| row.terms.score),
        ("joules", |row| row.joules),
        (&format!("energy against {baseline}"), |row| row.energy_ratio),
        ("performance isolation", |row| row.performance_isolation),
        ("fault isolation", |row| row.fault_isolation),
    ];
    let mut lines = vec![row!["", "rounds"]];
    lines.extend(rows.iter().map(|row| row![row.label(), row.rounds]));
    for (heading, of) in
        columns.into_iter().filter(|(_, of)| rows.iter().any(|row| of(row).is_some()))
    {
        let cells = rows.iter().map(|row| of(row).map_or("-".into(), |value| value.to_string()));
        let cells = [heading.to_owned()].into_iter().chain(cells);
        lines.iter_mut().zip(cells).for_each(|(line, cell)| line.push(cell));
    }
    lines
}
