//! Says in words which strategy won, and what a speed means.

use super::analysis::{MixFigures, Row};
use super::stats::Interval;
use crate::file::PLAIN;

const UNCOMPARED: &str = "Nothing has been compared with plain Linux.";

/// The strategies, the fastest first, with their speeds against plain Linux. A fixed partition is
/// chosen in hindsight, so it competes only where there is nothing else.
fn ranking(mix: &MixFigures) -> Vec<(&Row, Interval)> {
    let fair = mix.rows.iter().filter(|row| !row.has_neighbour);
    let mut ranking: Vec<_> = fair.filter_map(|row| Some((row, row.speedup_over_linux?))).collect();
    if ranking.iter().filter(|(row, _)| row.is_strategy()).count() > 1 {
        ranking.retain(|(row, _)| row.is_strategy());
    }
    ranking.sort_by(|a, b| b.1.mean.total_cmp(&a.1.mean));
    ranking
}

fn name(row: &Row) -> String {
    match &row.partition {
        _ if row.is_plain => PLAIN.into(),
        Some(partition) => format!("the partition {partition}"),
        None => row.strategy.clone(),
    }
}

/// The fastest that beat plain Linux by more than the noise.
fn winner<'a>(ranking: &[(&'a Row, Interval)]) -> Option<(&'a Row, Interval)> {
    ranking.iter().copied().find(|(row, speed)| !row.is_plain && speed.bottom() > 1.0)
}

/// How much a verdict on these rests on.
fn rounds<'a>(rows: impl Iterator<Item = &'a (&'a Row, Interval)>) -> String {
    match rows.map(|(row, _)| row.rounds).min() {
        Some(count @ 2..) => format!("Over {count} rounds"),
        _ => "In a single round".into(),
    }
}

pub fn of_mix(mix: &MixFigures) -> String {
    let ranking = ranking(mix);
    let mut rivals = ranking.iter().filter(|(row, _)| !row.is_plain);
    let Some((best, speed)) = rivals.clone().next() else { return UNCOMPARED.into() };
    let (rounds, best) = (rounds(ranking.iter()), name(best));
    if let Some((winner, speed)) = winner(&ranking) {
        let close = rivals
            .find(|(row, other)| !std::ptr::eq(*row, winner) && other.top() >= speed.bottom());
        let close =
            close.map(|(row, _)| format!(", and {} was within the noise of that", name(row)));
        let (winner, close) = (name(winner), close.unwrap_or_default());
        format!("{rounds}, {winner} won, with {speed} times the speed of plain Linux{close}.")
    } else if rivals.all(|(_, speed)| speed.top() < 1.0) {
        format!("{rounds}, plain Linux won: the next best, {best}, had {speed} times its speed.")
    } else {
        format!("{rounds}, nothing won clearly: {best} had {speed} times the speed of plain Linux.")
    }
}

/// The sentence that opens a report. With several mixes, it names the strategy that won the most.
pub fn of_all(mixes: &[MixFigures]) -> String {
    let compared: Vec<_> = mixes.iter().map(ranking).filter(|ranking| ranking.len() > 1).collect();
    match mixes {
        [only] => return of_mix(only),
        _ if compared.is_empty() => return UNCOMPARED.into(),
        _ => {}
    }
    let (rounds, all) = (rounds(compared.iter().flatten()), compared.len());
    let winners: Vec<_> = compared.iter().filter_map(|ranking| winner(ranking)).collect();
    let wins = |row: &Row| -> Vec<f64> {
        winners.iter().filter(|win| name(win.0) == name(row)).map(|win| win.1.mean).collect()
    };
    let Some((row, _)) = winners.iter().max_by_key(|(row, _)| wins(row).len()) else {
        return format!("{rounds}, nothing clearly beat plain Linux in any of {all} mixes.");
    };
    let (count, sum) = (wins(row).len(), wins(row).iter().sum::<f64>());
    format!(
        "{rounds}, {} won {count} of {all} mixes, with on average {:.2} times the speed of plain Linux in those.",
        name(row),
        sum / count as f64
    )
}

/// Why a speed is not the ratio of the times beside it.
pub fn basis(mix: &MixFigures) -> Option<&'static str> {
    if mix.by_rates {
        return Some(
            "A speed here compares the work that the workloads did in a second. \
             The seconds only say how long a trial lasted, so a speed is not their ratio.",
        );
    }
    mix.rows.iter().any(|row| row.rounds > 1).then_some(
        "A speed is the mean of each round's ratio of times, so it differs from the ratio of the mean times.",
    )
}
