//! Reads what `perf stat -x,` prints. An event's name may have commas in it, and the value may
//! follow a time, a CPU or a socket, so it is not plain CSV.

use std::collections::BTreeMap;

use super::table::{TABLES, Table};
use super::{Analysis, Core, Focus, Rates, TREE, Tree};

const PMUS: [&str; 3] = ["cpu_core", "cpu_atom", "cpu_lowpower"];

struct Line<'a> {
    /// The time or the CPU that it is for.
    part: &'a [&'a str],
    pmu: &'static str,
    event: String,
    count: Option<f64>,
    /// The members of one group have the same.
    running: &'a str,
}

fn parse<'a>(fields: &'a [&'a str]) -> Option<Line<'a>> {
    let is_value =
        |field: &str| field.parse::<f64>().is_ok_and(f64::is_finite) || field.starts_with("<not ");
    let at = fields.windows(3).position(|three| {
        is_value(three[0]) && !is_value(three[1]) && !three[2].is_empty() && !is_value(three[2])
    })?;
    let (mut name, mut rest) = (fields[at + 2].to_owned(), fields[at + 3..].iter());
    while name.matches('/').count() % 2 == 1 {
        name = format!("{name},{}", rest.next()?);
    }
    let (pmu, event) = match name.split('/').collect::<Vec<_>>()[..] {
        [pmu, event, _modifiers] => (PMUS.into_iter().find(|known| *known == pmu), event),
        _ => (None, name.as_str()),
    };
    // Privilege levels, as in `cycles:u`, leave the meaning alone.
    let event = event
        .split_once(':')
        .filter(|(_, tail)| tail.chars().all(char::is_alphabetic))
        .map_or(event, |(head, _)| head);
    Some(Line {
        part: &fields[..at],
        pmu: pmu.unwrap_or("cpu"),
        event: event.into(),
        count: fields[at].parse().ok(),
        running: rest.find(|field| field.parse::<u64>().is_ok()).unwrap_or(&""),
    })
}

/// By PMU, its groups. perf has scaled the counts already. Intervals and CPUs are added up, by
/// each event's place among its namesakes.
fn groups(text: &str) -> Result<BTreeMap<&'static str, Vec<Rates>>, String> {
    let rows: Vec<Vec<&str>> =
        text.lines().map(|line| line.split(',').map(str::trim).collect()).collect();
    let mut pmus: BTreeMap<&str, Vec<Rates>> = BTreeMap::new();
    let (mut seen, mut homes, mut group_of) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for line in rows.iter().filter(|row| !row[0].starts_with('#')).filter_map(|row| parse(row)) {
        let place: &mut usize = seen.entry((line.part, line.pmu, line.event.clone())).or_default();
        *place += 1;
        let (Some(count), groups) = (line.count, pmus.entry(line.pmu).or_default()) else {
            continue;
        };
        let home = *homes.entry((line.pmu, line.event.clone(), *place)).or_insert_with(|| {
            let known: Option<usize> = group_of.get(&(line.pmu, line.running)).copied();
            let at =
                known.filter(|at| !groups[*at].contains_key(&line.event)).unwrap_or(groups.len());
            group_of.insert((line.pmu, line.running), at);
            at
        });
        groups.resize_with(groups.len().max(home + 1), Rates::new);
        *groups[home].entry(line.event).or_default() += count;
    }
    if pmus.is_empty() {
        return Err("it has no counts; write it with `perf stat -x, -o FILE`".into());
    }
    Ok(pmus)
}

fn analyse(
    table: &'static Table,
    pmu_slots: Option<f64>,
    pmu: &str,
    focus: &Focus,
    groups: &[Rates],
) -> Analysis {
    let rename = |group: &Rates| {
        group
            .iter()
            .filter_map(|(called, count)| Some((table.event_called(called)?.to_owned(), *count)))
            .collect()
    };
    Tree::new(table, pmu_slots).analyse(
        pmu,
        focus,
        &groups.iter().map(rename).collect::<Vec<Rates>>(),
    )
}

/// Analyses the output of `perf stat -x,`. The microarchitecture is the one that is `named`; or
/// else the one that explains most of the file, this machine's `cores` first. `pmu_slots` is an
/// Arm core's width.
pub fn from_perf_output(
    text: &str,
    named: Option<&str>,
    pmu_slots: Option<f64>,
    cores: &[Core],
    focus: &Focus,
) -> Result<Vec<Analysis>, String> {
    let names = |tables: &mut dyn Iterator<Item = &str>| tables.collect::<Vec<_>>().join(", ");
    if named.is_some_and(|named| TABLES.iter().all(|table| table.name != named)) {
        return Err(format!(
            "--cpu must be one of {}",
            names(&mut TABLES.iter().map(|table| table.name.as_str()))
        ));
    }
    let pmu_slots = pmu_slots.or(cores.first().and_then(|core| core.pmu.slots));
    let mut all = Vec::new();
    for (pmu, groups) in groups(text)? {
        let known = |analysis: &Analysis| {
            analysis.topdown.iter().filter_map(|node| node.fraction).collect::<Vec<f64>>()
        };
        // A table explains a file by the nodes that it can give, and then by the events that it knows.
        let rank = |table: &'static Table| {
            let analysis =
                analyse(table, pmu_slots, pmu, &Focus { depth: 2, branch: None }, &groups);
            let events =
                groups.iter().flat_map(Rates::keys).filter(|e| table.event_called(e).is_some());
            (known(&analysis).len(), events.count())
        };
        let possible = || TABLES.iter().filter(|table| table.serves(pmu));
        let most = possible().map(rank).max().unwrap_or_default();
        // A name is for the kind of core that it fits: a hybrid part has others too.
        let fits = |table: &&'static Table| {
            rank(table) == most || named == Some(&table.name) && rank(table).0 > 0
        };
        let tables: Vec<&'static Table> = possible().filter(fits).collect();
        let mut options: Vec<Analysis> =
            tables.iter().map(|table| analyse(table, pmu_slots, pmu, focus, &groups)).collect();
        let chosen = |option: &Analysis| named == Some(&option.microarchitecture);
        let local = |option: &Analysis| {
            cores.iter().any(|core| {
                core.pmu.name == pmu && core.tree.table.name == option.microarchitecture
            })
        };
        let picked = options.iter().position(chosen).or(options.iter().position(local));
        if picked.is_none() && options.iter().any(|option| known(option) != known(&options[0])) {
            let fitting =
                names(&mut options.iter().map(|option| option.microarchitecture.as_str()));
            return Err(format!(
                "its events fit more than one CPU; give --cpu as one of {fitting}"
            ));
        }
        // Of those that agree, the last claims the least.
        let analysis = options.swap_remove(picked.unwrap_or(options.len() - 1));
        all.extend((most.0 > 0 || analysis.ipc.is_some()).then_some(analysis));
    }
    if focus.branch.is_some() && all.iter().all(|analysis: &Analysis| analysis.topdown.is_empty()) {
        let mut nodes =
            TREE.iter().flat_map(|(top, below)| [*top].into_iter().chain(below.iter().copied()));
        return Err(format!(
            "--branch must be one of those that the CPU has, among {}",
            names(&mut nodes)
        ));
    }
    if all.is_empty() {
        return Err(
            "it has neither top-down events nor instructions and cycles that were counted".into()
        );
    }
    Ok(all)
}
