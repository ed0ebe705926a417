//! What `run` reports at the end. By then the daemon has forgotten the jobs, so this keeps its
//! status from when the most of them were running under a settled schedule.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use api::base::{row, table, tame_line};
use api::client::Client;
use api::client::render::{self, LISTED};
use api::client::watcher::Watcher;
use api::formats::results::Cut;
use api::protocol::{GroupReport, Report, VERSION};
use nix::sys::signal::Signal;
use scheduler::report::{Gain, Gains};
use serde_json::{Value, json};

use super::advice;
use super::output::Trouble;
use super::treatment::Treatments;
use crate::jobs::Job;
use crate::jobs::args::RunArgs;
use crate::jobs::list::{Ends, Jobs};

/// A note of the daemon's is cut at this many columns, since it may name hundreds of jobs.
const WIDEST: usize = 300;

/// The status of a program whose reader has gone.
pub const BROKEN_PIPE: u8 = 128 + Signal::SIGPIPE as u8;

/// Why no more jobs were started.
#[derive(Clone, Copy, PartialEq)]
pub enum Stop {
    Signal(Signal),
    /// The job at this place in the list failed, under `--halt`.
    Failure(usize),
    Output(Trouble),
}

pub struct Summary {
    began: Instant,
    pub wall: Duration,
    /// With how telling it is.
    report: Option<((u8, usize), Report)>,
    last_seen: BTreeMap<String, GroupReport>,
    pub jobs: Jobs,
    /// Standard input had a value that could not be used, or was not read to its end.
    pub(super) has_bad_input: bool,
    pub(super) has_unread_input: bool,
    /// For `--report`.
    pub watcher: Option<Watcher>,
    results: Option<PathBuf>,
    pub stop: Option<Stop>,
    fitting_would_help: bool,
    treatments: Treatments,
}

impl Summary {
    pub(super) fn new(args: &RunArgs) -> Self {
        Self {
            began: Instant::now(),
            wall: Duration::ZERO,
            report: None,
            last_seen: BTreeMap::new(),
            jobs: Jobs::default(),
            has_bad_input: false,
            has_unread_input: false,
            watcher: args.report.as_ref().map(|_| Watcher::default()),
            results: args.results.clone(),
            stop: None,
            fitting_would_help: false,
            treatments: Treatments::default(),
        }
    }

    pub(super) fn observe(&mut self, report: Report, jobs: &Jobs, client: Option<&mut Client>) {
        let names: HashSet<&str> =
            jobs.iter().filter(|job| job.attempts > 0).map(Job::name).collect();
        let is_ours = |name: &str| names.contains(name);
        if let Some((watcher, client)) = self.watcher.as_mut().zip(client) {
            watcher.observe(client, &report, is_ours);
        }
        let ours = report.status.groups.iter().filter(|group| is_ours(&group.status.name));
        self.last_seen.extend(ours.map(|group| (group.status.name.clone(), group.clone())));
        self.fitting_would_help =
            self.fitting_would_help || advice::fitting_would_help(&report, is_ours);
        self.treatments.observe(&report, is_ours);
        let rank = report.worth(is_ours);
        if self.report.as_ref().is_none_or(|(best, _)| rank >= *best) {
            self.report = Some((rank, report));
        }
    }

    /// `held_back` says that some job had to wait for room. Plain Linux would have started it at once.
    pub(super) fn conclude(
        &mut self,
        jobs: Jobs,
        gains: Option<Gains>,
        held_back: bool,
        fits: bool,
    ) {
        (self.wall, self.jobs) = (self.began.elapsed(), jobs);
        (self.treatments.held_back, self.treatments.fits) = (held_back, fits);
        let gains = gains.unwrap_or_default();
        gains.treatments.iter().for_each(|(name, treatment)| self.treatments.add(name, *treatment));
        let Some((_, Report { status, .. })) = &mut self.report else { return };
        // The daemon knows nothing of what fitting has changed, or of jobs that were too brief to be told of.
        let attempts: u32 = self.jobs.iter().map(|job| job.attempts).sum();
        let is_whole = gains.groups == attempts as usize && !fits;
        // Nor does it see the time that we take to start the first job, and to end.
        let part = gains.span_s / self.wall.as_secs_f64();
        let scaled = |gain: Option<Gain>| Some(gain.filter(|_| is_whole)?.scaled(part));
        status.gain = scaled(gains.over_linux).filter(|_| !held_back);
        status.gain_over_serial = scaled(gains.over_serial);
    }

