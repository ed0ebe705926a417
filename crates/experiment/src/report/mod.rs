//! Reports: of an experiment, as a page, plots, CSV, JSON and text; and of an ordinary run, as a page.

pub(super) mod analysis;
pub(super) mod figures;
pub(super) mod page;
pub(super) mod plots;
mod sheet;
pub(super) mod stats;
mod verdict;

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::Context;
use api::base::{Format, print_report, row, say, table, tame, tame_line};
use api::client::render;
use api::client::watcher::Seen;
use maud::html;
use serde::Serialize;

use crate::file::Method;
use crate::machine::Machine;
use crate::results::{Results, VERSION};
use analysis::MixFigures;
use figures::Names;

/// `results.json`.
#[derive(Serialize)]
struct Digest<'a> {
    version: u32,
    title: &'a str,
    verdict: String,
    machine: Option<&'a Machine>,
    trials: usize,
    failed: usize,
    mixes: &'a [MixFigures],
}

fn text(digest: &Digest) -> String {
    let part = |mix: &MixFigures| {
        let lines =
            table(page::strategy_table(&mix.rows.iter().collect::<Vec<_>>(), &mix.baseline));
        let correlation = mix
            .rank_correlation
            .map(|rho| format!("rank correlation of score with true throughput: {rho:.2}"));
        let own = (digest.mixes.len() > 1).then(|| verdict::of_mix(mix));
        let heading = format!("{}: {}", mix.name, mix.workloads.join(", "));
        let parts =
            [Some(heading), own, Some(lines), verdict::basis(mix).map(Into::into), correlation];
        tame(&parts.into_iter().flatten().collect::<Vec<_>>().join("\n"))
    };
    [format!("{}\n{}", tame_line(digest.title), tame_line(&digest.verdict))]
        .into_iter()
        .chain(digest.mixes.iter().map(part))
        .collect::<Vec<_>>()
        .join("\n\n")
}

/// The daemon's view of a mix's first trial in which it chose the partition, or else of any.
fn seen_in<'a>(results: &'a Results, mix: &str) -> Option<(&'a Seen, Names)> {
    let watched = results.outcomes.values().filter(|o| o.trial.mix == mix && o.seen.is_some());
    let strategy = |name: &str| results.experiment.strategy(name);
    let chose = |name: &str| strategy(name).is_some_and(|s| s.method() == Method::Consolidator);
    let outcome = watched.min_by_key(|outcome| !chose(&outcome.trial.strategy))?;
    let neighbour = strategy(&outcome.trial.strategy).and_then(|s| s.neighbour.as_ref());
    let all = outcome.trial.workloads.iter().chain(neighbour).enumerate();
    let names = all.map(|(at, workload)| (crate::agenda::group(at), workload.clone()));
    Some((outcome.seen.as_ref()?, Names(names.collect())))
}

/// Writes every form of the report into `dir`, and prints one.
pub fn write(results: &Results, dir: &Path, format: Format) -> anyhow::Result<()> {
    let save = |name: &str, content: &[u8]| {
        let path = dir.join(name);
        let saved = fs::create_dir_all(dir.join("plots")).and_then(|()| fs::write(&path, content));
        saved.with_context(|| format!("cannot write {}", path.display()))
    };
    let experiment = &results.experiment;
    let (mut mixes, mut sections) = (Vec::new(), Vec::new());
    for (at, mix) in experiment.mixes.iter().enumerate() {
        let Some(mix) = MixFigures::of(results, mix) else { continue };
        let seen = seen_in(results, &mix.name);
        let seen = seen.as_ref().map(|(seen, names)| (*seen, names));
        let figures = figures::of_mix(&mix, seen)?;
        for figure in &figures {
            save(&format!("plots/mix{}-{}.svg", at + 1, figure.name), figure.svg.as_bytes())?;
        }
        sections.push(page::mix(&mix, experiment.mixes.len() > 1, &figures, seen));
        mixes.push(mix);
    }
    let verdict = verdict::of_all(&mixes);
    let body = html! { p.verdict { (verdict) } (page::preface(results)) @for section in sections { (section) } (page::conditions(results)) };
    let digest = Digest {
        version: VERSION,
        title: &experiment.title,
        verdict,
        machine: results.outcomes.values().next().map(|outcome| &outcome.machine),
        trials: results.outcomes.len(),
        failed: results.outcomes.values().filter(|outcome| outcome.failure.is_some()).count(),
        mixes: &mixes,
    };
    save("report.html", page::document(&experiment.title, &body).as_bytes())?;
    save("results.csv", &sheet::csv(results)?)?;
    save("results.json", &serde_json::to_vec_pretty(&digest)?)?;
    print_report(format, &digest, text)?;
    say(format!("\nThe report is {}", tame_line(&dir.join("report.html").display().to_string())));
    Ok(())
}

/// One job of a `run`.
pub struct Ended {
    pub name: String,
    pub command: String,
    /// The exit code and the time. `None` if it never started.
    pub end: Option<(u8, Duration)>,
}

/// The page for `run --report`.
pub fn page_of_run(ended: &[Ended], wall: Duration, seen: Option<&Seen>) -> anyhow::Result<String> {
    let names =
        Names(ended.iter().map(|job| (job.name.clone(), render::brief(&job.command))).collect());
    let mut jobs = vec![row!["", "group", "exit", "seconds", "command"]];
    jobs.extend(ended.iter().map(|job| {
        let code = job.end.map_or("-".into(), |(code, _)| code.to_string());
        let seconds = render::figure(job.end.map(|(_, wall)| wall.as_secs_f64()));
        row![names.number(&job.name), job.name, code, seconds, tame(&job.command)]
    }));
    let body = html! {
        p { "Finished in " (format!("{:.1}", wall.as_secs_f64())) " s." }
        (page::table(&jobs))
        @if let Some(seen) = seen {
            (page::plots(&figures::tried(seen, &names)?))
            (page::decision(seen, &names))
            (page::plots(&[figures::timeline(seen, &names)?]))
        }
        p.note { "These are the daemon's own figures. An experiment also checks them against the jobs' true throughput." }
        h2 { "Conditions" }
        (page::machine(&Machine::read()?))
    };
    Ok(page::document("consolidator run", &body))
}
