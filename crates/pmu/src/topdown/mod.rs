//! Top-down analysis as data: which events a kind of core needs, in which groups, and what their
//! counts say. Nothing here opens a counter.

pub(crate) mod formula;
pub(crate) mod perf_output;
mod perfmon;
mod table;

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;

use crate::description::{Code, Description, Pmu};
use formula::Formula;

use table::{TABLES, Table};

/// Levels 1 and 2, which are the same everywhere. Only AMD has the last.
const TREE: [(&str, &[&str]); 5] = [
    ("retiring", &["light_operations", "heavy_operations"]),
    ("bad_speculation", &["branch_mispredicts", "machine_clears"]),
    ("frontend_bound", &["fetch_latency", "fetch_bandwidth"]),
    ("backend_bound", &["memory_bound", "core_bound"]),
    ("smt_contention", &[]),
];
const RATIOS: [&str; 2] = ["ipc", "cache_misses_per_instruction"];
/// Below level 2, a node's children are opened once it has this part of the slots.
const MATTERS: f64 = 0.1;

/// One group's counts, each over the time for which the group was counting.
pub(crate) type Rates = BTreeMap<String, f64>;

#[derive(Clone, Debug)]
struct Node {
    name: String,
    parent: Option<String>,
    level: u8,
    formula: Formula,
}

#[derive(Clone, Debug)]
struct Event {
    code: Code,
    /// In general counters.
    cost: usize,
    leader: Option<String>,
}

/// The part of the tree that is wanted.
#[derive(Clone, Debug)]
pub struct Focus {
    /// The deepest level.
    pub depth: u8,
    /// Only this node, the way to it, and what is below it.
    pub branch: Option<String>,
}

/// One node of the tree.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share {
    /// Such as `memory_bound`.
    pub name: String,
    /// `None` at level 1.
    pub parent: Option<String>,
    /// From 1 to 4.
    pub level: u8,
    /// Its part of the pipeline's slots. `None` if an event was not counted.
    pub fraction: Option<f64>,
}

/// What the counts on one kind of core say.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Analysis {
    /// The PMU's name.
    pub pmu: String,
    /// The table that was used.
    pub microarchitecture: String,
    /// The CPU cannot say where slots are lost, and `retiring` is a stand-in.
    pub proxy: bool,
    /// Instructions for each cycle.
    pub ipc: Option<f64>,
    /// By the kernel's idea of a cache miss, which is mostly one in the last level.
    pub cache_misses_per_instruction: Option<f64>,
    /// Each parent before its children.
    pub topdown: Vec<Share>,
    /// The least part of the time for which a group of events had the counters. On a hybrid CPU,
    /// time on the other kind of core lowers it too.
    pub counted_share: Option<f64>,
}

/// The formulas of one microarchitecture.
#[derive(Clone, Debug)]
pub(crate) struct Tree {
    table: &'static Table,
    /// Each parent before its children.
    nodes: Vec<Node>,
}

/// Takes each count from the group that has most of the formula's events: under multiplexing, an
/// event belongs with the cycles that were counted beside it.
fn value(formula: &Formula, groups: &[Rates]) -> Option<f64> {
    let names = formula.names();
    let has = |group: &&Rates| names.iter().filter(|name| group.contains_key(**name)).count();
    let home = groups.iter().rev().max_by_key(has)?;
    formula
        .value(&|name| [home].into_iter().chain(groups).find_map(|group| group.get(name)).copied())
}

impl Tree {
    fn new(table: &'static Table, pmu_slots: Option<f64>) -> Self {
        let node = |name: &str, parent: Option<&str>| {
            let (formula, level) =
                (table.formula(name, pmu_slots)?, 1 + u8::from(parent.is_some()));
            Some(Node { name: name.into(), parent: parent.map(Into::into), level, formula })
        };
        let family = |(top, children): (&'static str, &'static [&'static str])| {
            node(top, None)
                .into_iter()
                .chain(children.iter().filter_map(move |child| node(child, Some(top))))
        };
        Self { table, nodes: TREE.into_iter().flat_map(family).collect() }
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().find(|node| node.name == name)
    }

    /// Whether `name` is `top`, or below it.
    fn is_within(&self, name: &str, top: &str) -> bool {
        std::iter::successors(self.node(name), |node| self.node(node.parent.as_ref()?))
            .any(|node| node.name == top)
    }

    /// The nodes in focus. Below level 2 they are those on the way to the branch, and the
    /// children of nodes that matter by these counts.
    fn wanted<'a>(
        &'a self,
        focus: &'a Focus,
        groups: &'a [Rates],
    ) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().filter(move |node| {
            let branch = focus.branch.as_deref();
            let named = branch.is_some_and(|b| {
                self.is_within(b, &node.name) || node.parent.as_deref() == Some(b)
            });
            let parent = node.parent.as_ref().and_then(|parent| self.node(parent));
            let matters =
                || parent.and_then(|parent| value(&parent.formula, groups)) >= Some(MATTERS);
            node.level <= focus.depth
                && (named
                    || branch.is_none_or(|b| self.is_within(&node.name, b))
                        && (node.level <= 2 || matters()))
        })
    }

    fn analyse(&self, pmu: &str, focus: &Focus, groups: &[Rates]) -> Analysis {
        let share = |node: &Node| Share {
            name: node.name.clone(),
            parent: node.parent.clone(),
            level: node.level,
            fraction: value(&node.formula, groups).map(|fraction| fraction.max(0.0)),
        };
        let [ipc, cache_misses_per_instruction] =
            RATIOS.map(|name| value(&self.table.formula(name, None)?, groups));
        Analysis {
            pmu: pmu.into(),
            microarchitecture: self.table.name.clone(),
            proxy: self.table.proxy,
            ipc,
            cache_misses_per_instruction,
            topdown: self.wanted(focus, groups).map(share).collect(),
            counted_share: None,
        }
    }
}