    pub fn report(&self) -> Option<&Report> {
        self.report.as_ref().map(|(_, report)| report)
    }

    /// That of the job that halted the batch, or else of the first listed job that failed.
    pub fn exit_code(&self) -> u8 {
        let (first, unstarted) = match self.stop {
            Some(Stop::Failure(index)) => (Some(&self.jobs[index]), 1),
            Some(Stop::Signal(signal)) => (None, 128 + signal as u8),
            Some(Stop::Output(Trouble::ReaderGone)) => (None, BROKEN_PIPE),
            Some(Stop::Output(Trouble::RelayGone | Trouble::Unwritten(_))) | None => (None, 1),
        };
        let has_lost_reader = self.stop == Some(Stop::Output(Trouble::ReaderGone));
        let mut codes = first
            .into_iter()
            .chain(self.jobs.iter())
            .map(|job| job.outcome.map_or(unstarted, |end| end.code));
        codes.find(|code| *code != 0).unwrap_or(match self.stop {
            _ if has_lost_reader => BROKEN_PIPE,
            Some(Stop::Output(Trouble::Unwritten(_))) => 1,
            _ if self.has_bad_input => 2,
            _ if self.has_unread_input => unstarted,
            _ => 0,
        })
    }

    /// One sentence.
    fn counts(&self) -> String {
        let count = |test: fn(&Job) -> bool| self.jobs.iter().filter(|job| test(job)).count();
        let ends = self.jobs.iter().fold(self.jobs.forgotten, Ends::with);
        let kinds = [
            (ends.succeeded, "succeeded"),
            (ends.done_before, "had succeeded before"),
            (ends.failed, "failed"),
            (count(Job::was_interrupted), "interrupted"),
            (
                count(|job| job.outcome.is_some_and(|end| end.code == 0 && end.cut.is_some())),
                "ended when told to",
            ),
            (count(|job| job.outcome.is_none()), "not started"),
        ];
        let present = kinds.into_iter().filter(|(count, _)| *count > 0);
        present.map(|(count, kind)| format!("{count} {kind}")).collect::<Vec<_>>().join(", ")
    }

    fn row(&self, job: &Job) -> Vec<String> {
        let (code, time) = match job.outcome {
            Some(_) if job.attempts == 0 => ("0".into(), "done before".into()),
            Some(end) => {
                let timeout = if end.cut == Some(Cut::Timeout) { ", timed out" } else { "" };
                (end.code.to_string(), format!("{:.1} s{timeout}", end.wall.as_secs_f64()))
            }
            None => ("-".into(), "not started".into()),
        };
        row![
            job.name(),
            code,
            time,
            render::brief(&job.text()),
            self.treatments.of(job.name()).unwrap_or_default()
        ]
    }

