//! The deeper levels on Intel, from a checkout of Intel's perfmon repository.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::table::fits;
use super::{Core, Event, Formula, Node};
use crate::description::number;

const LARGEST_FILE: u64 = 32 << 20;
const DEEPEST: u8 = 4;
/// The model-specific registers that some events need, the PMU's field for each, and how many
/// counters such an event takes up, since a group may hold only one or two.
const REGISTERS: [(u64, &str, usize); 3] =
    [(0x1a6, "offcore_rsp", 2), (0x3f6, "ldlat", 4), (0x3f7, "frontend", 4)];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Events {
    events: Vec<BTreeMap<String, serde_json::Value>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Metrics {
    metrics: Vec<Metric>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Metric {
    metric_name: String,
    level: u8,
    parent_category: Option<String>,
    events: Vec<Alias>,
    constants: Vec<Alias>,
    formula: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Alias {
    name: String,
    alias: String,
}

fn text(path: &Path) -> Result<String, String> {
    let mut text = String::new();
    match File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_string(&mut text)) {
        Ok(bytes) if bytes as u64 > LARGEST_FILE => {
            Err(format!("{} is larger than the limit of 32 MiB", path.display()))
        }
        Ok(_) => Ok(text.trim_start_matches('\u{feff}').to_owned()),
        Err(error) => Err(format!("cannot read {}: {error}", path.display())),
    }
}

fn json<T: DeserializeOwned>(path: &Path) -> Result<T, String> {
    serde_json::from_str(&text(path)?)
        .map_err(|error| format!("cannot read {}: {error}", path.display()))
}

/// Node names reach terminals and spreadsheets, so they are plain words.
fn word(name: &str) -> String {
    name.chars()
        .map(|c| if c.is_ascii_alphanumeric() { c.to_ascii_lowercase() } else { '_' })
        .collect()
}

impl Core {
    /// The file of one of these kinds that `mapfile.csv` names for this core.
    fn perfmon_file(&self, dir: &Path, map: &str, kinds: &[&str]) -> Option<PathBuf> {
        let role = match self.pmu.name.as_str() {
            "cpu_core" => "Core",
            "cpu_atom" => "Atom",
            "cpu_lowpower" => "LowPower_Atom",
            _ => "",
        };
        let stepped = format!("{}-{:X}", self.pmu.cpu, self.pmu.stepping);
        map.lines().find_map(|line| {
            let fields: Vec<&str> = line.split(',').map(str::trim).collect();
            let [cpu, _, file, kind, ..] = fields[..] else { return None };
            let ours = cpu == self.pmu.cpu || fits(&[cpu.into()], &stepped);
            // A hybrid part whose E-cores are switched off has one PMU, called `cpu`.
            let theirs = fields.get(6).copied().unwrap_or_default();
            let right = theirs == role || (role, theirs) == ("", "Core");
            (ours && right && kinds.contains(&kind)).then(|| dir.join(file.trim_start_matches('/')))
        })
    }

    /// Encodes one of Intel's events, with modifiers such as `:c1:e1`.
    fn perfmon_event(&self, events: &Events, called: &str) -> Option<Event> {
        let mut parts = called.split(':');
        let name = parts.next()?;
        let entry =
            events.events.iter().find(|entry| entry.get("EventName").is_some_and(|n| n == name))?;
        // Where there is a choice of codes, the kernel moves the event from the first.
        let field = |key: &str| number(entry.get(key)?.as_str()?.split(',').next()?);
        let keys = [
            ("event", "EventCode"),
            ("umask", "UMask"),
            ("cmask", "CounterMask"),
            ("inv", "Invert"),
            ("edge", "EdgeDetect"),
            ("any", "AnyThread"),
            ("eq", "Equal"),
        ];
        let mut terms: BTreeMap<&str, u64> =
            keys.iter().filter_map(|(term, key)| Some((*term, field(key)?))).collect();
        *terms.entry("umask").or_default() |= field("UMaskExt").unwrap_or(0) << 8;
        let register = REGISTERS.iter().find(|(index, ..)| field("MSRIndex") == Some(*index));
        terms.extend(register.and_then(|(_, term, _)| Some((*term, field("MSRValue")?))));
        for modifier in parts {
            let prefixes = [
                ("ocr_msr_val=", "offcore_rsp"),
                ("eq", "eq"),
                ("c", "cmask"),
                ("e", "edge"),
                ("i", "inv"),
                ("u", "umask"),
            ];
            let (term, value) = prefixes.iter().find_map(|(prefix, term)| {
                Some((*term, number(modifier.strip_prefix(prefix)?)?))
            })?;
            terms.insert(term, value);
        }
        let terms: Vec<String> = terms
            .iter()
            .filter(|(_, value)| **value != 0)
            .map(|(term, value)| format!("{term}={value}"))
            .collect();
        let room = self.tree.table.counters;
        // Two events that can each use only one counter may want the same.
        let one_counter = entry.get("Counter").and_then(|list| number(list.as_str()?)).is_some();
        let alone = one_counter || field("TakenAlone") == Some(1) || field("AnyThread") == Some(1);
        let cost = if alone { room } else { register.map_or(1, |(.., cost)| room.min(*cost)) };
        Some(Event { code: self.pmu.encode(&terms.join(","))?, cost, leader: None })
    }

    /// Counts are taken for each second of running, so that is the duration.
    fn perfmon_constant(&self, name: &str) -> Option<Formula> {
        Some(Formula::Number(match name {
            "HYPERTHREADING_ON" => self.pmu.smt.into(),
            "THREADS_PER_CORE" => 1.0 + f64::from(self.pmu.smt),
            "DURATIONTIMEINMILLISECONDS" => 1000.0,
            "DURATIONTIMEINSECONDS" => 1.0,
            "SYSTEM_TSC_FREQ" | "TSC" => return Some(Formula::Name("reference_cycles".into())),
            number => number.parse().ok()?,
        }))
    }

    /// Adds the nodes down to level 4 that Intel's files in `dir` have and the table lacks. Returns
    /// the names of those that had to be left out, for needing what cannot be counted here.
    pub fn deepen(&mut self, dir: &Path) -> Result<Vec<String>, String> {
        let map = text(&dir.join("mapfile.csv"))?;
        let file = |kinds| self.perfmon_file(dir, &map, kinds);
        let Some((events, metrics)) = file(&["core", "hybridcore"]).zip(file(&["metrics"])) else {
            return Ok(vec![format!("all for {} of {}", self.pmu.name, self.pmu.cpu)]);
        };
        let (events, Metrics { metrics: mut all }) = (json::<Events>(&events)?, json(&metrics)?);
        all.retain(|metric| (2..=DEEPEST).contains(&metric.level));
        all.sort_by_key(|metric| metric.level);
        let mut left_out = Vec::new();
        for metric in all {
            let (name, parent) =
                (word(&metric.metric_name), metric.parent_category.as_deref().map(word));
            let above =
                parent.as_ref().and_then(|parent| self.tree.node(parent)).map(|node| node.level);
            let Some(level) =
                above.map(|level| level + 1).filter(|_| self.tree.node(&name).is_none())
            else {
                continue;
            };
            let formula = Formula::parse(&metric.formula).map_err(|cause| {
                format!("bad formula for {name} in {}: {cause}", metrics.display())
            })?;
            let formula = formula.bind(&mut |alias| {
                let find = |all: &[Alias]| {
                    all.iter().find(|one| one.alias == alias).map(|one| one.name.clone())
                };
                let Some(called) = find(&metric.events) else {
                    return self.perfmon_constant(
                        &find(&metric.constants).unwrap_or_else(|| alias.into()),
                    );
                };
                let called = called.trim_end_matches(":perf_metrics");
                let name = self.tree.table.event_called(called).unwrap_or(called).to_owned();
                if !self.events.contains_key(&name) {
                    self.events.insert(name.clone(), self.perfmon_event(&events, called)?);
                }
                Some(Formula::Name(name))
            });
            let Some(percent) = formula else {
                left_out.push(name);
                continue;
            };
            let formula = Formula::Apply("/", [percent, Formula::Number(100.0)].into());
            let is_kin = |node: &Node| {
                parent.as_ref().is_some_and(|parent| self.tree.is_within(&node.name, parent))
            };
            let after = self.tree.nodes.iter().rposition(is_kin).map_or(0, |at| at + 1);
            self.tree.nodes.insert(after, Node { name, parent, level, formula });
        }
        Ok(left_out)
    }
}
