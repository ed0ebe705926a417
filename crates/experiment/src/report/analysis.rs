//! Turns trials into figures. Each is worked out within a round, against that round's baseline
//! and runs alone, and only then averaged, so a machine that drifts between rounds cancels out.
//! These types are `results.json`.

use api::client::render;
use scheduler::report::Trial as Scored;
use serde::Serialize;

use super::stats::{Interval, rank_correlation};
use crate::file::{ALONE, Experiment, Mix, PLAIN, Throughput};
use crate::results::{Outcome, Results, WorkloadResult};

/// A partition, with workloads numbered from 1.
pub fn numbered(slots: &[Vec<usize>]) -> String {
    let numbers = |slot: &Vec<usize>| slot.iter().map(|at| (at + 1).to_string()).collect();
    render::schedule(&slots.iter().map(numbers).collect::<Vec<_>>())
}

/// The terms of the daemon's score.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Terms {
    pub score: Option<Interval>,
    pub cpu_usage: Option<Interval>,
    pub useful_work: Option<Interval>,
    pub watts: Option<Interval>,
}

impl Terms {
    pub fn of(scored: &[&Scored]) -> Self {
        let each =
            |term: fn(&Scored) -> Option<f64>| Interval::of(scored.iter().filter_map(|s| term(s)));
        Self {
            score: each(|scored| Some(scored.score)),
            cpu_usage: each(|scored| scored.cpu_usage),
            useful_work: each(|scored| scored.useful_work),
            watts: each(|scored| Some(scored.watts?.0)),
        }
    }
}

#[derive(Debug, Serialize)]
pub struct Member {
    pub workload: String,
    pub throughput: Option<Interval>,
    /// Its throughput over the same when alone.
    pub speed: Option<Interval>,
    /// What the daemon's meter took that to be.
    pub metered_speed: Option<Interval>,
}

/// One strategy, or one partition, over its rounds.
#[derive(Debug, Serialize)]
pub struct Row {
    pub strategy: String,
    pub partition: Option<String>,
    pub rounds: usize,
    pub seconds: Option<Interval>,
    /// Work in a second, over the baseline's.
    pub speedup: Option<Interval>,
    /// The same, over plain Linux's.
    pub speedup_over_linux: Option<Interval>,
    /// The part of the machine that the same work would have taken alone.
    pub true_throughput: Option<Interval>,
    pub joules: Option<Interval>,
    /// Energy for the same work, over the baseline's.
    pub energy_ratio: Option<Interval>,
    pub performance_isolation: Option<Interval>,
    pub fault_isolation: Option<Interval>,
    #[serde(flatten)]
    pub terms: Terms,
    pub stalls: usize,
    pub workloads: Vec<Member>,
    #[serde(skip)]
    pub is_plain: bool,
    #[serde(skip)]
    pub has_neighbour: bool,
}

impl Row {
    pub fn label(&self) -> &str {
        self.partition.as_deref().unwrap_or(&self.strategy)
    }

    /// Whether it belongs among the strategies, as plain Linux always does.
    pub fn is_strategy(&self) -> bool {
        self.partition.is_none() || self.is_plain
    }
}

#[derive(Debug, Serialize)]
pub struct MixFigures {
    pub name: String,
    pub workloads: Vec<String>,
    pub baseline: String,
    pub rows: Vec<Row>,
    /// Of score with true throughput, over the partitions.
    pub rank_correlation: Option<f64>,
    /// Speeds come from the workloads' rates, and not from the time that a trial took.
    pub by_rates: bool,
}

/// The daemon's figures for the partition that was in force, if it measured them.
pub fn scored(outcome: &Outcome) -> Option<&Scored> {
    outcome.seen.as_ref()?.scored()
}

/// Of a strategy's many partitions, plain Linux's stands for it.
fn stands_for(strategy: &str, outcome: &Outcome) -> bool {
    outcome.trial.strategy == strategy
        && outcome.trial.partition.as_ref().is_none_or(|slots| slots.len() == 1)
}

/// The mean of ratios that the isolation indices are. `None` if any is unknown.
fn index(ratios: impl ExactSizeIterator<Item = Option<f64>>) -> Option<f64> {
    let count = ratios.len() as f64;
    Some(ratios.sum::<Option<f64>>()? / count)
}

