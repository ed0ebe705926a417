//! The reports, as text for people.

use std::collections::BTreeSet;
use std::time::Duration;

use console::style;
use scheduler::report::{Cell, Gain, Matrix, Protected, Trial};
use types::Share;

use crate::base::{row, table, tame, tame_line};
use crate::formats::explained::Explained;
use crate::protocol::{BatchCounts, GroupReport, LeftAlone, Queue, Report, RuleReport};

/// Unregistered load below this is our own, and the rounding of the kernel's counters.
const NOTABLE_CPUS: f64 = 0.1;
const NOTABLE_MULTIPLEXING: f64 = 0.9;

/// A list of jobs has at most so many rows, and a command in one so many columns.
pub const LISTED: usize = 20;
const COMMAND_COLUMNS: usize = 60;
const CALM: &str = "calm waits";

/// A command as a cell of a table.
pub fn brief(command: &str) -> String {
    console::truncate_str(&tame_line(command), COMMAND_COLUMNS, "...").into_owned()
}

pub fn figure(value: Option<f64>) -> String {
    value.map_or("-".into(), |value| format!("{value:.2}"))
}

/// A partition in the form that `--schedule` takes.
pub fn schedule(slots: &[Vec<String>]) -> String {
    let names =
        |slot: &Vec<String>| if slot.is_empty() { "(others)".into() } else { slot.join(",") };
    match slots {
        [] | [_] => "plain Linux".into(),
        _ => slots.iter().map(names).collect::<Vec<_>>().join(" / "),
    }
}

/// What is in force, in a few words.
fn method(report: &Report) -> String {
    match report.turns() {
        slots if slots.len() < 2 && report.groups_and_gangs().any(|group| group.status.calm) => {
            CALM.into()
        }
        slots => schedule(&slots),
    }
}

/// A gain over `what`, in words. One whose interval holds 1 is not called a gain.
fn gain_over(gain: Option<&Gain>, what: &str) -> Option<String> {
    let (ratio, low, high) = (gain?.ratio?, gain?.low?, gain?.high?);
    Some(match (low..=high).contains(&1.0) {
        true => format!("about as fast as {what} (estimated, {low:.2}x to {high:.2}x)"),
        false => format!("{ratio:.2}x as fast as {what} (estimated, {low:.2}x to {high:.2}x)"),
    })
}

pub fn gain(report: &Report) -> Option<String> {
    gain_over(report.status.gain.as_ref(), "plain Linux")
}

pub fn time_left(seconds: u64) -> String {
    let rounded =
        seconds.checked_next_multiple_of(if seconds <= 600 { 1 } else { 60 }).unwrap_or(seconds);
    format!("about {} left", humantime::format_duration(Duration::from_secs(rounded)))
}

pub fn counts(BatchCounts { done, failed, running, waiting, left_s }: &BatchCounts) -> String {
    let left = left_s.map_or(String::new(), |seconds| format!("; {}", time_left(seconds)));
    format!("{done} done, {failed} failed, {running} running, {waiting} waiting{left}")
}

/// A line for each batch that is running.
pub fn batches(report: &Report) -> Vec<String> {
    report.waiting.batches.iter().map(|batch| format!("batch: {}", counts(batch))).collect()
}

/// One line, for live progress.
pub fn headline(report: &Report) -> String {
    let status = &report.status;
    let gain = status.gain.as_ref().filter(|gain| gain.low > Some(1.0)).and_then(|gain| gain.ratio);
    let gain = gain.map_or(String::new(), |ratio| format!(" (about {ratio:.1}x plain Linux)"));
    format!("{}: {}{gain}", status.phase, method(report))
}