    /// A long batch lists only its failures, and not all of those.
    pub fn text(&self) -> String {
        if self.jobs.is_empty() {
            return "consolidator: there were no values, so nothing was run".into();
        }
        let mut lines = vec![format!(
            "consolidator: finished in {:.1} s: {}",
            self.wall.as_secs_f64(),
            self.counts()
        )];
        let failures: Vec<&Job> = self.jobs.iter().filter(|job| job.has_failed()).collect();
        let listed =
            if self.jobs.len() > LISTED { failures.clone() } else { self.jobs.iter().collect() };
        if !listed.is_empty() {
            let rows = listed.iter().take(LISTED).map(|job| self.row(job));
            lines.push(table([row!["job", "exit", "time", "command"]].into_iter().chain(rows)));
        }
        let unlisted = (listed.len() + self.jobs.forgotten.failed).saturating_sub(LISTED);
        lines.extend((unlisted > 0).then(|| format!("and {unlisted} more failures")));
        lines.extend(match self.stop {
            Some(Stop::Output(Trouble::ReaderGone)) => {
                Some("the reader of the output went away".into())
            }
            Some(Stop::Output(Trouble::Unwritten(errno))) => Some(format!(
                "output was lost, which could not be written: {}",
                std::io::Error::from_raw_os_error(errno)
            )),
            Some(Stop::Output(Trouble::RelayGone)) => {
                Some("cons-relay, which carried the output, was killed".into())
            }
            _ => None,
        });
        lines.extend(self.jobs.iter().any(|job| job.attempts > 0).then(|| self.treatments.text()));
        lines.extend(self.report().and_then(render::gain).map(|gain| format!("That was {gain}.")));
        let notes = self.report().into_iter().flat_map(|report| &report.status.notes);
        let notes = notes.map(String::as_str).chain(self.fitting_would_help.then_some(advice::FIT));
        lines.extend(notes.map(|note| {
            format!("note: {}", console::truncate_str(&tame_line(note), WIDEST, "..."))
        }));
        let shown = |path: &PathBuf| tame_line(&path.to_string_lossy());
        let logs =
            failures.iter().take(LISTED).filter_map(|job| Some((job.name(), job.folder.as_ref()?)));
        lines.extend(
            logs.map(|(name, folder)| format!("the logs of {name} are in {}", shown(folder))),
        );
        let is_unfinished =
            |job: &Job| job.outcome.is_none_or(|end| end.code != 0 || end.cut.is_some());
        lines.extend(match &self.results {
            Some(dir) if self.jobs.iter().any(is_unfinished) => {
                Some(format!("the results are in {}; with --resume, only what has not succeeded runs again", shown(dir)))
            }
            Some(dir) => Some(format!("the results are in {}", shown(dir))),
            None if self.jobs.len() > LISTED && !failures.is_empty() => {
                Some("no logs were kept; --results DIR keeps each job's, and lets --resume run the failures again".into())
            }
            None => None,
        });
        lines.join("\n")
    }

    pub fn json(&self) -> anyhow::Result<Value> {
        let mut object = match self.report() {
            Some(report) => serde_json::to_value(report)?,
            None => json!({
                "version": VERSION, "phase": "off", "meter": null, "energy_source": null,
                "schedule": [self.jobs.iter().map(Job::name).collect::<Vec<_>>()],
            }),
        };
        let mut groups = Vec::new();
        for job in self.jobs.iter() {
            let mut all = self.report().into_iter().flat_map(|report| &report.status.groups);
            let then = all.find(|group| group.status.name == job.name());
            let last = self.last_seen.get(job.name());
            let mut group = match then.or(last) {
                Some(group) => serde_json::to_value(group)?,
                None => json!({"name": job.name(), "pids": []}),
            };
            if let Some(last) = last {
                group["paused_s"] = last.status.paused_s.into();
                group["longest_pause_s"] = last.status.longest_pause_s.into();
            }
            group["command"] = job.text().into();
            group["exit_code"] = job.outcome.map(|end| end.code).into();
            group["wall_s"] = job.outcome.map(|end| end.wall.as_secs_f64()).into();
            group["attempts"] = job.attempts.into();
            group["cut_short"] = serde_json::to_value(job.outcome.and_then(|end| end.cut))?;
            group["results"] = job.folder.as_ref().map(|folder| folder.to_string_lossy()).into();
            groups.push(group);
        }
        object["groups"] = groups.into();
        object["wall_s"] = self.wall.as_secs_f64().into();
        Ok(object)
    }
}
