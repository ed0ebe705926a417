//! What can be said before an experiment runs: what it lacks, how long it will take, and how it
//! departs from its paper.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use api::base::{proc_root, row, table, tame_line};
use bytesize::ByteSize;
use serde::Serialize;

use crate::agenda::Trial;
use crate::file::{Experiment, Vm};
use crate::machine::{Machine, on_or_off};
use crate::qemu;
use crate::results::Results;

#[derive(Serialize)]
pub struct Difference {
    pub what: &'static str,
    pub paper: String,
    pub here: String,
}

#[derive(Serialize)]
pub struct Preview {
    pub title: String,
    pub trials: usize,
    pub done: usize,
    pub duration_s: f64,
    pub machine: Machine,
    pub paper: Option<String>,
    pub differences: Vec<Difference>,
    pub other_differences: Vec<String>,
    /// It cannot run until these are mended.
    pub lacks: Vec<String>,
}

pub fn differences(experiment: &Experiment, machine: &Machine) -> Vec<Difference> {
    let Some(paper) = &experiment.paper else { return Vec::new() };
    let time = |time: Duration| humantime::format_duration(time).to_string();
    let mut here: BTreeMap<&str, String> = machine.facts().into_iter().collect();
    here.insert("repeats", experiment.repeats.to_string());
    here.insert("cool-down", time(experiment.cool_down));
    let theirs = [
        ("processor", paper.processor.clone()),
        ("CPUs", paper.cpus.map(|cpus| cpus.to_string())),
        ("SMT", paper.smt.map(|smt| on_or_off(smt).into())),
        ("memory", paper.memory.map(|memory| memory.to_string())),
        ("kernel", paper.kernel.clone()),
        ("hypervisor", paper.hypervisor.clone()),
        ("counters", paper.counters.map(|counters| on_or_off(counters).into())),
        ("energy", paper.energy.clone()),
        ("repeats", paper.repeats.map(|repeats| repeats.to_string())),
        ("cool-down", paper.cool_down.map(time)),
    ];
    let differs = |(what, paper): (&'static str, Option<String>)| {
        let here = here.remove(what).unwrap_or("QEMU".into());
        paper.filter(|paper| *paper != here).map(|paper| Difference { what, paper, here })
    };
    theirs.into_iter().filter_map(differs).collect()
}

/// For the trials that are left: by the same trial in earlier rounds, or else by the mean so far.
pub fn time_left(results: &Results, trials: &[Trial]) -> Duration {
    let variant = |trial: &'_ Trial| trial.id.rsplit_once('-').unwrap_or_default().0.to_owned();
    let ended = results.outcomes.values().filter(|outcome| outcome.failure.is_none());
    let known: BTreeMap<String, f64> = ended.map(|o| (variant(&o.trial), o.took_s)).collect();
    let usual = match known.len() {
        0 => (results.experiment.takes + results.experiment.cool_down).as_secs_f64(),
        count => known.values().sum::<f64>() / count as f64,
    };
    let left = trials.iter().filter(|trial| !results.has(trial));
    let seconds: f64 = left.map(|trial| known.get(&variant(trial)).unwrap_or(&usual)).sum();
    Duration::from_secs(seconds as u64)
}

fn is_installed(program: &str) -> bool {
    let runs = |path: &Path| rustix::fs::access(path, rustix::fs::Access::EXEC_OK).is_ok();
    std::env::split_paths(&qemu::search_path()).any(|dir| runs(&dir.join(program)))
}

/// The guests that these trials boot, by workload, and all that is missing for them to run.
pub fn requirements(
    experiment: &Experiment,
    trials: &[Trial],
    here: &Path,
    guest: &Path,
) -> (BTreeMap<String, Vm>, Vec<String>) {
    let (mut guests, mut lacks, mut most) = (BTreeMap::new(), BTreeSet::new(), 0);
    for trial in trials.iter().filter(|trial| trial.round == 1) {
        let neighbour = experiment.strategy(&trial.strategy).and_then(|s| s.neighbour.as_ref());
        let workloads =
            trial.workloads.iter().chain(neighbour).filter_map(|n| experiment.workload(n));
        let mut memory = 0;
        for (name, vm) in workloads.filter_map(|w| Some((&w.name, w.vm.as_ref()?))) {
            memory += vm.memory.as_u64();
            match qemu::locate(vm, here, guest) {
                Ok(vm) => drop(guests.insert(name.clone(), vm)),
                Err(error) => drop(lacks.insert(error.to_string())),
            }
        }
        most = most.max(memory);
    }
    let programs =
        experiment.needs.iter().map(String::as_str).chain((most > 0).then_some(qemu::QEMU));
    let missing = programs.filter(|program| !is_installed(program));
    lacks
        .extend(missing.map(|program| format!("the program {program} is not on PATH; install it")));
    if let Some(free) = host::memory(proc_root()).map(|m| m.available).filter(|free| *free < most) {
        let (most, free) = (ByteSize(most), ByteSize(free));
        lacks.insert(format!("the guests of one trial need {most}, and {free} is free"));
    }
    (guests, lacks.into_iter().collect())
}

impl Preview {
    pub fn text(&self) -> String {
        let duration = humantime::format_duration(Duration::from_secs_f64(self.duration_s));
        let basis = if self.done > 0 { "by the trials so far" } else { "by the file's estimate" };
        let mut rows = vec![
            row!["experiment", tame_line(&self.title)],
            row!["trials", format!("{}, of which {} are done", self.trials, self.done)],
            row!["duration", format!("about {duration}, {basis}")],
        ];
        rows.extend(
            self.machine.facts().into_iter().map(|(what, fact)| row![what, tame_line(&fact)]),
        );
        let mut parts = vec![table(rows)];
        if let Some(paper) = &self.paper {
            let line = |d: &Difference| row![d.what, tame_line(&d.paper), tame_line(&d.here)];
            let rows =
                [row!["", "paper", "here"]].into_iter().chain(self.differences.iter().map(line));
            let mut lines = vec![format!("Differences from {}:", tame_line(paper)), table(rows)];
            lines
                .extend(self.other_differences.iter().map(|text| format!("- {}", tame_line(text))));
            parts.push(lines.join("\n"));
        }
        parts.join("\n\n")
    }
}
