//! What fitted processes have reported, from the ledger or from a log, as JSON and as text.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::Read;

use api::base::{row, table, tame_line};
use fit::ledger::WIDTH_LOGS;
use fit::width_log::{Change, Reason, WORDS, Width};
use serde::Serialize;

use super::environment::ledger_path;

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
    #[serde(skip)]
    cause: Reason,
}

impl WidthHistory {
    fn all_widths(&self) -> impl Iterator<Item = &Threads> {
        self.widths.iter().flat_map(|step| [&step.blas, &step.openmp, &step.other]).flatten()
    }

    /// The fewest threads that it was left with, if it had to make room on this many CPUs.
    pub fn narrowest(&self, cpus: u32) -> Option<u32> {
        use Reason::{Callers, Outside, Peers, Quota, Share};
        let made_room =
            |width: &&Threads| matches!(width.cause, Quota | Peers | Outside | Callers | Share);
        self.all_widths()
            .filter(made_room)
            .map(|width| width.threads)
            .min()
            .filter(|least| *least < cpus)
    }

    pub fn is_fixed(&self) -> bool {
        self.all_widths().any(|width| width.cause == Reason::Fixed)
    }

    pub fn was_calmed(&self) -> bool {
        self.widths.iter().any(|step| step.passive_waits)
    }
}

impl From<Width> for Threads {
    fn from(Width { threads, reason: cause }: Width) -> Self {
        let (reason, in_words) = match cause {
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
        Self { threads, reason, in_words, cause }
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

/// The processes of the ledger. `began` gives the time from which one's changes count, or `None` to leave it out.
pub fn in_ledger(began: impl Fn(u32) -> Option<u64>) -> Vec<WidthHistory> {
    let mut ledger = Vec::new();
    // There is none until something is fitted.
    let _ = File::open(ledger_path())
        .and_then(|file| file.take(WIDTH_LOGS.end()).read_to_end(&mut ledger));
    histories(ledger.get(WIDTH_LOGS.offset(0) as usize..).unwrap_or_default(), began)
}

/// This user's fitted processes that have a runtime and are running now.
pub fn running() -> Vec<WidthHistory> {
    in_ledger(|pid| {
        let stat = procfs::process::Process::new(pid as i32).ok()?.stat().ok()?;
        (stat.state != 'Z').then(|| stat.starttime * 1_000_000 / procfs::ticks_per_second())
    })
}

/// The first cell of a row that stands for this many processes.
pub fn who(first_pid: u32, count: usize) -> String {
    if count == 1 { first_pid.to_string() } else { format!("{count} processes") }
}

/// The range of some widths, with the reasons for the least of them.
fn range<'a>(widths: impl Iterator<Item = &'a Threads> + Clone) -> Option<String> {
    let working = widths.clone().any(|width| width.cause != Reason::Idle);
    let widths = widths.filter(|width| !working || width.cause != Reason::Idle);
    let counts = widths.clone().map(|width| width.threads);
    let (least, most) = (counts.clone().min()?, counts.max()?);
    let reasons = widths.filter(|width| width.threads == least).map(|width| width.in_words);
    let reasons = Vec::from_iter(BTreeSet::from_iter(reasons)).join("; ");
    Some(format!(
        "{least} ({reasons}){}",
        if most > least { format!(", up to {most}") } else { String::new() }
    ))
}

/// Like processes share a row. With `only_latest`, it has the widths of now, and otherwise all that there have been.
pub fn text(histories: &[WidthHistory], only_latest: bool) -> String {
    let mut kinds = BTreeMap::<_, Vec<&WidthHistory>>::new();
    histories.iter().for_each(|it| kinds.entry((&it.name, &it.runtimes)).or_default().push(it));
    let each = kinds.iter().map(|((name, runtimes), like)| {
        let shown = if only_latest { 1 } else { usize::MAX };
        let steps = like.iter().flat_map(|history| history.widths.iter().rev().take(shown));
        let cell = |of: fn(&Step) -> Option<&Threads>| {
            range(steps.clone().filter_map(of)).unwrap_or("-".into())
        };
        let busy = like.iter().filter_map(|history| history.busy_threads).max();
        row![
            who(like[0].pid, like.len()),
            tame_line(name),
            busy.map_or("-".into(), |threads| threads.to_string()),
            runtimes.join(", "),
            cell(|step| step.blas.as_ref()),
            cell(|step| step.openmp.as_ref()),
            cell(|step| step.other.as_ref()),
            if steps.clone().any(|step| step.passive_waits) { "calm" } else { "-" },
        ]
    });
    let heading = row![
        "pid",
        "program",
        "busy",
        "runtimes",
        "BLAS threads",
        "OpenMP threads",
        "other threads",
        "waits"
    ];
    table([heading].into_iter().chain(each))
}