/// One kind of core on a machine: its PMU, and the events and formulas for it.
#[derive(Clone, Debug)]
pub struct Core {
    pub(crate) pmu: Pmu,
    tree: Tree,
    events: BTreeMap<String, Event>,
}

/// Events that count together, the leader first.
pub(crate) type Layout = Vec<(String, Code)>;

impl Core {
    /// The kinds of core that a machine has counters for. Most virtual machines have none.
    pub fn all(description: &Description) -> Vec<Self> {
        description.pmus().into_iter().filter_map(Self::new).collect()
    }

    fn new(pmu: Pmu) -> Option<Self> {
        let table = TABLES.iter().find(|table| table.fits(&pmu))?;
        let encode = |(name, event): (&String, &table::Event)| {
            let listed = event.sysfs.iter().find_map(|name| pmu.listed(name));
            let code = listed.or_else(|| pmu.encode(event.raw.as_ref()?))?;
            Some((
                name.clone(),
                Event { code, cost: event.cost.unwrap_or(1), leader: event.leader.clone() },
            ))
        };
        let events: BTreeMap<String, Event> = table.events.iter().filter_map(encode).collect();
        let tree = Tree::new(table, pmu.slots);
        events.contains_key("cycles").then_some(Self { pmu, tree, events })
    }

    /// Its PMU and its table, in words.
    pub fn summary(&self) -> String {
        let levels = self.tree.nodes.iter().map(|node| node.level).max().unwrap_or(0);
        let kind = if self.tree.table.proxy {
            "a proxy for retiring".into()
        } else {
            format!("to level {levels}")
        };
        format!("{}: {}, {kind}", self.pmu.name, self.tree.table.name)
    }

    /// The names of its tree's nodes.
    pub fn nodes(&self) -> impl Iterator<Item = &str> {
        self.tree.nodes.iter().map(|node| node.name.as_str())
    }

    pub(crate) fn formula(&self, name: &str) -> Option<Formula> {
        self.tree.table.formula(name, self.pmu.slots)
    }

    pub(crate) fn code(&self, event: &str) -> Option<Code> {
        self.events.get(event).map(|event| event.code)
    }

    pub(crate) fn analyse(&self, focus: &Focus, groups: &[Rates]) -> Analysis {
        self.tree.analyse(&self.pmu.name, focus, groups)
    }

    /// The groups to open, beyond those that are `open` and have given `rates`. A formula's events
    /// share a group where they fit in one, and groups are filled so that there are few.
    pub(crate) fn layouts(&self, focus: &Focus, open: &[&Layout], rates: &[Rates]) -> Vec<Layout> {
        let room = self.tree.table.counters;
        let cost = |names: &BTreeSet<&str>| {
            names.iter().map(|name| self.events[*name].cost).sum::<usize>()
        };
        let ratios = RATIOS.map(|name| self.formula(name).filter(|_| focus.branch.is_none()));
        let formulas =
            self.tree.wanted(focus, rates).map(|node| &node.formula).chain(ratios.iter().flatten());
        let mut groups: Vec<BTreeSet<&str>> = open
            .iter()
            .map(|group| group.iter().map(|(name, _)| name.as_str()).collect())
            .collect();
        for names in formulas.map(Formula::names) {
            if !names.iter().all(|name| self.events.contains_key(*name)) {
                continue;
            }
            let parts: Vec<BTreeSet<&str>> = match cost(&names) <= room {
                true => vec![names],
                false => names.into_iter().map(|name| BTreeSet::from([name])).collect(),
            };
            for part in parts {
                if groups.iter().any(|group| part.is_subset(group)) {
                    continue;
                }
                match groups[open.len()..]
                    .iter_mut()
                    .find(|group| cost(&(&**group | &part)) <= room)
                {
                    Some(group) => group.extend(part),
                    None => groups.push(part),
                }
            }
        }
        let layout = |names: &BTreeSet<&str>| {
            let leader = names.iter().find_map(|name| self.events[*name].leader.as_deref());
            let members = leader
                .into_iter()
                .chain(names.iter().copied().filter(|name| Some(*name) != leader));
            members.filter_map(|name| Some((name.to_owned(), self.code(name)?))).collect()
        };
        groups[open.len()..].iter().map(layout).collect()
    }
}

#[cfg(test)]
mod tests;
