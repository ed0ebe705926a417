//! Says in words which strategy won, and what a speed means.

use super::analysis::{MixFigures, Row};
use super::stats::Interval;
use crate::experiment::file::PLAIN;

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

/// Whether the rounds cannot tell it from plain Linux.
fn is_level(speed: Interval) -> bool {
    (speed.bottom()..=speed.top()).contains(&1.0)
}

pub fn of_mix(mix: &MixFigures) -> String {
    let [(first, best), (second, next), ..] = ranking(mix)[..] else {
        return "Nothing has been compared with plain Linux.".into();
    };
    let (rival, speed) = if first.is_plain { (name(second), next) } else { (name(first), best) };
    let rounds = match first.rounds.min(second.rounds) {
        1 => "In a single round".into(),
        count => format!("Over {count} rounds"),
    };
    if is_level(speed) {
        format!(
            "{rounds}, nothing won clearly: {rival} had {speed} times the speed of plain Linux."
        )
    } else if first.is_plain {
        format!("{rounds}, plain Linux won: the next best, {rival}, had {speed} times its speed.")
    } else {
        let is_close = !second.is_plain && next.top() >= best.bottom();
        let close =
            is_close.then(|| format!(", and {} was within the noise of that", name(second)));
        format!(
            "{rounds}, {rival} won, with {speed} times the speed of plain Linux{}.",
            close.unwrap_or_default()
        )
    }
}

/// The sentence that opens a report. With several mixes, it names the strategy that clearly won the most.
pub fn of_all(mixes: &[MixFigures]) -> String {
    if let [only] = mixes {
        return of_mix(only);
    }
    let winner = |mix| {
        let (row, speed) = *ranking(mix).first()?;
        (!is_level(speed)).then(|| (name(row), speed.mean))
    };
    let winners: Vec<_> = mixes.iter().filter_map(winner).collect();
    let wins = |name: &str| -> Vec<f64> {
        winners.iter().filter(|win| win.0 == name).map(|win| win.1).collect()
    };
    let Some((name, _)) = winners.iter().max_by_key(|(name, _)| wins(name).len()) else {
        return "No strategy clearly beat plain Linux in any mix.".into();
    };
    let (speeds, all) = (wins(name), mixes.len());
    let mean = speeds.iter().sum::<f64>() / speeds.len() as f64;
    format!(
        "In {} of {all} mixes, {name} won, with on average {mean:.2} times the speed of plain Linux.",
        speeds.len()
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
