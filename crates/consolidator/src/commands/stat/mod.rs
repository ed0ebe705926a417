//! `stat`: what a command, a process or a group does to the pipeline, the caches and the power draw.

mod report;
mod subject;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Context;
use api::base::signals::Signals;
use api::base::{bad, proc_root, read_text, sys_root};
use api::config::SAMPLE_PERIODS;
use host::IdleClock;
use nix::sys::signal::Signal;
use pmu::{Core, Counters, Description, Energy, Focus, Sampler, Target};
use types::{CpuSet, GroupId, Joules};

use super::args::StatArgs;
use report::{Printer, Stat};
use subject::Subject;

/// How often rings are emptied, energy is read, and deeper events are opened.
const TICK: Duration = Duration::from_millis(200);
/// Seconds of busy time below which the kernel's count of it is mostly rounding.
const LEAST_BUSY: f64 = 0.05;
const LIVE: Duration = Duration::from_secs(1);
const LONGEST: Duration = Duration::from_secs(366 * 86_400);

pub fn main(args: &StatArgs) -> anyhow::Result<u8> {
    if args.sample.is_some_and(|period| !SAMPLE_PERIODS.contains(&period)) {
        return Err(bad("--sample must be from 100us to 10ms"));
    }
    if args.interval.is_some_and(|interval| interval < TICK) {
        return Err(bad(format!("--interval must be at least {TICK:?}")));
    }
    if [args.interval, args.duration].iter().flatten().any(|time| *time > LONGEST) {
        return Err(bad("--interval and --duration may be at most a year"));
    }
    let focus =
        Focus { depth: args.depth, branch: args.branch.as_ref().map(|name| name.to_lowercase()) };
    let mut stat = Stat::default();
    let cores = cores(args, &focus, &mut stat.notes)?;
    let Some(path) = &args.from else { return measure(args, cores, focus, stat) };
    let analyses = pmu::from_perf_output(
        &read_text(path)?,
        args.cpu.as_deref(),
        args.slots.map(f64::from),
        &cores,
        &focus,
    );
    stat.counts.cores =
        analyses.map_err(|cause| bad(format!("cannot use {}: {cause}", path.display())))?;
    Printer::new(args, false)?.print(&stat)?;
    Ok(0)
}

fn cores(args: &StatArgs, focus: &Focus, notes: &mut Vec<String>) -> anyhow::Result<Vec<Core>> {
    let mut cores = Core::all(&Description::read(proc_root(), sys_root()));
    if args.depth > 2 && args.perfmon.is_none() {
        return Err(bad(
            "levels 3 and 4 need Intel's files; give --perfmon a checkout of intel/perfmon",
        ));
    }
    if let Some(dir) = &args.perfmon {
        read_text(&dir.join("mapfile.csv"))?;
        for core in &mut cores {
            let left_out = core.deepen(dir).map_err(bad)?.join(", ");
            notes.extend(
                (!left_out.is_empty()).then(|| format!("left out of Intel's tree: {left_out}")),
            );
        }
    }
    let nodes: Vec<&str> = cores.iter().flat_map(Core::nodes).collect();
    match &focus.branch {
        _ if args.from.is_some() => {}
        _ if cores.is_empty() => notes
            .push("this machine has no hardware counters; most virtual machines have none".into()),
        Some(branch) if !nodes.contains(&branch.as_str()) => {
            return Err(bad(format!("--branch must be one of {}", nodes.join(", "))));
        }
        _ => {}
    }
    Ok(cores)
}

/// The machine's energy and busy time since they were last reported.
struct Machine {
    energy: Option<Energy>,
    cpus: CpuSet,
    idle: Option<Duration>,
    began: Instant,
}

impl Machine {
    fn new(notes: &mut Vec<String>) -> anyhow::Result<Self> {
        let energy =
            Energy::with_every_domain(sys_root()).inspect_err(|e| notes.push(e.to_string())).ok();
        let online = sys_root().join("devices/system/cpu/online");
        let cpus: CpuSet = std::fs::read_to_string(&online)
            .with_context(|| format!("cannot read {}", online.display()))?
            .parse()?;
        Ok(Self {
            energy,
            idle: IdleClock::new(proc_root()).read(&cpus),
            cpus,
            began: Instant::now(),
        })
    }

