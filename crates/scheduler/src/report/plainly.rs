//! The decision and its reason, each as one plain sentence.

use types::GroupId;

use super::status::Phase;
use super::view::View;
use crate::input::tuning::NOISE;
use crate::search::layout;
use crate::search::planner::Planner;
use crate::timetable::table::Way;

/// A sentence names at most this many groups.
const NAMED: usize = 4;

fn list(mut words: Vec<String>) -> String {
    if words.len() > NAMED + 1 {
        let more = words.split_off(NAMED).len();
        words.push(format!("{more} more"));
    }
    match words.pop() {
        Some(last) if !words.is_empty() => format!("{} and {last}", words.join(", ")),
        last => last.unwrap_or_default(),
    }
}

fn sentence(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).chain(['.']).collect()
}

impl View<'_> {
    fn slot(&self, slot: &[GroupId]) -> String {
        match slot.iter().filter_map(|id| self.name(id)).collect::<Vec<_>>() {
            names if names.is_empty() => "another user's work".into(),
            names if names.len() > NAMED => format!("{} with {} others", names[0], names.len() - 1),
            names => names.join("+"),
        }
    }

    pub(super) fn decision(&self) -> String {
        let (known, planner) = (&self.scheduler.known, &self.scheduler.planner);
        let slots = &planner.search.incumbent;
        match self.scheduler.phase() {
            Phase::Idle => "There is nothing to decide.".into(),
            _ if slots.len() > 1 => {
                let named = list(slots.iter().map(|slot| self.slot(slot)).collect());
                let is_short = |share: &f64| share * (slots.len() as f64) < 1.0 - NOISE;
                match layout::shares(known, slots, None).iter().any(is_short) {
                    true => {
                        format!("The jobs take turns, and the earlier ones finish first: {named}.")
                    }
                    false => format!("The jobs take turns: {named}."),
                }
            }
            Phase::Enforcing if planner.search.contenders.is_empty() => {
                "Some jobs are made to wait for others.".into()
            }
            _ if self.is_calming() => {
                "All jobs run at once, and give up their CPUs while they wait.".into()
            }
            _ => "All jobs run at once, as under plain Linux.".into(),
        }
    }

    pub(super) fn why(&self) -> String {
        let (known, search) = (&self.scheduler.known, &self.scheduler.planner.search);
        let is_ours = known.snapshot.settings.schedule.is_empty()
            && !Planner::is_fifo(&known.snapshot, &search.contenders);
        let Some((ours, linux)) = search.standing(known).filter(|_| is_ours) else {
            return sentence(&self.reason());
        };
        let part = 100.0 * linux.useful.0 / ours.useful.0;
        let calmed = known.estimate_in(&search.contenders, Way::Calm).filter(|it| it.windows > 0);
        match linux.windows {
            _ if self.is_calming() => "They compete for CPUs, and are not expected to do more by taking turns.".into(),
            _ if let Some(calmed) = calmed.filter(|_| ours.takes_turns()) => {
                let part = 100.0 * calmed.terms.useful.0 / ours.useful.0;
                format!("Running all at once with calm waits was tried, and got about {part:.0}% as much done.")
            }
            _ if ours.is_linux() && ours.windows == 0 => "They compete for CPUs, but are not expected to do more by taking turns.".into(),
            _ if ours.is_linux() => "They compete for CPUs, but taking turns would not get more done.".into(),
            _ if self.is_assumed() => "Their speed cannot be measured here, and jobs that fill their CPUs lose little by turns.".into(),
            _ if ours.useful.0 < linux.useful.0 * (1.0 + known.snapshot.settings.min_gain) => {
                "Running all at once does as much work, but not as their weights or the objective ask.".into()
            }
            0 => format!("Running all at once is expected to get only about {part:.0}% as much done."),
            _ => format!("Running all at once was tried, and got only about {part:.0}% as much done."),
        }
    }
}
