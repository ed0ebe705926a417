//! The tables of `tables.toml`: which fits a PMU, and what its names mean.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use glob::Pattern;
use serde::Deserialize;

use super::formula::Formula;
use crate::description::Pmu;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Event {
    pub sysfs: Vec<String>,
    pub raw: Option<String>,
    pub perf: Vec<String>,
    /// The event that must lead its group.
    pub leader: Option<String>,
    pub cost: Option<usize>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Table {
    pub name: String,
    like: Option<String>,
    cpu: Vec<String>,
    pmu: Vec<String>,
    smt: bool,
    needs: Vec<String>,
    pub proxy: bool,
    pub counters: usize,
    pub events: BTreeMap<String, Event>,
    formulas: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct File {
    table: Vec<Table>,
}

/// Each with what it takes from the one that it is like.
pub(crate) static TABLES: LazyLock<Vec<Table>> = LazyLock::new(|| {
    let written =
        toml::from_str::<File>(include_str!("tables.toml")).expect("a test reads it").table;
    let named =
        |name: &Option<String>| written.iter().find(|other| Some(&other.name) == name.as_ref());
    let whole = |table: &Table| {
        let mut whole = table.clone();
        for base in std::iter::successors(Some(table), |table| named(&table.like)) {
            whole.events = base.events.clone().into_iter().chain(whole.events).collect();
            whole.formulas = base.formulas.clone().into_iter().chain(whole.formulas).collect();
            whole.counters = if whole.counters == 0 { base.counters } else { whole.counters };
        }
        whole
    };
    written.iter().map(whole).collect()
});

pub(crate) fn fits(patterns: &[String], text: &str) -> bool {
    patterns.iter().any(|pattern| Pattern::new(pattern).is_ok_and(|pattern| pattern.matches(text)))
}

impl Table {
    pub fn serves(&self, pmu: &str) -> bool {
        self.pmu.is_empty() || fits(&self.pmu, pmu)
    }

    pub fn fits(&self, pmu: &Pmu) -> bool {
        fits(&self.cpu, &pmu.cpu)
            && self.serves(&pmu.name)
            && (!self.smt || pmu.smt)
            && self.needs.iter().all(|event| pmu.lists(event))
            && self.formula("width", pmu.slots).is_some()
    }

    /// A formula, written out in events alone. `None` if this table cannot give it.
    pub fn formula(&self, name: &str, pmu_slots: Option<f64>) -> Option<Formula> {
        match self.formulas.get(name) {
            Some(text) => {
                Formula::parse(text).ok()?.bind(&mut |term| self.formula(term, pmu_slots))
            }
            None if name == "pmu_slots" => pmu_slots.map(Formula::Number),
            None => self.events.contains_key(name).then(|| Formula::Name(name.into())),
        }
    }

    /// The event that perf, or one of Intel's files, calls this.
    pub fn event_called(&self, called: &str) -> Option<&str> {
        let known = |(name, event): &(&String, &Event)| {
            let unscaled = event.sysfs.iter().filter(|name| *name != "topdown-recovery-bubbles");
            unscaled.chain(&event.perf).chain([*name]).any(|name| name.eq_ignore_ascii_case(called))
        };
        self.events.iter().find(known).map(|(name, _)| name.as_str())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_formula_of_every_table_has_a_meaning() {
        for table in TABLES.iter() {
            assert!(table.like.as_ref().is_none_or(|like| TABLES.iter().any(|t| t.name == *like)));
            // The remainders are there for all, and mean something only where level 2 does.
            let remainders =
                ["light_operations", "machine_clears", "fetch_bandwidth", "core_bound"];
            for name in table.formulas.keys().filter(|name| !remainders.contains(&name.as_str())) {
                assert!(table.formula(name, Some(8.0)).is_some(), "{name} of {}", table.name);
            }
            assert_eq!(table.proxy, table.formula("backend_bound", Some(8.0)).is_none());
        }
    }
}