/// The schedule, why it was chosen, and what it gains.
fn verdict(report: &Report) -> String {
    let status = &report.status;
    let per = match &report.energy_source {
        Some(source) => format!("joule (RAPL, from {source})"),
        None => "second (energy cannot be read)".into(),
    };
    let mut rows = vec![row!["schedule", method(report)], row!["reason", status.reason]];
    rows.extend(gain(report).map(|gain| row!["gain", gain]));
    let serial = gain_over(status.gain_over_serial.as_ref(), "one after another");
    rows.extend(serial.filter(|_| !status.contending.is_empty()).map(|gain| row!["loop", gain]));
    if status.schedule.len() == 1 && !status.contending.is_empty() {
        rows.push(row!["contending", status.contending.join(", ")]);
    }
    rows.push(row!["score", format!("useful work per {per}, by the {} meter", status.meter)]);
    if let Some(health) = report.sampling.as_ref().map(|sampling| sampling.health) {
        let (pmu::Health { samples, lost, throttled, .. }, counted) =
            (health, health.running_s / health.enabled_s);
        let text = format!(
            "{samples} samples, {lost} lost, throttled {throttled} times, counted {:.0}% of the time",
            100.0 * counted
        );
        rows.extend(
            (lost + throttled > 0 || counted < NOTABLE_MULTIPLEXING)
                .then(|| row!["sampling", text]),
        );
    }
    if let Some((exposure, worst)) =
        report.exposure.as_ref().and_then(|e| Some((e, e.worst.as_ref()?)))
    {
        let bound = exposure
            .bound
            .map_or(String::new(), |bound| format!("; the bound is {:.0}%", bound * 100.0));
        let text = format!(
            "{} ran beside {} for {:.0}% of its time{bound}",
            worst.group,
            worst.other,
            worst.share * 100.0
        );
        rows.push(row!["worst pair", text]);
    }
    if let Some(done) = report.handovers.as_ref().filter(|done| done.sanitised > 0) {
        let each = done.sanitising_s / done.sanitised as f64 * 1e3;
        rows.push(row!["sanitised", format!("{} times, in {each:.1} ms each", done.sanitised)]);
    }
    let outside = status.unregistered_cpus.filter(|cpus| cpus.0 >= NOTABLE_CPUS);
    let of = status.machine_cpus.0;
    rows.extend(
        outside.map(|cpus| row!["unregistered load", format!("{:.2} of {of} CPUs", cpus.0)]),
    );
    rows.extend(report.left_alone.iter().take(LISTED).map(
        |LeftAlone { process, pids, reason, .. }| {
            row!["left alone", tame_line(&format!("{process} (pid {}): {reason}", pids[0]))]
        },
    ));
    rows.extend(status.notes.iter().map(|note| row!["note", tame(note)]));
    table(rows)
}

/// What the policies hold each group to, if they hold any.
fn shares(report: &Report) -> Option<String> {
    let line = |GroupReport { status: group, .. }: &GroupReport| {
        let Protected { share, slo, cpu_cap, offloaded_cpu_s, charged_cpus, .. } = &group.protected;
        let Share { cpus, cap, ways, reasons, .. } = share.clone().unwrap_or_default();
        let millis = |seconds: Option<f64>| figure(seconds.map(|seconds| seconds * 1e3));
        let latency = slo
            .as_ref()
            .map(|slo| format!("{} of {} ms", millis(slo.latency_s), millis(Some(slo.target_s))));
        let reasons: BTreeSet<&str> =
            reasons.iter().chain(slo.iter().map(|slo| &slo.reason)).map(String::as_str).collect();
        (!reasons.is_empty() || *offloaded_cpu_s > 0.0).then(|| {
            row![
                group.name,
                cpus.map_or("-".into(), |cpus| cpus.to_string()),
                ways.map_or("-".into(), |mask| format!("{mask:x}")),
                figure(cpu_cap.or(cap).map(|cap| cap.0)),
                figure(Some(charged_cpus.0)),
                format!("{offloaded_cpu_s:.1} s"),
                latency.unwrap_or("-".into()),
                tame(&Vec::from_iter(reasons).join("; ")),
            ]
        })
    };
    let rows: Vec<Vec<String>> = report.status.groups.iter().filter_map(line).collect();
    let heading = row!["group", "held to", "ways", "cap", "charged", "offloaded", "latency", "why"];
    (!rows.is_empty()).then(|| table([heading].into_iter().chain(rows)))
}

pub fn status(report: &Report) -> String {
    let line =
        |GroupReport { status: group, pids, gate, command, stopped, urgent, .. }: &GroupReport| {
            let state = match &group.exempt {
                _ if *stopped => "stopped".to_owned(),
                _ if let Some(turn) = group.turn => {
                    format!("{}: turn {turn}", if group.paused { "paused" } else { "running" })
                }
                _ if *urgent && !group.paused => "running: urgent".to_owned(),
                _ if group.calm && !group.paused => match &group.calm_cpus {
                    Some(cpus) => format!("running: calm, on CPUs {cpus}"),
                    None => "running: calm".to_owned(),
                },
                Some(reason) => format!("running: {}", tame(reason)),
                None => if group.paused { "paused" } else { "running" }.to_owned(),
            };
            let mut shown: Vec<String> = pids.iter().take(3).map(i32::to_string).collect();
            shown.extend((pids.len() > 3).then(|| format!("+{}", pids.len() - 3)));
            let cpus = group.solo_cpus.or(group.demand_cpus).map(|cpus| cpus.0);
            let speed = figure(group.speed.map(|speed| speed.0));
            row![
                group.name,
                shown.join(","),
                gate,
                group.weight,
                figure(cpus),
                speed,
                brief(command.as_deref().unwrap_or("-")),
                state
            ]
        };
    let mut parts = vec![headline(report), verdict(report)];
    if !report.status.groups.is_empty() {
        let heading = row!["group", "pids", "gate", "weight", "CPUs", "speed", "command", "state"];
        parts.push(table([heading].into_iter().chain(report.status.groups.iter().map(line))));
    }
    if !report.gangs.is_empty() {
        let heading = row!["gang", "pids", "gate", "weight", "CPUs", "speed", "command", "state"];
        parts.push(table(
            [heading].into_iter().chain(report.gangs.iter().map(|gang| line(&gang.group))),
        ));
    }
    parts.extend(Some(batches(report).join("\n")).filter(|text| !text.is_empty()));
    if report.waiting.count > 0 {
        let Queue { count, next, .. } = &report.waiting;
        let rows =
            next.iter().take(LISTED).map(|job| row![tame_line(&job.name), brief(&job.command)]);
        let more = count.saturating_sub(rows.len());
        let more = (more > 0).then(|| row!["...", format!("and {more} more")]);
        parts.push(table([row!["waiting", "command"]].into_iter().chain(rows).chain(more)));
    }
    parts.extend(shares(report));
    if !report.rules.is_empty() {
        let line = |rule: &RuleReport| {
            let source = if rule.configured { "config" } else { "register" };
            row![rule.name, tame_line(&rule.matches), source, rule.groups]
        };
        let heading = row!["rule", "matches", "from", "groups"];
        parts.push(table([heading].into_iter().chain(report.rules.iter().map(line))));
    }
    parts.join("\n\n")
}

