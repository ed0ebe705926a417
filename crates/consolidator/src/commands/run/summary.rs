//! What `run` reports at the end. By then the daemon has forgotten the jobs, so this keeps its
//! status from when the most of them were running under a settled schedule.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Context;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::advice;
use super::jobs::{Job, State};
use crate::base::input::bad;
use crate::base::output::{row, table, tame_line};
use crate::client::render;
use crate::client::watcher::Watcher;
use crate::experiment::report::Ended;
use crate::protocol::messages::{GroupReport, Report, VERSION};

pub struct Summary {
    began: Instant,
    pub wall: Duration,
    /// With how telling it is.
    report: Option<((u8, usize), Report)>,
    last_seen: BTreeMap<String, GroupReport>,
    pub outcomes: Vec<Ended>,
    /// For `--report`.
    pub watcher: Option<Watcher>,
    interrupted: Option<Signal>,
    fitting_would_help: bool,
}

/// Opens a file before any job runs, and leaves what it holds until the end.
pub fn open(path: &Path, what: &str) -> anyhow::Result<File> {
    let file = File::options().append(true).create(true).open(path);
    file.map_err(|error| bad(format!("cannot write the {what} {}: {error}", path.display())))
}

impl Summary {
    pub(super) fn new(watcher: Option<Watcher>) -> Self {
        let (last_seen, outcomes) = Default::default();
        Self {
            began: Instant::now(),
            wall: Duration::ZERO,
            report: None,
            last_seen,
            outcomes,
            watcher,
            interrupted: None,
            fitting_would_help: false,
        }
    }

    pub(super) fn observe(&mut self, report: Report, jobs: &[Job]) {
        let is_ours = |name: &str| jobs.iter().any(|job| job.registration.name == name);
        let ours = report.status.groups.iter().filter(|group| is_ours(&group.status.name));
        self.last_seen.extend(ours.map(|group| (group.status.name.clone(), group.clone())));
        self.fitting_would_help =
            self.fitting_would_help || advice::fitting_would_help(&report, is_ours);
        let rank = report.worth(is_ours);
        if self.report.as_ref().is_none_or(|(best, _)| rank >= *best) {
            self.report = Some((rank, report));
        }
    }

    pub(super) fn conclude(&mut self, jobs: &[Job], interrupted: Option<Signal>) {
        let outcome = |job: &Job| Ended {
            name: job.registration.name.clone(),
            command: job.command.clone(),
            end: if let State::Ended(code, wall) = job.state { Some((code, wall)) } else { None },
        };
        self.outcomes = jobs.iter().map(outcome).collect();
        (self.wall, self.interrupted) = (self.began.elapsed(), interrupted);
    }

    pub fn report(&self) -> Option<&Report> {
        self.report.as_ref().map(|(_, report)| report)
    }

    /// That of the first listed job that failed.
    pub fn exit_code(&self) -> u8 {
        let cut_short = self.interrupted.map_or(1, |signal| 128 + signal as u8);
        let mut codes = self.outcomes.iter().map(|job| job.end.map_or(cut_short, |(code, _)| code));
        codes.find(|code| *code != 0).unwrap_or(0)
    }

    pub fn text(&self) -> String {
        let line = |job: &Ended| {
            let (code, time) = match job.end {
                Some((code, wall)) => (code.to_string(), format!("{:.1} s", wall.as_secs_f64())),
                None => ("-".into(), "not started".into()),
            };
            let command = tame_line(&job.command);
            row![job.name, code, time, console::truncate_str(&command, 60, "...")]
        };
        let rows = [row!["job", "exit", "time", "command"]]
            .into_iter()
            .chain(self.outcomes.iter().map(line));
        let mut lines = vec![
            format!("consolidator: finished in {:.1} s", self.wall.as_secs_f64()),
            table(rows),
        ];
        lines.extend(self.report().map(render::verdict));
        lines.extend(self.fitting_would_help.then(|| format!("advice    {}", advice::FIT)));
        lines.join("\n")
    }

    fn json(&self) -> anyhow::Result<Value> {
        let mut object = match self.report() {
            Some(report) => serde_json::to_value(report)?,
            None => json!({
                "version": VERSION, "phase": "off", "meter": null, "energy_source": null,
                "schedule": [self.outcomes.iter().map(|job| &job.name).collect::<Vec<_>>()],
            }),
        };
        let mut groups = Vec::new();
        for job in &self.outcomes {
            let mut all = self.report().into_iter().flat_map(|report| &report.status.groups);
            let then = all.find(|group| group.status.name == job.name);
            let last = self.last_seen.get(&job.name);
            let mut group = match then.or(last) {
                Some(group) => serde_json::to_value(group)?,
                None => json!({"name": job.name, "pids": []}),
            };
            if let Some(last) = last {
                group["paused_s"] = last.status.paused_s.into();
                group["longest_pause_s"] = last.status.longest_pause_s.into();
            }
            group["command"] = job.command.as_str().into();
            group["exit_code"] = job.end.map(|(code, _)| code).into();
            group["wall_s"] = job.end.map(|(_, wall)| wall.as_secs_f64()).into();
            groups.push(group);
        }
        object["groups"] = groups.into();
        object["wall_s"] = self.wall.as_secs_f64().into();
        Ok(object)
    }

    pub fn write(&self, file: File) -> anyhow::Result<()> {
        replace(file, &format!("{:#}", self.json()?)).context("cannot write the summary")
    }
}

pub fn replace(mut file: File, text: &str) -> std::io::Result<()> {
    if file.metadata()?.is_file() {
        file.set_len(0)?;
    }
    writeln!(file, "{text}")
}
