//! The results directory: `experiment.json`, and a file in `trials/` for each trial that has ended.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Context;
use api::base::bad;
use api::client::watcher::Seen;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::agenda::Trial;
use crate::file::Experiment;
use crate::machine::{Machine, Throttling};

pub const VERSION: u32 = 1;
const HEADER: &str = "experiment.json";

#[derive(Serialize, Deserialize)]
struct Header {
    version: u32,
    /// Mixes are scaled to these.
    cpus: usize,
    experiment: Experiment,
}

/// How a trial went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    pub version: u32,
    pub trial: Trial,
    pub machine: Machine,
    pub began: String,
    /// Booting included.
    pub took_s: f64,
    pub failure: Option<String>,
    /// From the start of the first workload to the end of the last.
    pub wall_s: f64,
    pub joules: Option<f64>,
    pub throttling: Throttling,
    pub jobs: Vec<WorkloadResult>,
    /// The strategy's unmeasured neighbour.
    pub neighbour: Option<WorkloadResult>,
    pub seen: Option<Seen>,
}

impl Outcome {
    /// What the kernels of all its guests reported.
    pub fn stalls(&self) -> impl Iterator<Item = (&WorkloadResult, &String)> {
        let jobs = self.jobs.iter().chain(&self.neighbour);
        jobs.flat_map(|job| job.stalls.iter().map(move |line| (job, line)))
    }
}

/// How one workload of a trial went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct WorkloadResult {
    pub workload: String,
    /// What the daemon calls it.
    pub group: String,
    pub runs: u32,
    /// In its own unit; or, by time, runs a second.
    pub throughput: Option<f64>,
    pub seconds: Option<f64>,
    /// CPU time used in a second.
    pub cpus: Option<f64>,
    /// The stalls and lock-ups that its guest's kernel reported.
    pub stalls: Vec<String>,
    /// What its guest's kernel said of each vulnerability.
    pub mitigations: BTreeMap<String, String>,
}

pub struct Results {
    pub experiment: Experiment,
    /// By the trial's id.
    pub outcomes: BTreeMap<String, Outcome>,
}

fn read<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let unreadable = |cause: String| bad(format!("cannot read {}: {cause}", path.display()));
    let bytes = fs::read(path).map_err(|error| unreadable(error.to_string()))?;
    let value: serde_json::Value = serde_json::from_slice(&bytes)
        .map_err(|e| unreadable(format!("{e}; mend or remove it")))?;
    match value["version"].as_u64() {
        Some(version) if version <= VERSION.into() => {
            T::deserialize(value).map_err(|error| unreadable(error.to_string()))
        }
        _ => Err(unreadable(format!(
            "its version is {}, and this release reads {VERSION}",
            value["version"]
        ))),
    }
}

/// Whole or not at all, even across a power cut.
fn write(path: &Path, value: &impl Serialize) -> anyhow::Result<()> {
    let draft = path.with_extension("new");
    let save = || {
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.sync_all()?;
        fs::rename(&draft, path)
    };
    save().with_context(|| format!("cannot save {}", path.display()))
}

impl Results {
    pub fn read(dir: &Path) -> anyhow::Result<Self> {
        let Header { experiment, .. } = read(&dir.join(HEADER))?;
        let files = fs::read_dir(dir.join("trials")).into_iter().flatten().flatten();
        let files =
            files.map(|entry| entry.path()).filter(|f| f.extension() == Some("json".as_ref()));
        let outcomes = files.map(|file| read::<Outcome>(&file).map(|o| (o.trial.id.clone(), o)));
        Ok(Self { experiment, outcomes: outcomes.collect::<anyhow::Result<_>>()? })
    }

