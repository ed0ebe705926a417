//! Chooses what each plot shows.

use api::client::watcher::Seen;
use api::protocol::TIMELINE_SPAN;

use super::analysis::{MixFigures, Terms};
use super::plots::{self, BAD, Bar, GOOD, LINUX};
use super::stats::Interval;
use crate::file::PLAIN;

/// The thesis shows this many of the best partitions, and of the worst.
const EXTREMES: usize = 4;

pub struct Figure {
    pub name: &'static str,
    pub svg: String,
}

/// The daemon's name for each group that is shown, and what the user calls it.
pub struct Names(pub Vec<(String, String)>);

impl Names {
    fn position(&self, group: &str) -> Option<usize> {
        self.0.iter().position(|(name, _)| name == group)
    }

    pub fn has(&self, group: &str) -> bool {
        self.position(group).is_some()
    }

    pub fn number(&self, group: &str) -> String {
        self.position(group).map_or(group.into(), |at| (at + 1).to_string())
    }

    pub fn label(&self, group: &str) -> String {
        self.position(group).map_or(group.into(), |at| format!("{} {}", at + 1, self.0[at].1))
    }

    pub fn partition(&self, slots: &[Vec<String>]) -> String {
        let numbers = |slot: &Vec<String>| slot.iter().map(|group| self.number(group)).collect();
        api::client::render::schedule(&slots.iter().map(numbers).collect::<Vec<_>>())
    }
}

/// The best four by score, the worst four, and plain Linux, for the score and each of its terms.
fn thesis(mut all: Vec<(String, Terms)>, source: &str) -> anyhow::Result<Vec<Figure>> {
    let score = |terms: &Terms| terms.score.map_or(0.0, |score| score.mean);
    all.retain(|(_, terms)| terms.score.is_some());
    all.sort_by(|a, b| score(&b.1).total_cmp(&score(&a.1)));
    let (linux, others): (Vec<_>, Vec<_>) = all.iter().partition(|(name, _)| name == PLAIN);
    let (best, rest) = others.split_at(EXTREMES.min(others.len().div_ceil(2)));
    let worst = &rest[rest.len().saturating_sub(EXTREMES)..];
    type Term = fn(&Terms) -> Option<Interval>;
    let formula = match all.iter().any(|(_, terms)| terms.watts.is_some()) {
        true => "CPU usage x useful work / energy",
        false => "CPU usage x useful work",
    };
    let panels: [(&str, &str, &str, Term); 4] = [
        ("score", "Score", formula, |terms| terms.score),
        ("cpu", "CPU usage", "part of the machine", |terms| terms.cpu_usage),
        ("useful-work", "Useful work", "for each CPU-second, against running alone", |terms| {
            terms.useful_work
        }),
        ("energy", "Energy", "joules a second", |terms| terms.watts),
    ];
    let mut figures = Vec::new();
    for (name, title, axis, term) in panels {
        let mut bars = Vec::new();
        for (entries, colour) in [(best, GOOD), (worst, BAD), (&linux[..], LINUX)] {
            let bar = |(label, terms): &&(String, Terms)| {
                Some(Bar { label: label.clone(), value: term(terms)?, colour })
            };
            bars.extend(entries.iter().filter_map(bar));
        }
        if !bars.is_empty() {
            figures.push(Figure {
                name,
                svg: plots::bars(&format!("{title}: best and worst {source}"), axis, &bars)?,
            });
        }
    }
    Ok(figures)
}

/// From the partitions that the daemon measured in one run. The intervals are of its own windows.
pub fn tried(seen: &Seen, names: &Names) -> anyhow::Result<Vec<Figure>> {
    let measured = seen.explanation.trials.iter().filter(|trial| trial.measured);
    let entries = measured.map(|trial| {
        let score = Interval { mean: trial.score, ci95: Some(1.96 * trial.noise * trial.score) };
        (names.partition(&trial.schedule), Terms { score: Some(score), ..Terms::of(&[trial]) })
    });
    thesis(entries.collect(), "that the daemon tried")
}

pub fn timeline(seen: &Seen, names: &Names) -> anyhow::Result<Figure> {
    let at = |ms_ago: u64| seen.after_s - ms_ago as f64 / 1e3;
    let pauses = |(group, _): &(String, String)| {
        let pauses =
            seen.timeline.pauses_ms_ago.get(group)?.iter().map(|(from, to)| (at(*from), at(*to)));
        Some((names.label(group), pauses.collect()))
    };
    let span = (seen.after_s - TIMELINE_SPAN.as_secs_f64()).max(0.0)..seen.after_s.max(0.1);
    let groups: Vec<_> = names.0.iter().filter_map(pauses).collect();
    Ok(Figure { name: "timeline", svg: plots::timeline(span, &groups)? })
}

/// The timeline comes last.
pub fn of_mix(mix: &MixFigures, seen: Option<(&Seen, &Names)>) -> anyhow::Result<Vec<Figure>> {
    let mut figures = Vec::new();
    let strategies = mix.rows.iter().filter(|row| row.is_strategy());
    let bars = strategies.filter_map(|row| {
        let value = row.speedup?;
        let colour = match value.mean {
            _ if row.is_plain || row.strategy == mix.baseline => LINUX,
            1.0.. => GOOD,
            _ => BAD,
        };
        Some(Bar { label: row.label().into(), value, colour })
    });
    if let bars @ [_, _, ..] = &bars.collect::<Vec<_>>()[..] {
        let svg =
            plots::bars("Work in a second", &format!("times that of {}", mix.baseline), bars)?;
        figures.push(Figure { name: "speedup", svg });
    }
    let point = |(name, score, truth)| (score, truth, if name == PLAIN { LINUX } else { GOOD });
    if let points @ [_, ..] = &mix.scores().map(point).collect::<Vec<_>>()[..] {
        let correlation = mix.rank_correlation.map(|rho| format!(": rank correlation {rho:.2}"));
        let title = format!("Score against truth{}", correlation.unwrap_or_default());
        figures.push(Figure { name: "score-against-truth", svg: plots::scatter(&title, points)? });
    }
    let partitions =
        mix.rows.iter().filter_map(|row| Some((row.partition.clone()?, row.terms.clone())));
    let mut scores = thesis(partitions.collect(), "partitions")?;
    if let Some((seen, names)) = seen.filter(|_| scores.is_empty()) {
        scores = tried(seen, names)?;
    }
    figures.append(&mut scores);
    figures.extend(seen.map(|(seen, names)| timeline(seen, names)).transpose()?);
    Ok(figures)
}
