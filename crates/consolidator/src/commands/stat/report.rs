//! What `stat` prints: text, JSON lines or CSV.

use std::fs::File;
use std::io::Write;

use api::base::sink::{self, Sink};
use api::base::{print, row, table, tame_line};
use pmu::{Counts, Domain, Health};
use serde::Serialize;
use types::{Joules, Watts};

use crate::commands::args::StatArgs;

const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct DomainUse {
    domain: String,
    pub joules: Joules,
    pub watts: Watts,
    /// It is a package or DRAM. The others overlap those.
    pub in_total: bool,
}

#[derive(Serialize)]
pub struct Stat {
    version: u32,
    /// When this span ended, and how long it was.
    pub at_s: Option<f64>,
    pub wall_s: Option<f64>,
    #[serde(flatten)]
    pub counts: Counts,
    /// The whole machine's.
    pub energy: Vec<DomainUse>,
    /// The machine's total, split by CPU time. It is not a measurement.
    pub estimated_joules: Option<Joules>,
    /// Since the start.
    pub sampling: Option<Health>,
    pub notes: Vec<String>,
}

impl Default for Stat {
    fn default() -> Self {
        let (at_s, wall_s, counts, energy, estimated_joules, sampling, notes) = Default::default();
        Self { version: VERSION, at_s, wall_s, counts, energy, estimated_joules, sampling, notes }
    }
}

/// Its scope, its name, its depth in the tree, its value and its unit.
type Figure = (String, String, usize, Option<f64>, &'static str);

impl Stat {
    pub fn add_energy(&mut self, Domain { name, joules, in_total, .. }: Domain) {
        match self.energy.iter_mut().find(|used| used.domain == name) {
            Some(used) => used.joules.0 += joules.0,
            None => {
                self.energy.push(DomainUse { domain: name, joules, watts: Watts(0.0), in_total })
            }
        }
    }

    fn figures(&self) -> Vec<Figure> {
        let mut all: Vec<Figure> = Vec::new();
        let mut add = |scope: &str, name: &str, value: Option<f64>, unit| {
            all.extend(value.map(|value| (scope.into(), name.into(), 0, Some(value), unit)));
        };
        let whole = |count: Option<u64>| count.map(|count| count as f64);
        add("job", "wall_time", self.wall_s, "s");
        add("job", "cpu_time", self.counts.cpu_s, "s");
        add("job", "page_faults", whole(self.counts.page_faults), "");
        add("job", "context_switches", whole(self.counts.context_switches), "");
        add("job", "estimated_energy", self.estimated_joules.map(|joules| joules.0), "J");
        for used in &self.energy {
            add(&used.domain, "energy", Some(used.joules.0), "J");
            add(&used.domain, "power", Some(used.watts.0), "W");
        }
        if let Some(health) = self.sampling {
            for (name, count) in [
                ("samples", health.samples),
                ("lost", health.lost),
                ("throttled", health.throttled),
            ] {
                add("sampling", name, whole(Some(count)), "");
            }
        }
        for core in &self.counts.cores {
            let scope = format!("{} ({})", core.pmu, core.microarchitecture);
            let mut add = |name: &str, depth, value, unit| {
                all.push((scope.clone(), name.into(), depth, value, unit))
            };
            add("ipc", 0, core.ipc, "ratio");
            add("cache_misses_per_instruction", 0, core.cache_misses_per_instruction, "ratio");
            for share in &core.topdown {
                let name = format!("{}{}", share.name, if core.proxy { "_proxy" } else { "" });
                add(
                    &name,
                    usize::from(share.level - 1),
                    share.fraction.map(|part| 100.0 * part),
                    "%",
                );
            }
            core.counted_share
                .into_iter()
                .for_each(|part| add("time_counted", 0, Some(100.0 * part), "%"));
        }
        all
    }

    fn text(&self) -> String {
        let line = |(scope, name, depth, value, unit): Figure| {
            let shown = match (value, unit) {
                (None, _) => "not counted".into(),
                (Some(value), "") => format!("{value:.0}"),
                (Some(value), "ratio") => format!("{value:.4}"),
                (Some(value), "%") => format!("{value:.1}%"),
                (Some(value), unit) => format!("{value:.3} {unit}"),
            };
            row![scope, format!("{}{name}", "  ".repeat(depth)), shown]
        };
        let estimate =
            "estimated_energy is the machine's, split by CPU time: an estimate, not a measurement";
        let notes =
            self.notes.iter().map(String::as_str).chain(self.estimated_joules.map(|_| estimate));
        let notes = notes.map(|note| format!("note: {}", tame_line(note)));
        [table(self.figures().into_iter().map(line))]
            .into_iter()
            .chain(notes)
            .collect::<Vec<_>>()
            .join("\n")
    }

    /// Every name is the kernel's or a plain word, so no cell needs quoting or can be a formula.
    fn csv(&self) -> String {
        let number = |value: Option<f64>| value.map_or(String::new(), |value| value.to_string());
        let line = |(scope, name, _, value, unit): Figure| {
            format!("{},{scope},{name},{},{unit}", number(self.at_s), number(value))
        };
        self.figures().into_iter().map(line).collect::<Vec<_>>().join("\n")
    }
}

pub struct Printer<'a> {
    args: &'a StatArgs,
    file: Option<File>,
    /// Each report replaces the last on the screen.
    live: bool,
    printed: bool,
}

impl<'a> Printer<'a> {
    pub fn new(args: &'a StatArgs, live: bool) -> anyhow::Result<Self> {
        let create = |path| anyhow::Ok(Sink::open(path, "report", sink::PUBLIC)?.begin()?);
        Ok(Self {
            args,
            file: args.output.as_deref().map(create).transpose()?,
            live,
            printed: false,
        })
    }

    pub fn print(&mut self, stat: &Stat) -> anyhow::Result<()> {
        let first = !std::mem::replace(&mut self.printed, true);
        let text = match (self.args.format.json, self.args.csv) {
            (true, _) => serde_json::to_string(stat)?,
            (_, true) => format!(
                "{}{}",
                if first { "at_s,scope,metric,value,unit\n" } else { "" },
                stat.csv()
            ),
            _ if self.live => console::Term::stdout().clear_screen().map(|()| stat.text())?,
            _ => format!("{}{}", if first { "" } else { "\n" }, stat.text()),
        };
        match &mut self.file {
            Some(file) => Ok(writeln!(file, "{text}")?),
            None => print(text),
        }
    }
}
