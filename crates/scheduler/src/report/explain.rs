//! Every partition that was tried for the present groups, with its score and terms.

use std::collections::BTreeMap;

use partitioner::score;
use serde::{Deserialize, Serialize};
use types::{Cpus, Speed, Watts};

use super::view::View;
use crate::groups::group::HELD;
use crate::input::settings::Objective;
use crate::search::evaluation::{Evaluation, Flaw};
use crate::timetable::table::Way;

/// One partition's figures.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Trial {
    /// Its slots. One slot is plain Linux.
    pub schedule: Vec<Vec<String>>,
    /// Whether some slot's groups wait calmly. One slot is then not plain Linux.
    #[serde(default)]
    pub calm: bool,
    /// Each slot's part of the time.
    pub shares: Vec<f64>,
    /// Whether it is the one enforced.
    pub chosen: bool,
    /// CPU usage x useful work / energy, over one second.
    pub score: f64,
    /// The score's standard error, as a part of it.
    pub noise: f64,
    /// CPU time used, as a fraction of the machine.
    pub cpu_usage: Option<f64>,
    /// Work per CPU-second, against running alone.
    pub useful_work: Option<f64>,
    /// The sum of speed x solo CPUs.
    pub useful_cpus: Cpus,
    /// `None` where energy cannot be read.
    pub watts: Option<Watts>,
    /// Each group's speed over a whole cycle.
    pub speeds: BTreeMap<String, Speed>,
    /// Each group's speed under plain Linux over its speed here. `max_slowdown` bounds it.
    pub slowdowns: BTreeMap<String, f64>,
    /// Measured windows of its least measured slot.
    pub windows: u32,
    /// False if some figure is predicted, or assumed for want of a meter.
    pub measured: bool,
    /// The rule that forbids it, if one does.
    pub rejected: Option<String>,
}

/// Why the schedule is what it is.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Explanation {
    /// What was decided, as a plain sentence.
    #[serde(default)]
    pub decision: String,
    /// Why, as another.
    #[serde(default)]
    pub why: String,
    /// The reason that `status` gives.
    pub reason: String,
    /// Whether the schedule is a single slot, in which no group is calmed.
    pub plain_linux_kept: bool,
    /// What is maximised.
    pub objective: Objective,
    /// What the score is divided by: `energy`, or `time` where that cannot be read.
    pub denominator: String,
    /// The most that a group may lose against plain Linux.
    pub max_slowdown: f64,
    /// Plain Linux first, then the others by falling score.
    pub trials: Vec<Trial>,
    /// Windows thrown away because outside load or the groups changed, or a pause did not hold.
    pub discarded_windows: u64,
    /// Groups that are never paused at present, and why.
    pub exempt: BTreeMap<String, String>,
}

impl Explanation {
    /// For groups that have ended. Each is held as it ends, which says nothing of how it ran.
    pub fn forget_holds(&mut self) {
        self.exempt.retain(|_, why| why != HELD);
    }
}

impl View<'_> {
    /// Why the schedule is what it is.
    pub fn explain(&self) -> Explanation {
        let (known, search) = (&self.scheduler.known, &self.scheduler.planner.search);
        let mut trials = Vec::new();
        if let Some((ours, linux)) = search.standing(known) {
            let others =
                search.tried.iter().chain([&linux.slots]).filter(|slots| **slots != ours.slots);
            let mut rotas: Vec<Evaluation> =
                others.filter_map(|slots| Evaluation::of(known, slots, &linux)).collect();
            rotas.push(ours);
            rotas.retain(|judged| !judged.is_linux());
            trials = [&linux].into_iter().chain(&rotas).map(|a| self.trial(a, &linux)).collect();
            trials[1..].sort_by(|a: &Trial, b| b.score.total_cmp(&a.score));
        }
        let exempt = self.groups().filter_map(|(_, group)| {
            Some((group.spec.name.clone(), self.exemption(group)?.to_owned()))
        });
        Explanation {
            decision: self.decision(),
            why: self.why(),
            reason: self.reason(),
            plain_linux_kept: search.incumbent.len() <= 1 && !self.is_calming(),
            objective: known.snapshot.settings.objective,
            denominator: if known.has_energy() && self.user.is_none() { "energy" } else { "time" }
                .to_owned(),
            max_slowdown: known.snapshot.settings.max_slowdown,
            trials,
            discarded_windows: known.discarded,
            exempt: exempt.collect(),
        }
    }

    fn trial(&self, judged: &Evaluation, linux: &Evaluation) -> Trial {
        let capacity = self.scheduler.known.snapshot.machine.capacity.0;
        let power = judged.power.filter(|_| self.user.is_none());
        let speeds = judged.speeds.iter();
        let slowdown = |(id, speed): (_, &Speed)| {
            Some((self.name(id)?, linux.speeds[id].0 / speed.0.max(1e-3)))
        };
        Trial {
            schedule: self.names(&judged.slots),
            calm: judged.ways.contains(&Way::Calm),
            shares: judged.shares.clone(),
            chosen: judged.slots == self.scheduler.planner.search.incumbent
                && (judged.takes_turns()
                    || judged.ways == [self.scheduler.known.way(&judged.slots[0])]),
            score: score(judged.useful, power) / capacity,
            noise: judged.noise,
            cpu_usage: judged.cpus.map(|cpus| cpus.0 / capacity),
            useful_work: judged.cpus.map(|cpus| judged.useful.0 / cpus.0.max(1e-3)),
            useful_cpus: judged.useful,
            watts: power,
            speeds: speeds
                .clone()
                .filter_map(|(id, speed)| Some((self.name(id)?, *speed)))
                .collect(),
            slowdowns: speeds.filter_map(slowdown).collect(),
            windows: judged.windows,
            measured: judged.windows > 0 && !judged.assumed,
            rejected: judged.flaw.map(|flaw| self.rule(flaw)),
        }
    }

    fn rule(&self, flaw: Flaw) -> String {
        let known = &self.scheduler.known;
        match flaw {
            Flaw::SlowerThanLinux => "slower than plain Linux".into(),
            Flaw::Slows(id) | Flaw::Costs(id) if !self.shows(&id) => {
                "unfair to another user".into()
            }
            Flaw::Slows(id) => {
                let (name, most) =
                    (&known.snapshot.groups[&id].spec.name, known.snapshot.settings.max_slowdown);
                format!("slows {name} more than {most}x")
            }
            Flaw::Costs(id) => {
                format!("costs user {} more than 10%", known.snapshot.groups[&id].spec.user)
            }
        }
    }
}