/// One mix's trials that did not fail.
struct Trials<'a> {
    experiment: &'a Experiment,
    baseline: &'a str,
    plain: &'a str,
    all: Vec<&'a Outcome>,
}

impl Trials<'_> {
    /// The trial of the same round that passes `test`.
    fn beside(&self, outcome: &Outcome, test: impl Fn(&Outcome) -> bool) -> Option<&Outcome> {
        self.all
            .iter()
            .copied()
            .find(|other| other.trial.round == outcome.trial.round && test(other))
    }

    fn alone(&self, outcome: &Outcome, job: &WorkloadResult) -> Option<&WorkloadResult> {
        let is_it =
            |o: &Outcome| o.trial.strategy == ALONE && o.trial.workloads == [&*job.workload];
        self.beside(outcome, is_it)?.jobs.first()
    }

    fn speed(&self, outcome: &Outcome, job: &WorkloadResult) -> Option<f64> {
        Some(job.throughput? / self.alone(outcome, job)?.throughput?)
    }

    fn true_throughput(&self, outcome: &Outcome) -> Option<f64> {
        let useful = |job: &WorkloadResult| {
            let alone = self.alone(outcome, job)?;
            let speed = match self.experiment.steady {
                Some(_) => self.speed(outcome, job)?,
                // It idles once it has ended, and what it did until then is all that counts.
                None => self.speed(outcome, job)? * job.seconds? / outcome.wall_s,
            };
            Some(speed * alone.cpus?)
        };
        Some(outcome.jobs.iter().map(useful).sum::<Option<f64>>()? / outcome.machine.cpus as f64)
    }

    /// Whether its length says how fast its work was done. A workload that gives a rate may run for
    /// a fixed time, whatever it gets done.
    fn is_timed(&self, outcome: &Outcome) -> bool {
        let is_timed = |job: &WorkloadResult| {
            self.experiment
                .workload(&job.workload)
                .is_some_and(|w| w.throughput == Throughput::Time)
        };
        self.experiment.steady.is_none() && outcome.jobs.iter().all(is_timed)
    }

    /// Work in a second, in whatever unit this mix has.
    fn rate(&self, outcome: &Outcome) -> Option<f64> {
        match &outcome.jobs[..] {
            [only] => only.throughput,
            _ if self.is_timed(outcome) => Some(1.0 / outcome.wall_s),
            _ => self.true_throughput(outcome),
        }
    }

    /// A figure over the same of another strategy, in that round.
    fn against(
        &self,
        strategy: &str,
        outcome: &Outcome,
        of: impl Fn(&Outcome) -> Option<f64>,
    ) -> Option<f64> {
        Some(of(outcome)? / of(self.beside(outcome, |other| stands_for(strategy, other))?)?)
    }

    /// Against the same way of scheduling without the neighbour.
    fn fault_isolation(&self, outcome: &Outcome) -> Option<f64> {
        let strategy = |outcome: &Outcome| self.experiment.strategy(&outcome.trial.strategy);
        let faulty = strategy(outcome).filter(|strategy| strategy.neighbour.is_some())?;
        let normal = self.beside(outcome, |other| {
            other.trial.partition == outcome.trial.partition
                && strategy(other).is_some_and(|s| s.neighbour.is_none() && s.is_like(faulty))
        })?;
        index(
            outcome.jobs.iter().zip(&normal.jobs).map(|(a, b)| Some(a.throughput? / b.throughput?)),
        )
    }

    fn row(&self, rounds: &[&Outcome]) -> Row {
        let over = |of: &dyn Fn(&Outcome) -> Option<f64>| {
            Interval::of(rounds.iter().filter_map(|o| of(o)))
        };
        let trial = &rounds[0].trial;
        let member = |(at, workload): (usize, &String)| Member {
            workload: workload.clone(),
            throughput: over(&|o| o.jobs.get(at)?.throughput),
            speed: over(&|o| self.speed(o, o.jobs.get(at)?)),
            metered_speed: over(&|o| Some(scored(o)?.speeds.get(&o.jobs.get(at)?.group)?.0)),
        };
        let cost = |o: &Outcome| Some(o.joules? / o.wall_s / self.rate(o)?);
        Row {
            strategy: trial.strategy.clone(),
            partition: trial.partition.as_deref().map(numbered),
            rounds: rounds.len(),
            seconds: over(&|o| Some(o.wall_s)),
            speedup: over(&|o| self.against(self.baseline, o, |o| self.rate(o))),
            speedup_over_linux: over(&|o| self.against(self.plain, o, |o| self.rate(o))),
            true_throughput: over(&|o| self.true_throughput(o)),
            joules: over(&|o| o.joules),
            energy_ratio: over(&|o| self.against(self.baseline, o, cost)),
            performance_isolation: over(&|o| index(o.jobs.iter().map(|job| self.speed(o, job)))),
            fault_isolation: over(&|o| self.fault_isolation(o)),
            terms: Terms::of(&rounds.iter().filter_map(|o| scored(o)).collect::<Vec<_>>()),
            stalls: rounds.iter().map(|o| o.stalls().count()).sum(),
            workloads: trial.workloads.iter().enumerate().map(member).collect(),
            is_plain: stands_for(self.plain, rounds[0]),
            has_neighbour: rounds[0].neighbour.is_some(),
        }
    }
}

