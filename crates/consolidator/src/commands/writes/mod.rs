//! `writes`: where a running process writes, by the best source that there is.

mod pages;
mod report;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::bail;
use api::base::signals::Signals;
use api::base::{Format, bad, print_report, proc_root};
use clap::{Args, ValueEnum, value_parser};
use nix::sys::signal::Signal;
use pmu::{StoreEvent, Stores};
use procfs::process::Process;

use pages::Pages;
use report::Writes;

/// How often rings are emptied, and new threads followed.
const TICK: Duration = Duration::from_millis(50);
const MOST_INTERVALS: u32 = 100_000;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Source {
    Shim,
    Perf,
    SoftDirty,
    Compare,
}

#[derive(Args)]
pub struct WritesArgs {
    /// The process, with all its threads
    #[arg(long, value_parser = value_parser!(i32).range(1..))]
    pid: i32,
    /// Watch for this long
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Take the working set this often
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    interval: Duration,
    /// Use this source [default: the first of these that works]
    #[arg(long)]
    source: Option<Source>,
    /// Sample page faults instead of stores, by the shim or perf
    #[arg(long)]
    faults: bool,
    #[command(flatten)]
    format: Format,
}

enum WriteSampler {
    Samples(Stores),
    Pages(Pages),
}

fn open(source: Source, faults: bool, process: &Process) -> anyhow::Result<(WriteSampler, String)> {
    let event = if faults { StoreEvent::Faults } else { StoreEvent::Stores };
    let mut stores = match source {
        Source::Shim => Stores::by_shim(event)?,
        Source::Perf => Stores::by_perf(event),
        _ if faults => bail!("it does not see faults"),
        Source::SoftDirty => {
            let about = "the kernel's record of written pages";
            return Ok((WriteSampler::Pages(Pages::by_soft_dirty(process)?), about.into()));
        }
        Source::Compare => {
            let about = "pages whose contents changed; a write of the same bytes is missed";
            return Ok((WriteSampler::Pages(Pages::by_comparing(process)?), about.into()));
        }
    };
    stores.follow(&host::threads(proc_root(), process.pid as u32))?;
    let about = match faults {
        true => "page faults: only the first touch of a page, reads included".into(),
        false => format!("PEBS, one store in {}; rarely written pages are missed", stores.period()),
    };
    Ok((WriteSampler::Samples(stores), about))
}

fn choose(args: &WritesArgs, process: &Process) -> anyhow::Result<(WriteSampler, Writes)> {
    let mut causes = Vec::new();
    let names = ["shim", "perf", "soft-dirty", "compare"];
    for (&source, name) in Source::value_variants().iter().zip(names) {
        if args.source.is_some_and(|wanted| wanted != source) {
            continue;
        }
        match open(source, args.faults, process) {
            Ok((watch, about)) => {
                let mut writes = Writes::new(args.pid, name, about);
                writes.notes = causes;
                return Ok((watch, writes));
            }
            Err(error) => causes.push(format!("{name} is unavailable: {error:#}")),
        }
    }
    Err(bad(format!("cannot watch process {}: {}", args.pid, causes.join("; "))))
}

pub fn main(args: &WritesArgs) -> anyhow::Result<()> {
    if args.interval < TICK || args.duration < TICK {
        return Err(bad(format!("--interval and --duration must be at least {TICK:?}")));
    }
    if args.duration / MOST_INTERVALS > args.interval {
        return Err(bad(format!("--duration may span at most {MOST_INTERVALS} intervals")));
    }
    let pid = args.pid;
    let found = host::Process::open(pid).ok().zip(Process::new(pid).ok());
    let (handle, process) = found.ok_or_else(|| bad(format!("there is no process {pid}")))?;
    let mut maps = process.maps().map_err(|error| {
        bad(format!("cannot watch process {pid}: {error}; run as its user or as root"))
    })?;
    host::raise_descriptor_limit();
    let signals = Signals::catch(&[Signal::SIGINT, Signal::SIGTERM])?;
    let (mut watch, mut writes) = choose(args, &process)?;
    let (began, page) = (Instant::now(), procfs::page_size());
    let (mut due, mut hits) = (args.interval.min(args.duration), BTreeMap::new());
    loop {
        let gone = handle.ends_within(due.saturating_sub(began.elapsed()).min(TICK));
        let now = began.elapsed();
        let last = gone || signals.take().is_some() || now >= args.duration;
        let mut hit = |address: u64| *hits.entry(address / page * page).or_insert(0) += 1;
        match &mut watch {
            WriteSampler::Samples(stores) => {
                stores.drain(&mut hit);
                writes.lost_samples = Some(stores.lost());
                if let Err(error) = stores.follow(&host::threads(proc_root(), pid as u32)) {
                    let note = format!("some threads were not followed: {error}");
                    writes.notes.extend((!writes.notes.contains(&note)).then_some(note));
                }
            }
            WriteSampler::Pages(pages) if last || now >= due => match pages.take(&process) {
                Ok(written) if !gone => written.into_iter().for_each(hit),
                Err(error) if !handle.ends_within(TICK) => return Err(error),
                _ => {
                    writes.notes.push("the process ended, so its last interval is missing".into());
                    break;
                }
            },
            WriteSampler::Pages(_) => {}
        }
        if last || now >= due {
            maps = process.maps().ok().filter(|now| !now.0.is_empty()).unwrap_or(maps);
            writes.add(now.as_secs_f64(), &std::mem::take(&mut hits), &maps.0);
            due = due.saturating_add(args.interval).max(began.elapsed() + TICK).min(args.duration);
        }
        if last {
            break;
        }
    }
    print_report(args.format, &writes, Writes::text)
}
