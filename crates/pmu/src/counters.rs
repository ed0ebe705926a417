//! Counts some threads and all that they start, and analyses the counts.

use std::collections::BTreeSet;
use std::io;
use std::time::Duration;

use perf_event_open::config::{Cpu, Inherit, OnExecve, Opts, Proc};
use serde::Serialize;

use crate::group::{self, CONTEXT_SWITCHES, Events, PAGE_FAULTS, TASK_CLOCK, Totals};
use crate::sampler::SamplerError;
use crate::topdown::{Analysis, Core, Focus, Layout, Rates};

/// One layout, open on each thread.
struct Open {
    /// `None` for the software events.
    core: Option<usize>,
    layout: Layout,
    /// Each with its last reading.
    groups: Vec<(Events, Totals)>,
    /// As of the start of the present interval.
    marked: Totals,
}

/// What was counted in some span of time.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    /// `None`, like the next two, if nothing was counted here.
    pub cpu_s: Option<f64>,
    /// Minor and major.
    pub page_faults: Option<u64>,
    /// `None` also where the kernel's own work may not be counted.
    pub context_switches: Option<u64>,
    /// One for each kind of core.
    pub cores: Vec<Analysis>,
}

/// Counters on a set of threads.
pub struct Counters {
    cores: Vec<Core>,
    focus: Focus,
    open: Vec<Open>,
    /// Whether time in the kernel may be counted.
    kernel: bool,
    /// What could not be counted, and why.
    notes: BTreeSet<String>,
}

impl Open {
    /// Returns why a group could not be read, if one could not. It keeps its last reading.
    fn read(&mut self) -> io::Result<()> {
        let read = |(group, last): &mut (Events, Totals)| group::read(group).map(|now| *last = now);
        self.groups.iter_mut().map(read).fold(Ok(()), Result::and)
    }

    fn totals(&self) -> Totals {
        let mut totals = Totals::default();
        self.groups.iter().for_each(|(_, one)| totals.add(one));
        totals
    }

    /// A group that never had the counters has no data, which is not the same as zeros.
    fn rates(&self, totals: &Totals) -> Option<Rates> {
        let seconds = Some(totals.running).filter(|time| !time.is_zero())?.as_secs_f64();
        let counts = self.layout.iter().zip(&totals.counts);
        Some(counts.map(|((name, _), count)| (name.clone(), *count as f64 / seconds)).collect())
    }
}

impl Counters {
    /// Starts counting these threads; with `from_exec`, only once they or their children exec.
    pub fn open(
        cores: Vec<Core>,
        focus: Focus,
        threads: &[u32],
        from_exec: bool,
    ) -> Result<Self, SamplerError> {
        let mut counters =
            Self { cores, focus, open: Vec::new(), kernel: true, notes: BTreeSet::new() };
        let layout =
            [TASK_CLOCK, PAGE_FAULTS, CONTEXT_SWITCHES].map(|code| (String::new(), code)).to_vec();
        let groups = match counters.attach(&layout, threads, from_exec) {
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                counters.kernel = false;
                counters
                    .notes
                    .insert("only user code is counted; CAP_PERFMON would add the kernel's".into());
                counters.attach(&layout, threads, from_exec)?
            }
            groups => groups?,
        };
        counters.open.push(Open { core: None, layout, groups, marked: Totals::default() });
        counters.widen(|| threads.to_vec(), from_exec);
        Ok(counters)
    }

    fn attach(
        &self,
        layout: &Layout,
        threads: &[u32],
        from_exec: bool,
    ) -> io::Result<Vec<(Events, Totals)>> {
        let codes: Vec<_> = layout.iter().map(|(_, code)| *code).collect();
        let mut options = Opts { inherit: Some(Inherit::NewChild), ..Opts::default() };
        (options.on_execve, options.exclude.kernel) =
            (from_exec.then_some(OnExecve::Enable), !self.kernel);
        let open = |&tid: &u32| {
            let group = group::open(&codes, (Proc(tid), Cpu::ALL).into(), options.clone())?;
            // Enabled only once it is whole, so that all its members count for the same time.
            if !from_exec {
                group.leader().enable()?;
            }
            Ok((group, Totals::default()))
        };
        threads
            .iter()
            .map(open)
            .filter(|group| !group.as_ref().is_err_and(group::is_gone))
            .collect()
    }

    fn of_core(&self, core: usize) -> impl Iterator<Item = &Open> {
        self.open.iter().filter(move |open| open.core == Some(core))
    }

    fn widen(&mut self, threads: impl FnOnce() -> Vec<u32>, from_exec: bool) {
        let threads = std::cell::LazyCell::new(threads);
        for at in 0..self.cores.len() {
            let open: Vec<&Layout> = self.of_core(at).map(|open| &open.layout).collect();
            let rates: Vec<Rates> =
                self.of_core(at).filter_map(|open| open.rates(&open.totals())).collect();
            for layout in self.cores[at].layouts(&self.focus, &open, &rates) {
                let groups = self.attach(&layout, &threads, from_exec).unwrap_or_else(|error| {
                    let names: Vec<&str> = layout.iter().map(|(name, _)| name.as_str()).collect();
                    self.notes.insert(format!("cannot count {}: {error}", names.join(", ")));
                    Vec::new()
                });
                self.open.push(Open { core: Some(at), layout, groups, marked: Totals::default() });
            }
        }
    }

    /// Opens the events below the nodes that have turned out to matter, on the present threads.
    pub fn drill(&mut self, threads: impl FnOnce() -> Vec<u32>) {
        if self.focus.depth > 2 {
            self.read();
            self.widen(threads, false);
        }
    }

    fn read(&mut self) {
        let failures = self.open.iter_mut().filter_map(|open| open.read().err());
        self.notes
            .extend(failures.map(|error| format!("some counts are missing or late: {error}")));
    }

    /// What could not be counted, and why.
    pub fn notes(&self) -> impl Iterator<Item = &String> {
        self.notes.iter()
    }

    /// What has been counted since the last call, or since the start.
    pub fn take(&mut self) -> Counts {
        self.read();
        let interval = |open: &mut Open| {
            let before = std::mem::take(&mut open.marked);
            open.marked = open.totals();
            open.marked.since(&before)
        };
        let totals: Vec<Totals> = self.open.iter_mut().map(interval).collect();
        let analyse = |(at, core): (usize, &Core)| {
            let own =
                || self.open.iter().zip(&totals).filter(move |(open, _)| open.core == Some(at));
            let rates: Vec<Rates> = own().filter_map(|(open, totals)| open.rates(totals)).collect();
            let shares = own()
                .filter(|(_, t)| !t.enabled.is_zero())
                .map(|(_, t)| t.running.div_duration_f64(t.enabled));
            Analysis { counted_share: shares.reduce(f64::min), ..core.analyse(&self.focus, &rates) }
        };
        let software = |at: usize| totals[0].counts.get(at).copied();
        Counts {
            cpu_s: software(0).map(|nanos| Duration::from_nanos(nanos).as_secs_f64()),
            page_faults: software(1),
            context_switches: software(2).filter(|_| self.kernel),
            cores: self.cores.iter().enumerate().map(analyse).collect(),
        }
    }
}