impl MixFigures {
    /// `None` until a trial of the whole mix has ended well.
    pub fn of(results: &Results, mix: &Mix) -> Option<Self> {
        let baseline = &results.experiment.strategies_of(mix).first()?.name;
        let outcomes = results.outcomes.values();
        let all = outcomes.filter(|o| o.trial.mix == mix.name && o.failure.is_none()).collect();
        let plain = results.experiment.plain_of(mix);
        let trials = Trials { experiment: &results.experiment, baseline, plain, all };
        let alike = |a: &&Outcome, b: &&Outcome| {
            (&a.trial.strategy, &a.trial.partition) == (&b.trial.strategy, &b.trial.partition)
        };
        let variants =
            trials.all.chunk_by(alike).filter(|rounds| rounds[0].trial.strategy != ALONE);
        let mut figures = Self {
            name: mix.name.clone(),
            workloads: variants.clone().next()?[0].trial.workloads.clone(),
            // The first of the partitions is the one with a single slot.
            baseline: (variants.clone().find(|rounds| rounds[0].trial.strategy == *baseline))
                .and_then(|rounds| rounds[0].trial.partition.as_ref().map(|_| PLAIN.into()))
                .unwrap_or_else(|| baseline.clone()),
            by_rates: !trials.is_timed(variants.clone().next()?[0]),
            rows: variants.map(|rounds| trials.row(rounds)).collect(),
            rank_correlation: None,
        };
        let pairs = figures.scores().map(|(_, score, truth)| (score.mean, truth.mean));
        figures.rank_correlation = rank_correlation(&pairs.collect::<Vec<_>>());
        Some(figures)
    }

