//! What a comparison has found, as JSON, as text and as a page.

use std::collections::BTreeSet;
use std::time::Duration;

use api::base::{row, table, tame_line};
use maud::html;
use nix::sys::signal::Signal;
use serde::Serialize;

use super::contest::{Contest, PLAIN, Timing};
use super::ways::{Way, is_in_fitted_shell};
use crate::machine::Machine;
use crate::report::figures::Figure;
use crate::report::page;
use crate::report::plots::{self, Bar, GOOD, LINUX};
use crate::report::stats::Interval;

const VERSION: u32 = 1;
/// A first run that takes this many times as long as later ones did other work than they did.
const UNLIKE: f64 = 4.0;

/// How many times as fast as the plain way, with a 95% interval. An end is `None` if a run that was ended early
/// leaves it open.
#[derive(Clone, Copy, Serialize)]
pub struct Speedup {
    pub ratio: f64,
    low: Option<f64>,
    high: Option<f64>,
}

#[derive(Serialize)]
pub struct WayResult {
    pub name: &'static str,
    /// What to type for it.
    line: String,
    /// Each run's seconds.
    runs_s: Vec<f64>,
    /// How many of them were ended early, and would have taken longer.
    pub cut_off: usize,
    /// Their geometric mean.
    pub seconds: Option<f64>,
    speedup: Option<Speedup>,
    /// Whether it printed what the others did. `None` if that cannot be told.
    same_output: Option<bool>,
}

#[derive(Serialize)]
pub struct Comparison {
    version: u32,
    pub winner: Option<&'static str>,
    verdict: String,
    /// What to type for the winner.
    line: Option<String>,
    notes: Vec<String>,
    pub ways: Vec<WayResult>,
    elapsed_s: f64,
    #[serde(skip)]
    pub(super) interrupted: Option<Signal>,
}

impl std::fmt::Display for Speedup {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (self.low, self.high) {
            (Some(low), Some(high)) => write!(out, "{:.2}x ({low:.2}x to {high:.2}x)", self.ratio),
            (Some(low), None) => write!(out, "over {low:.2}x"),
            (None, Some(high)) => write!(out, "under {high:.2}x"),
            (None, None) => write!(out, "-"),
        }
    }
}

fn speedup(contest: &Contest, way: usize) -> Option<Speedup> {
    let lead = contest.gain(way).filter(|_| way != PLAIN)?;
    let is_whole = |way| !contest.runs(way).any(Timing::is_cut);
    let (low, high) =
        (is_whole(way).then(|| lead.bound(0.025)), is_whole(PLAIN).then(|| lead.bound(0.975)));
    (low.is_some() || high.is_some()).then_some(Speedup { ratio: lead.ratio, low, high })
}

/// For each way, whether it printed what the first way that ran to its end did; and that way. `None` if that way
/// has not been seen to print the same twice, and there is a difference.
fn outputs(contest: &Contest, ways: usize) -> Option<(usize, Vec<Option<bool>>)> {
    let printed = |way| {
        let first = contest.warm_up.iter().filter(move |(it, _)| *it == way).map(|(_, run)| run);
        Vec::from_iter(first.chain(contest.runs(way)).filter_map(|run| run.output))
    };
    let all = Vec::from_iter((0..ways).map(printed));
    let (reference, usual) = all.iter().enumerate().find(|(_, digests)| !digests.is_empty())?;
    let is_same = |digests: &Vec<u64>| digests.iter().all(|digest| *digest == usual[0]);
    let is_telling = usual.len() > 1 && is_same(usual) || all.iter().all(is_same);
    let each = all.iter().map(|digests| (!digests.is_empty()).then(|| is_same(digests)));
    is_telling.then(|| (reference, each.collect()))
}

fn capitalised(text: &str) -> String {
    text[..1].to_uppercase() + &text[1..]
}

fn verdict(ways: &[Way], contest: &Contest, results: &[WayResult]) -> String {
    let plain = ways[PLAIN].title;
    let Some(winner) = contest.winner() else {
        let rival = contest.leader().filter(|way| *way != PLAIN);
        return match rival.and_then(|way| Some((ways[way].title, results[way].speedup?))) {
            _ if contest.is_clear() => format!("Nothing is clearly faster than {plain}."),
            Some((title, speedup)) if contest.runs(PLAIN).count() > 1 => format!(
                "Nothing was clearly faster than {plain}: {title} was {speedup} as fast, and more --time may tell."
            ),
            _ if contest.leader() == Some(PLAIN) && contest.runs(PLAIN).count() > 1 => {
                format!("Nothing was faster than {plain}.")
            }
            _ => "There were too few runs to tell; give it more --time.".into(),
        };
    };
    let title = capitalised(ways[winner].title);
    if winner == PLAIN {
        return format!("{title} is fastest, and every other way only slows it down.");
    }
    let speed = results[winner]
        .speedup
        .map_or("faster than".into(), |speedup| format!("{speedup} as fast as"));
    let (level, lost): (Vec<usize>, Vec<usize>) =
        (1..ways.len()).filter(|way| *way != winner).partition(|way| !contest.beats(winner, *way));
    let ours = Vec::from_iter(lost.into_iter().filter(|way| ways[*way].name == "fit"));
    let clause = |(how, some): (&str, Vec<usize>)| {
        let titles = Vec::from_iter(some.iter().map(|way| ways[*way].title)).join(" or ");
        (!some.is_empty()).then(|| format!(", and {how} than {titles}"))
    };
    let rest: String =
        [("faster", ours), ("not clearly faster", level)].into_iter().filter_map(clause).collect();
    let differs = results[winner].same_output == Some(false);
    let warning = if differs { ", but it printed something else" } else { "" };
    format!("{title} was fastest: {speed} {plain}{rest}{warning}.")
}