    /// Call at every tick, as powercap's counters wrap.
    fn tick(&mut self, stat: &mut Stat) {
        self.energy
            .iter_mut()
            .flat_map(Energy::take_domains)
            .flatten()
            .for_each(|domain| stat.add_energy(domain));
    }

    fn conclude(&mut self, stat: &mut Stat) {
        let length = std::mem::replace(&mut self.began, Instant::now()).elapsed();
        let now = IdleClock::new(proc_root()).read(&self.cpus);
        let idle = now
            .zip(std::mem::replace(&mut self.idle, now))
            .map(|(now, then)| now.saturating_sub(then));
        let busy =
            idle.map(|idle| (length * self.cpus.len() as u32).saturating_sub(idle).as_secs_f64());
        let part = stat
            .counts
            .cpu_s
            .zip(busy.filter(|busy| *busy >= LEAST_BUSY))
            .map(|(ours, busy)| (ours / busy).min(1.0));
        let total = stat
            .energy
            .iter()
            .filter(|domain| domain.in_total)
            .map(|domain| domain.joules.0)
            .reduce(|a, b| a + b);
        stat.estimated_joules = total.zip(part).map(|(total, part)| Joules(total * part));
        stat.energy
            .iter_mut()
            .for_each(|domain| domain.watts.0 = domain.joules.0 / length.as_secs_f64());
        stat.wall_s = Some(length.as_secs_f64());
    }
}

fn measure(args: &StatArgs, cores: Vec<Core>, focus: Focus, mut stat: Stat) -> anyhow::Result<u8> {
    let live = args.command.is_empty()
        && args.duration.is_none()
        && args.output.is_none()
        && std::io::stdout().is_terminal();
    let (interval, mut printer) =
        (args.interval.or(live.then_some(LIVE)), Printer::new(args, live)?);
    let mut subject = Subject::find(args)?;
    // Each thread takes a descriptor for each event. The command has been spared this change.
    host::raise_descriptor_limit();
    let signals = Signals::catch(&[Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP])?;
    let cpus = host::cpus(proc_root())?.0;
    let mut sampler =
        args.sample.map(|period| Sampler::open(proc_root(), &cpus, period, &cores)).transpose()?;
    let mut machine = Machine::new(&mut stat.notes)?;
    let count = || Counters::open(cores, focus, &subject.threads(), !args.command.is_empty());
    let mut counters = sampler.is_none().then(count).transpose()?;
    if let Some(failure) = subject.start() {
        return Ok(failure);
    }
    let (began, mut reported) = (Instant::now(), Instant::now());
    loop {
        if let Some(sampler) = &mut sampler {
            sampler.start(&[Target {
                id: GroupId(0),
                pids: subject.pids(),
                threads: subject.threads(),
                cgroup: None,
            }])?;
        }
        let ends = [
            interval.map(|interval| reported + interval),
            args.duration.map(|limit| began + limit),
        ];
        let next = ends.into_iter().flatten().fold(Instant::now() + TICK, Instant::min);
        let status = subject.wait(&signals, next.saturating_duration_since(Instant::now()))?;
        let status =
            status.or(args.duration.is_some_and(|limit| began.elapsed() >= limit).then_some(0));
        sampler.iter_mut().for_each(|sampler| drop(sampler.finish()));
        machine.tick(&mut stat);
        if status.is_some() || interval.is_some_and(|interval| reported.elapsed() >= interval) {
            stat.counts = counters.as_mut().map(Counters::take).unwrap_or_default();
            stat.sampling = sampler.as_ref().map(Sampler::health);
            (stat.at_s, reported) = (Some(began.elapsed().as_secs_f64()), Instant::now());
            machine.conclude(&mut stat);
            stat.notes.extend(
                counters
                    .iter()
                    .flat_map(Counters::notes)
                    .filter(|note| !stat.notes.contains(note))
                    .cloned()
                    .collect::<Vec<_>>(),
            );
            printer.print(&stat)?;
            stat.energy.clear();
        }
        match status {
            Some(status) => return Ok(status),
            None => counters.iter_mut().for_each(|counters| counters.drill(|| subject.threads())),
        }
    }
}
