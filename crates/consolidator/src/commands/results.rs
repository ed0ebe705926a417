//! `status --results`: how far the jobs of a results directory have come. It needs no daemon.

use std::collections::BTreeMap;
use std::path::Path;

use api::base::{Format, print, print_report, row, sheet_text, table, tame_line};
use api::client::render::{self, LISTED};
use api::formats::listing::{self, JobState, State};
use api::protocol::BatchCounts;
use bytesize::ByteSize;
use launch::batch::tally::Tally;
use serde::Serialize;

use super::args::StatusArgs;

const VERSION: u32 = 1;

#[derive(Serialize)]
struct Entry<'a> {
    command: &'a str,
    values: BTreeMap<&'a str, &'a str>,
    status: State,
    exit_code: Option<u8>,
    wall_s: Option<f64>,
    peak_bytes: Option<u64>,
    logs: String,
}

#[derive(Serialize)]
struct Progress<'a> {
    version: u32,
    #[serde(flatten)]
    counts: BatchCounts,
    unfinished: usize,
    jobs: Vec<Entry<'a>>,
}

fn entry(job: &JobState) -> Entry<'_> {
    Entry {
        command: &job.command,
        values: job.values.iter().map(|(name, value)| (&**name, &**value)).collect(),
        status: job.state,
        exit_code: job.exit_code,
        wall_s: job.wall.map(|wall| wall.as_secs_f64()),
        peak_bytes: job.peak_bytes,
        logs: job.folder.to_string_lossy().into(),
    }
}

fn progress(jobs: &[JobState]) -> Progress<'_> {
    let such = |state| jobs.iter().filter(move |job| job.state == state);
    let [done, failed, unfinished] =
        [State::Done, State::Failed, State::Unfinished].map(|it| such(it).count());
    let tally = Tally {
        all: jobs.len() - unfinished,
        done: done + failed,
        failed,
        typical: such(State::Done)
            .filter_map(|job| job.wall)
            .sum::<std::time::Duration>()
            .checked_div(done as u32),
        ages: such(State::Running).filter_map(|job| job.wall).collect(),
        is_open: false,
    };
    Progress {
        version: VERSION,
        counts: tally.counts(),
        unfinished,
        jobs: jobs.iter().map(entry).collect(),
    }
}

/// A heading, and a row for each job. Its values come first, each through `text`, and then its `figures`.
fn rows(
    jobs: &[JobState],
    text: fn(&str) -> String,
    heading: &[&str],
    figures: impl Fn(&Entry) -> Vec<String>,
) -> Vec<Vec<String>> {
    let mut names = Vec::new();
    for (name, _) in jobs.iter().flat_map(|job| &job.values) {
        names.extend((!names.contains(&&**name)).then_some(&**name));
    }
    let heading =
        names.iter().map(|name| text(name)).chain(heading.iter().map(|it| it.to_string()));
    let each = jobs.iter().map(entry).map(|job| {
        names
            .iter()
            .map(|name| text(job.values.get(name).unwrap_or(&"")))
            .chain(figures(&job))
            .collect()
    });
    [heading.collect()].into_iter().chain(each).collect()
}

fn word(state: State) -> &'static str {
    ["done", "failed", "running", "waiting", "unfinished"][state as usize]
}

fn or_blank(figure: Option<impl ToString>) -> String {
    figure.map_or(String::new(), |figure| figure.to_string())
}

fn print_csv(jobs: &[JobState]) -> anyhow::Result<()> {
    let heading = ["status", "exit_code", "wall_s", "peak_bytes", "command", "logs"];
    let figures = |job: &Entry| {
        let (code, wall, peak) =
            (or_blank(job.exit_code), or_blank(job.wall_s), or_blank(job.peak_bytes));
        row![word(job.status), code, wall, peak, sheet_text(job.command), sheet_text(&job.logs)]
    };
    // Quoted, text stays in one cell even where a spreadsheet splits at semicolons.
    let mut sheet =
        csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(Vec::new());
    rows(jobs, sheet_text, &heading, figures).iter().try_for_each(|row| sheet.write_record(row))?;
    sheet.flush()?;
    let text = String::from_utf8(sheet.into_inner()?)?;
    // At a terminal, a value must not drive it.
    let is_terminal = std::io::IsTerminal::is_terminal(&std::io::stdout());
    print(if is_terminal { api::base::tame(text.trim_end()) } else { text.trim_end().into() })
}

fn text(progress: &Progress, dir: &Path, jobs: &[JobState], has_table: bool) -> String {
    let unfinished = match progress.unfinished {
        0 => String::new(),
        count => format!("; {count} unfinished, which --resume would run"),
    };
    let mut parts = vec![format!("{}{unfinished}", render::counts(&progress.counts))];
    let figures = |job: &Entry| {
        let status = match job.exit_code.filter(|_| job.status == State::Failed) {
            Some(code) => format!("failed: {code}"),
            None => word(job.status).into(),
        };
        let (time, peak) =
            (job.wall_s.map(|wall| format!("{wall:.1} s")), job.peak_bytes.map(ByteSize));
        row![status, or_blank(time), or_blank(peak), render::brief(job.command)]
    };
    parts.extend(has_table.then(|| {
        table(rows(jobs, render::brief, &["status", "time", "peak memory", "command"], figures))
    }));
    for state in [State::Failed, State::Running] {
        let such = progress.jobs.iter().filter(|job| job.status == state).take(LISTED);
        parts.extend(such.map(|job| {
            format!("{}: {}: see {}", word(state), render::brief(job.command), tame_line(&job.logs))
        }));
    }
    parts.push(format!("each job's logs are in a folder of {}", tame_line(&dir.to_string_lossy())));
    parts.join("\n")
}

pub fn main(dir: &Path, args: &StatusArgs) -> anyhow::Result<()> {
    let jobs = listing::jobs(dir)?;
    match args.csv {
        true => print_csv(&jobs),
        false => print_report(Format { json: args.json }, &progress(&jobs), |it| {
            text(it, dir, &jobs, args.table)
        }),
    }
}