pub fn explanation(Explained { explanation, ended, .. }: &Explained) -> String {
    let line = |trial: &Trial| {
        let worst = trial.slowdowns.iter().max_by(|a, b| a.1.total_cmp(b.1));
        let worst = worst.filter(|(_, slowdown)| **slowdown > 1.005);
        let remark = match &trial.rejected {
            Some(rule) => format!("  (rejected: {rule})"),
            None if !trial.measured => "  (not measured)".into(),
            None => String::new(),
        };
        row![
            if trial.chosen { "*" } else { "" },
            format!("{:.4} +/-{:.0}%", trial.score, trial.noise * 100.0),
            figure(trial.cpu_usage),
            figure(trial.useful_work),
            figure(trial.watts.map(|watts| watts.0)),
            worst.map_or("-".into(), |(name, slowdown)| format!("{slowdown:.2}x {name}")),
            if trial.calm && trial.schedule.len() == 1 {
                CALM.into()
            } else {
                schedule(&trial.schedule)
            } + &remark,
        ]
    };
    let mut parts =
        vec![tame(&format!("{} {}", explanation.decision, explanation.why)).trim().to_owned()];
    if let Some(ago) = ended.map(|at| at.elapsed().unwrap_or_default()) {
        let ago = humantime::format_duration(Duration::from_secs(ago.as_secs()));
        parts.push(format!("That was so for the last jobs, which ended {ago} ago."));
    }
    parts.push(format!("\nreason: {}", explanation.reason));
    if !explanation.trials.is_empty() {
        let heading = row!["", "score", "CPU", "useful", "watts", "worst slowdown", "partition"];
        parts.push(table([heading].into_iter().chain(explanation.trials.iter().map(line))));
    }
    parts.push(format!(
        "score = CPU usage x useful work / {}; max_slowdown is {}x; {} windows were discarded",
        explanation.denominator, explanation.max_slowdown, explanation.discarded_windows
    ));
    parts.extend(
        explanation.exempt.iter().map(|(name, why)| format!("{name} is not paused: {}", tame(why))),
    );
    parts.join("\n")
}

/// A cell's figure, marked if it is only a bound or a prediction.
pub fn slowdown(cell: &Cell) -> String {
    let mark = if cell.measured { "" } else { "~" };
    match cell.slowdown {
        ..Cell::MOST => format!("{mark}{:.2}", cell.slowdown),
        _ => format!("{mark}>{}", Cell::MOST),
    }
}

pub fn matrix(matrix: &Matrix) -> String {
    let cell = |cell: &Option<Cell>| {
        let Some(cell) = cell else { return "-".to_owned() };
        let text = style(slowdown(cell));
        // Two groups that each fill the machine are slowed 2x by fair sharing alone.
        let text = match cell.slowdown {
            ..1.2 => text.green(),
            ..2.2 => text.yellow(),
            _ => text.red(),
        };
        if cell.measured { text } else { text.dim() }.to_string()
    };
    let heading = [row![""], matrix.groups.clone(), row!["all"]].concat();
    let rows = matrix.groups.iter().zip(&matrix.cells).zip(&matrix.together).map(
        |((name, cells), all)| {
            [name.clone()].into_iter().chain(cells.iter().chain([all]).map(cell)).collect()
        },
    );
    format!(
        "Slowdown of each row beside each column. ~ is predicted, - is unknown; --measure measures all.\n\
         {}\nPerformance isolation index under plain Linux: {}",
        table([heading].into_iter().chain(rows)),
        figure(matrix.isolation_index)
    )
}