impl Comparison {
    /// `is_cut` says that the last run was ended early.
    pub(super) fn of(
        ways: &[Way],
        contest: &Contest,
        elapsed: Duration,
        is_cut: bool,
        interrupted: Option<Signal>,
    ) -> Self {
        let outputs = outputs(contest, ways.len());
        let results = Vec::from_iter(ways.iter().enumerate().map(|(at, way)| WayResult {
            name: way.name,
            line: way.line.clone(),
            runs_s: contest.runs(at).map(|run| run.seconds).collect(),
            cut_off: contest.runs(at).filter(|run| run.is_cut()).count(),
            seconds: contest.seconds(at),
            speedup: speedup(contest, at),
            same_output: outputs.as_ref().and_then(|(_, same)| same[at]),
        }));
        let others = results.iter().filter(|way| way.same_output == Some(false));
        let others = BTreeSet::from_iter(others.map(|way| way.name));
        let mut notes = Vec::from_iter(match outputs {
            Some((usual, _)) => (!others.is_empty()).then(|| {
                let (others, usual) = (Vec::from_iter(others).join(" and "), ways[usual].name);
                format!("The ways printed different output: that of {others} differs from that of {usual}.")
            }),
            None => contest.leader().map(|_| {
                "The output changes from run to run, so it cannot show whether the ways agree.".into()
            }),
        });
        if contest.warm_up.is_some_and(|(way, first)| {
            contest.seconds(way).is_some_and(|later| first.seconds > UNLIKE * later + 1.0)
        }) {
            notes.push("The first run took far longer than the others. If the command skips work that is done, as make does, have it start afresh each time.".into());
        }
        notes.extend(
            is_cut.then(|| "The last run was ended early, so its files may be incomplete.".into()),
        );
        notes.extend(is_in_fitted_shell().then(|| {
            "This shell is fitted, so every way has its settings for waiting. Use another to see the whole gain.".into()
        }));
        let winner = contest.winner().map(|way| &ways[way]);
        Self {
            version: VERSION,
            winner: winner.map(|way| way.name),
            verdict: verdict(ways, contest, &results),
            line: winner.map(|way| way.line.clone()),
            notes,
            ways: results,
            elapsed_s: elapsed.as_secs_f64(),
            interrupted,
        }
    }

    fn rows(&self) -> Vec<Vec<String>> {
        let each = self.ways.iter().map(|way| {
            let over = if way.cut_off > 0 { "over " } else { "" };
            let seconds = way.seconds.map_or("-".into(), |seconds| format!("{over}{seconds:.2}"));
            let speedup = way.speedup.map_or("-".into(), |speedup| speedup.to_string());
            row![way.name, way.runs_s.len(), seconds, speedup]
        });
        [row!["way", "runs", "seconds", "speed against plain"]].into_iter().chain(each).collect()
    }

    /// The plain line, if nothing has won.
    fn advised_line(&self) -> String {
        tame_line(self.line.as_ref().unwrap_or(&self.ways[PLAIN].line))
    }

    /// It ends with the verdict and the line to type.
    pub fn text(&self) -> String {
        let notes: String = self.notes.iter().map(|note| format!("{note}\n")).collect();
        format!("{}\n\n{notes}{}\n\n    {}", table(self.rows()), self.verdict, self.advised_line())
    }

    pub fn page(&self) -> anyhow::Result<String> {
        let bars = Vec::from_iter(self.ways.iter().filter_map(|way| {
            Some(Bar {
                label: format!("{}{}", way.name, if way.cut_off > 0 { " (cut off)" } else { "" }),
                value: Interval::of(way.runs_s.iter().copied())?,
                colour: if self.winner == Some(way.name) { GOOD } else { LINUX },
            })
        }));
        let plot = (!bars.is_empty()).then(|| plots::bars("Time for one run", "seconds", &bars));
        let figures = Vec::from_iter(plot.transpose()?.map(|svg| Figure { name: "times", svg }));
        let lines = self.ways.iter().map(|way| row![way.name, tame_line(&way.line)]);
        let body = html! {
            p.verdict { (self.verdict) }
            p { code { (self.advised_line()) } }
            @for note in &self.notes { p.failed { (note) } }
            (page::table(&self.rows()))
            (page::plots(&figures))
            p.note { "Brackets and whiskers are 95% intervals. A way that was cut off would have taken longer." }
            (page::table(&Vec::from_iter([row!["way", "what to type"]].into_iter().chain(lines))))
            h2 { "Conditions" }
            (page::machine(&Machine::read()?))
        };
        Ok(page::document("consolidator compare", &body))
    }
}
