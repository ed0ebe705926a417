//! What fitted processes have reported, from the ledger or from a log, as JSON and as text.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;

use api::base::{row, table, tame_line};
use fit::ledger::WIDTH_LOGS;
use fit::width_log::{Change, Reason, WORDS, Width};
use serde::Serialize;

use super::environment::ledger_path;

/// A table shows only this many of a process's latest changes.
const SHOWN: usize = 12;

#[derive(Serialize)]
pub struct WidthHistory {
    pub pid: u32,
    name: String,
    /// The most that it has been seen to have at once.
    pub busy_threads: Option<u32>,
    /// The most that its pools could have kept busy.
    #[serde(skip)]
    pub most_threads: u32,
    runtimes: Vec<&'static str>,
    /// Oldest first.
    widths: Vec<Step>,
}

#[derive(Serialize)]
struct Step {
    /// Since the command or the process began.
    at_s: f64,
    blas: Option<Threads>,
    openmp: Option<Threads>,
    other: Option<Threads>,
    passive_waits: bool,
}

#[derive(Serialize)]
struct Threads {
    threads: u32,
    reason: &'static str,
    #[serde(skip)]
    in_words: &'static str,
}

impl From<Width> for Threads {
    fn from(Width { threads, reason }: Width) -> Self {
        let (reason, in_words) = match reason {
            Reason::Alone => ("alone", "the CPUs are free"),
            Reason::Quota => ("quota", "a CPU quota"),
            Reason::Peers => ("peers", "other fitted processes are busy"),
            Reason::Outside => ("outside", "other work is using the CPUs"),
            Reason::Callers => ("callers", "several of its own threads are busy"),
            Reason::Asked => ("asked", "the user or the program chose it"),
            Reason::Fixed => ("fixed", "--threads"),
            Reason::Bound => ("bound", "its threads are bound to CPUs"),
            Reason::Counted => ("counted", "the program may count on a thread for each CPU"),
            Reason::Share => ("share", "its job's share of the CPUs"),
            Reason::Idle => ("idle", "it is resting or forking"),
        };
        Self { threads, reason, in_words }
    }
}

fn changes(bytes: &[u8]) -> impl Iterator<Item = Change> {
    let records = bytes.as_chunks::<8>().0.as_chunks::<WORDS>().0;
    records.iter().filter_map(|record| Change::read(record.map(u64::from_ne_bytes)))
}

/// `began` gives the time from which a process's changes count, or `None` to leave it out.
fn histories(bytes: &[u8], began: impl Fn(u32) -> Option<u64>) -> Vec<WidthHistory> {
    let mut by_pid = BTreeMap::<u32, Vec<Change>>::new();
    changes(bytes).for_each(|change| by_pid.entry(change.pid).or_default().push(change));
    let history = |(pid, mut changes): (u32, Vec<Change>)| {
        let began = began(pid)?;
        changes.retain(|change| change.at >= began);
        changes.sort_by_key(|change| change.at);
        let last = *changes.last()?;
        // Loading another runtime is no change of width.
        changes.dedup_by_key(|change| (change.blas, change.openmp, change.other, change.passive));
        let step = |change: &Change| Step {
            at_s: (change.at - began) as f64 / 1e6,
            blas: change.blas.map(Threads::from),
            openmp: change.openmp.map(Threads::from),
            other: change.other.map(Threads::from),
            passive_waits: change.passive,
        };
        // Each pool's first thread is the one that gives it work.
        let threads = |change: &Change| {
            let widths = [change.blas, change.openmp, change.other].into_iter().flatten();
            1 + widths.map(|width| width.threads - 1).sum::<u32>()
        };
        Some(WidthHistory {
            pid,
            name: String::from_utf8_lossy(&last.name).trim_end_matches('\0').into(),
            busy_threads: None,
            most_threads: changes.iter().map(threads).max()?,
            runtimes: last.names().collect(),
            widths: changes.iter().map(step).collect(),
        })
    };
    by_pid.into_iter().filter_map(history).collect()
}

/// The clock of the changes.
pub fn micros_since_boot() -> u64 {
    let now = nix::time::clock_gettime(nix::time::ClockId::CLOCK_BOOTTIME);
    now.map_or(0, |now| std::time::Duration::from(now).as_micros() as u64)
}

/// Every process of a log, with times from when its command `began`.
pub fn in_log(log: &[u8], began: u64) -> Vec<WidthHistory> {
    histories(log, |_| Some(began))
}

/// This user's fitted processes that have a runtime and are running now.
pub fn running() -> Vec<WidthHistory> {
    let mut ledger = Vec::new();
    // There is none until something is fitted.
    let _ = File::open(ledger_path())
        .and_then(|file| file.take(WIDTH_LOGS.end()).read_to_end(&mut ledger));
    histories(ledger.get(WIDTH_LOGS.offset(0) as usize..).unwrap_or_default(), |pid| {
        let stat = procfs::process::Process::new(pid as i32).ok()?.stat().ok()?;
        (stat.state != 'Z').then(|| stat.starttime * 1_000_000 / procfs::ticks_per_second())
    })
}

pub fn text(histories: &[WidthHistory]) -> String {
    let cell = |width: &Option<Threads>| {
        width.as_ref().map_or("-".into(), |w| format!("{} ({})", w.threads, w.in_words))
    };
    let heading = ["pid", "program", "busy", "runtimes", "from", "BLAS threads", "OpenMP threads"];
    let mut rows = vec![Vec::from(heading.map(String::from))];
    let has_others =
        histories.iter().flat_map(|history| &history.widths).any(|it| it.other.is_some());
    rows[0].extend(has_others.then(|| "other threads".into()));
    for history in histories {
        let busy = history.busy_threads.map_or("-".into(), |threads| threads.to_string());
        let mut who =
            row![history.pid, tame_line(&history.name), busy, history.runtimes.join(", ")];
        let earlier = history.widths.len().saturating_sub(SHOWN);
        let mut add = |cells: Vec<String>| {
            rows.push([std::mem::replace(&mut who, row!["", "", "", ""]), cells].concat())
        };
        if earlier > 0 {
            add(row!["", format!("{earlier} earlier changes")]);
        }
        for step in &history.widths[earlier..] {
            let waits = if step.passive_waits { ", sleeping while they wait" } else { "" };
            let mut cells =
                row![format!("{:.2} s", step.at_s), cell(&step.blas), cell(&step.openmp) + waits];
            cells.extend(has_others.then(|| cell(&step.other)));
            add(cells);
        }
    }
    table(rows)
}