    /// What `dir` holds so far of this experiment. Between runs only its words and its patience
    /// may change, and rounds may be added.
    pub fn resume(dir: &Path, experiment: &Experiment, cpus: usize) -> anyhow::Result<Self> {
        if !dir.join(HEADER).exists() {
            return Ok(Self { experiment: experiment.clone(), outcomes: BTreeMap::new() });
        }
        let essence = |experiment: &Experiment| {
            let mut essence = experiment.clone();
            (essence.repeats, essence.timeout, essence.takes) = Default::default();
            (essence.title, essence.about, essence.paper, essence.needs) = Default::default();
            let guests = essence.workloads.iter_mut().filter_map(|workload| workload.vm.as_mut());
            guests.for_each(|vm| vm.boot_timeout = Default::default());
            // A cap is only patience, unless a command sizes itself by it.
            let text = serde_json::to_string(&essence)?;
            for (name, cap) in [("MEMORY", &mut essence.memory), ("DISK", &mut essence.disk)] {
                if !text.contains(name) {
                    *cap = Default::default();
                }
            }
            serde_json::to_value(essence)
        };
        let header: Header = read(&dir.join(HEADER))?;
        let outcomes = Self::read(dir)?.outcomes;
        // The results have every setting, and the default of this one was once longer.
        let mut migrated = header.experiment.clone();
        let graces = migrated.strategies.iter_mut().map(|strategy| &mut strategy.scheduler.grace);
        graces
            .filter(|grace| **grace == std::time::Duration::from_millis(500))
            .for_each(|grace| *grace = scheduler::Settings::default().grace);
        let saved = [essence(&header.experiment)?, essence(&migrated)?];
        let same = saved.contains(&essence(experiment)?) && header.cpus == cpus;
        if !same && outcomes.values().any(|outcome| outcome.failure.is_none()) {
            return Err(bad(format!(
                "{} holds results of other settings or another number of CPUs; choose another --out",
                dir.display()
            )));
        }
        Ok(Self {
            experiment: experiment.clone(),
            outcomes: if same { outcomes } else { BTreeMap::new() },
        })
    }

    pub fn has(&self, trial: &Trial) -> bool {
        self.outcomes.get(&trial.id).is_some_and(|o| o.trial == *trial && o.failure.is_none())
    }
}

/// The sole right to add to a results directory.
pub struct ResultsDir {
    pub dir: PathBuf,
    _lock: File,
}

impl ResultsDir {
    pub fn open(
        dir: &Path,
        experiment: &Experiment,
        cpus: usize,
    ) -> anyhow::Result<(Self, Results)> {
        let unusable = |cause: &dyn std::fmt::Display| {
            bad(format!("cannot keep results in {}: {cause}; choose another --out", dir.display()))
        };
        let lock =
            fs::create_dir_all(dir).and_then(|()| File::open(dir)).map_err(|e| unusable(&e))?;
        lock.try_lock().map_err(|_| unusable(&"another experiment is running there"))?;
        if !dir.join(HEADER).exists() && fs::read_dir(dir)?.next().is_some() {
            return Err(unusable(&"it holds other files"));
        }
        let results = Results::resume(dir, experiment, cpus)?;
        // Failures under earlier settings have no place among these trials.
        if results.outcomes.is_empty() && dir.join("trials").exists() {
            fs::remove_dir_all(dir.join("trials"))?;
        }
        write(
            &dir.join(HEADER),
            &Header { version: VERSION, cpus, experiment: experiment.clone() },
        )?;
        ["trials", "logs"].iter().try_for_each(|name| fs::create_dir_all(dir.join(name)))?;
        Ok((Self { dir: std::path::absolute(dir)?, _lock: lock }, results))
    }

    pub fn save(&self, outcome: &Outcome) -> anyhow::Result<()> {
        write(&self.dir.join(format!("trials/{}.json", outcome.trial.id)), outcome)
    }

    /// A directory of this name with nothing in it.
    pub fn emptied(&self, name: &str) -> anyhow::Result<PathBuf> {
        let dir = self.dir.join(name);
        let empty = || {
            if dir.exists() {
                fs::remove_dir_all(&dir)?;
            }
            fs::create_dir_all(&dir)
        };
        empty().with_context(|| format!("cannot empty {}", dir.display()))?;
        Ok(dir)
    }
}