    /// Each partition that ran, with its score and its true throughput.
    pub fn scores(&self) -> impl Iterator<Item = (&str, Interval, Interval)> {
        self.rows.iter().filter_map(|row| {
            Some((row.partition.as_deref()?, row.terms.score?, row.true_throughput?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::agenda::Trial;

    /// A strategy, and each workload's throughput under it.
    type Composed<'a> = (&'a str, &'a [(&'a str, f64)]);

    fn figures(trials: &[Composed]) -> MixFigures {
        let experiment = "steady = '1s'\n[[mix]]\nname = 'm'\n[[strategy]]\nname = 'linux'
            [[strategy]]\nname = 'bombed'\nuse = 'linux'\nneighbour = 'bomb'";
        figures_of(experiment, trials)
    }

    /// Every job takes ten seconds, and the machine's one CPU.
    fn figures_of(experiment: &str, trials: &[Composed]) -> MixFigures {
        let outcome = |(at, (strategy, jobs)): (usize, &Composed)| {
            let workloads = jobs.iter().map(|(name, _)| name.to_string()).collect();
            let job = |(name, rate): &(&str, f64)| WorkloadResult {
                workload: name.to_string(),
                throughput: Some(*rate),
                seconds: Some(10.0),
                cpus: Some(1.0),
                ..WorkloadResult::default()
            };
            let trial = Trial {
                mix: "m".into(),
                strategy: strategy.to_string(),
                workloads,
                ..Trial::default()
            };
            let jobs = jobs.iter().map(job).collect();
            let mut outcome = Outcome { trial, jobs, wall_s: 10.0, ..Outcome::default() };
            outcome.machine.cpus = 1;
            (at.to_string(), outcome)
        };
        let outcomes = trials.iter().enumerate().map(outcome).collect();
        let results = Results { experiment: toml::from_str(experiment).unwrap(), outcomes };
        MixFigures::of(&results, &results.experiment.mixes[0]).unwrap()
    }

    #[test]
    fn workloads_that_run_for_a_fixed_time_are_judged_by_their_rates() {
        let experiment = "[[workload]]\nname = 'w'\ncommand = ':'\nthroughput = 'stress-ng'
            [[mix]]\nname = 'm'\n[[strategy]]\nname = 'linux'\n[[strategy]]\nname = 'turns'";
        let trials: [Composed; 3] = [
            ("linux", &[("w", 20.0), ("w", 30.0)]),
            ("turns", &[("w", 50.0), ("w", 50.0)]),
            (ALONE, &[("w", 100.0)]),
        ];
        let rows = figures_of(experiment, &trials).rows;
        assert_eq!(rows[0].true_throughput.unwrap().mean, 0.5);
        assert_eq!(rows[1].speedup.unwrap().mean, 2.0);
    }

    #[test]
    fn the_verdict_names_the_winner_against_plain_linux_whatever_the_baseline() {
        let experiment = "steady = '1s'\n[[mix]]\nname = 'm'\n[[strategy]]\nname = 'turns'";
        let verdict = |rate| {
            let mix = figures_of(experiment, &[("turns", &[("w", rate)]), (PLAIN, &[("w", 20.0)])]);
            crate::report::verdict::of_all(&[mix])
        };
        assert_eq!(
            verdict(50.0),
            "In a single round, turns won, with 2.50 times the speed of plain Linux."
        );
        assert_eq!(
            verdict(10.0),
            "In a single round, plain Linux won: the next best, turns, had 0.50 times its speed."
        );
    }

    #[test]
    fn a_noisy_leader_hides_no_clear_winner_and_uncompared_mixes_do_not_count() {
        let experiment = "steady = '1s'\n[[mix]]\nname = 'm'\n[[strategy]]\nname = 'turns'";
        let uncompared = || figures_of(experiment, &[("turns", &[("w", 1.0)])]);
        let mut mix = figures_of(
            experiment,
            &[("a", &[("w", 3.0)]), ("b", &[("w", 2.0)]), (PLAIN, &[("w", 1.0)])],
        );
        mix.rows[0].speedup_over_linux = Some(Interval { mean: 3.0, ci95: Some(2.5) });
        let of_all = crate::report::verdict::of_all;
        assert!(
            of_all(&[uncompared(), mix])
                .starts_with("In a single round, b won 1 of 1 mixes, with on average 2.00")
        );
        assert!(of_all(&[uncompared(), uncompared()]).starts_with("Nothing has been compared"));
    }

    #[test]
    fn the_papers_four_servers_have_a_performance_isolation_of_0_72374() {
        let mix = figures(&[
            ("linux", &[("java", 84.502), ("file", 6.3641), ("db", 1456.7), ("web", 0.68518)]),
            (ALONE, &[("java", 100.0)]),
            (ALONE, &[("file", 10.0)]),
            (ALONE, &[("db", 2000.0)]),
            (ALONE, &[("web", 1.0)]),
        ]);
        assert_eq!(format!("{:.5}", mix.rows[0].performance_isolation.unwrap().mean), "0.72374");
    }

    #[test]
    fn the_papers_three_survivors_have_a_fault_isolation_of_0_82() {
        let mix = figures(&[
            ("linux", &[("file", 200.0), ("db", 50.0), ("web", 1000.0)]),
            ("bombed", &[("file", 130.0), ("db", 49.0), ("web", 823.0)]),
        ]);
        assert_eq!(mix.rows[0].fault_isolation, None);
        assert_eq!(mix.rows[1].fault_isolation.unwrap().to_string(), "0.82");
    }
}
