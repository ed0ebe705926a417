//! The interference model: predicts each group's speed in a slot that has never run.
//!
//! ```text
//! ln(speed / fair share) = offset + cliff * [oversubscribed] + slope * ln(load)
//!                        + sum over slot-mates j of (sensitivity + pair[j]) * share of j
//! ```
//!
//! Each group has its own coefficients, fitted by ridge regression. The fit is coordinate descent
//! on the dual: one step costs no more than one prediction, so it can stop at any point, and a
//! window or a group can be taken out exactly.

use std::collections::{BTreeMap, VecDeque};

use types::{CpuSet, Cpus, GroupId, Speed};

/// Prior variances of offset, cliff, slope and sensitivity.
const PRIOR: [f64; 4] = [0.003, 0.3, 0.1, 0.02];
const PAIR_PRIOR: f64 = 0.2;
/// What a pair is expected to lose for each level at which it cannot be apart. It only decides between slots that are otherwise alike.
const NEARNESS: f64 = 0.03;
/// Variance of one reading of ln(speed), and what oversubscription adds to it.
const NOISE: f64 = 0.005;
const CROWDED_NOISE: f64 = 0.02;
/// The oversubscription at which a barrier job has lost most of what it will lose.
const CLIFF_WIDTH: f64 = 0.4;
/// An excess of less than this many CPUs is an error of measurement.
const ROUNDING: f64 = 0.1;
const LEAST_SPEED: f64 = 0.02;
const MOST_SPEED: f64 = 2.0;
const WINDOWS_PER_GROUP: usize = 32;
/// Bounds on the refitting that one new window sets off.
const REFIT_PAIRS: usize = 300_000;
const REFIT_PASSES: usize = 20;

/// What has been learnt about every group.
#[derive(Debug)]
pub struct Model {
    columns: BTreeMap<GroupId, usize>,
    /// By column. A departed group's column goes to the next arrival.
    rows: Vec<Row>,
    windows: VecDeque<Vec<Reading>>,
    cursor: usize,
    cpus: usize,
    capacity: Cpus,
    /// The caches, and the NUMA nodes, where there are several.
    levels: Vec<Vec<CpuSet>>,
}

#[derive(Clone, Debug, Default)]
struct Row {
    solo: f64,
    allowed: CpuSet,
    /// One over the number of its CPUs.
    narrowness: f64,
    ran_alone: bool,
    /// The spin that is expected of it, apart from what the windows say.
    spin: f64,
    own: [f64; 4],
    pair: Vec<f64>,
    /// By column: the part of each group's load that falls on one of this group's CPUs.
    overlap: Vec<f64>,
    /// By column: the part of `pair` that is expected from where the two can run.
    nearness: Vec<f64>,
    /// By level: the domains that it may use, and how many of them it needs.
    reach: Vec<(CpuSet, usize)>,
}

/// One group's speed in one window.
#[derive(Debug)]
struct Reading {
    column: usize,
    /// The part of the machine that it took up.
    share: f64,
    features: [f64; 4],
    target: f64,
    dual: f64,
}

/// Predicts slots made of the groups that it was built for, named by their index in that list.
#[derive(Debug)]
pub struct Predictor<'a> {
    model: &'a Model,
    columns: Vec<usize>,
}

impl Model {
    /// An empty model of a machine with this many CPUs.
    pub fn new(cpus: usize) -> Self {
        let (columns, rows, windows) = Default::default();
        Self {
            columns,
            rows,
            windows,
            cursor: 0,
            cpus,
            capacity: Cpus(cpus as f64),
            levels: Vec::new(),
        }
    }

    /// Says how much of the machine's `cpus` is left for the groups, after quota and other load.
    pub fn set_capacity(&mut self, cpus: usize, capacity: Cpus) {
        (self.cpus, self.capacity) = (cpus, capacity);
    }

    /// Says which CPUs share a cache or a node, as one list of domains for each. Of slots that are otherwise
    /// alike, those whose groups fit on separate ones are then expected to do best.
    pub fn set_domains(&mut self, mut levels: Vec<Vec<CpuSet>>) {
        levels.retain(|domains| domains.len() > 1);
        self.levels = levels;
    }

    /// Brings up to date what is expected of a group beside each other one.
    fn place(&mut self, column: usize) {
        let Row { solo, allowed, .. } = &self.rows[column];
        let reach = |domains: &Vec<CpuSet>| {
            let usable: CpuSet = (0..)
                .zip(domains)
                .filter(|(_, cpus)| cpus.shared(allowed) > 0)
                .map(|(at, _)| at)
                .collect();
            let needed = (solo - ROUNDING) * usable.len() as f64 / allowed.len().max(1) as f64;
            (usable, needed.ceil().max(1.0) as usize)
        };
        let reach: Vec<(CpuSet, usize)> = self.levels.iter().map(reach).collect();
        if reach == self.rows[column].reach {
            return;
        }
        self.rows[column].reach = reach;
        for other in (0..self.rows.len()).filter(|other| *other != column) {
            let levels = self.rows[column].reach.iter().zip(&self.rows[other].reach);
            let meet =
                |((ours, we_need), (theirs, they_need)): &(&(CpuSet, usize), &(CpuSet, usize))| {
                    we_need + they_need > ours.len() + theirs.len() - ours.shared(theirs)
                };
            let expected = -NEARNESS * levels.filter(meet).count() as f64;
            for (row, mate) in [(column, other), (other, column)] {
                let row = &mut self.rows[row];
                row.pair[mate] += expected - std::mem::replace(&mut row.nearness[mate], expected);
            }
        }
    }

    /// Adds a group, or updates what it uses alone and where it may run.
    pub fn set_group(&mut self, id: GroupId, solo: Cpus, allowed: &CpuSet) {
        let column = self.columns.get(&id).copied().unwrap_or_else(|| {
            let free = self.rows.iter().position(|row| row.allowed.is_empty());
            free.unwrap_or(self.rows.len())
        });
        self.columns.insert(id, column);
        let width = self.rows.len().max(column + 1);
        self.rows.resize_with(width, Row::default);
        self.rows[column].solo = solo.0;
        if self.rows[column].allowed == *allowed && !allowed.is_empty() {
            return self.place(column);
        }
        self.rows[column].narrowness = 1.0 / allowed.len().max(1) as f64;
        self.rows[column].allowed = allowed.clone();
        for row in &mut self.rows {
            row.pair.resize(width, 0.0);
            row.overlap.resize(width, 0.0);
            row.nearness.resize(width, 0.0);
        }
        for other in 0..width {
            let theirs = &self.rows[other].allowed;
            let overlap =
                allowed.shared(theirs) as f64 / (allowed.len() * theirs.len()).max(1) as f64;
            self.rows[other].overlap[column] = overlap;
            self.rows[column].overlap[other] = overlap;
        }
        self.place(column);
    }

    /// Expects a group to get `2^-spin` of its share's worth at twice the load that fits. Half of that loss
    /// comes with the first threads too many. Windows correct this.
    pub fn expect_spin(&mut self, id: GroupId, spin: f64) {
        let Some(&column) = self.columns.get(&id) else { return };
        let row = &mut self.rows[column];
        let change = spin - std::mem::replace(&mut row.spin, spin);
        row.own[1] -= change * std::f64::consts::LN_2 / 2.0;
        row.own[2] -= change / 2.0;
    }

    /// Drops a group, and keeps what its windows taught about the others.
    pub fn forget(&mut self, id: GroupId) {
        let Some(column) = self.columns.remove(&id) else { return };
        for window in &mut self.windows {
            let Some(at) = window.iter().position(|r| r.column == column) else { continue };
            let gone = window.swap_remove(at);
            for reading in window {
                reading.target -= self.rows[reading.column].pair[column] * gone.share;
            }
        }
        self.rows.iter_mut().for_each(|row| (row.pair[column], row.nearness[column]) = (0.0, 0.0));
        let row = &mut self.rows[column];
        (row.allowed, row.ran_alone, row.spin, row.own, row.reach) = Default::default();
        row.pair.fill(0.0);
        row.nearness.fill(0.0);
    }

    /// Learns from one window in which exactly these groups ran. Unknown groups are ignored.
    pub fn observe(&mut self, speeds: &[(GroupId, Speed)]) {
        let known = speeds.iter().filter_map(|(id, speed)| Some((*self.columns.get(id)?, speed.0)));
        let (columns, speeds): (Vec<usize>, Vec<f64>) = known.unzip();
        if let [only] = columns[..] {
            self.rows[only].ran_alone = true;
        }
        let demand = self.demand(&columns);
        let scale = 1.0 / demand.max(self.capacity.0);
        let window = columns.iter().zip(speeds).map(|(&column, speed)| {
            let row = &self.rows[column];
            let pressure =
                columns.iter().map(|&other| row.overlap[other] * self.rows[other].solo).sum();
            let (fair, features) = self.situation(column, pressure, (demand - row.solo) * scale);
            let target = (speed.max(LEAST_SPEED) / fair).ln();
            Reading { column, share: row.solo * scale, features, target, dual: 0.0 }
        });
        self.windows.push_back(window.collect());
        if self.windows.len() > WINDOWS_PER_GROUP * self.columns.len().max(4)
            && let Some(oldest) = self.windows.pop_front()
        {
            for reading in &oldest {
                self.rows[reading.column].shift(reading, &oldest, -reading.dual);
            }
        }
        let mut pairs = self.refit(self.windows.len() - 1);
        // A window alone says nothing about any other group.
        let passes = if columns.len() == 1 { 0 } else { REFIT_PASSES };
        for _ in 0..passes * self.windows.len() {
            if pairs > REFIT_PAIRS {
                break;
            }
            // A prime stride: neighbouring windows are alike, and descent converges slowly on them.
            self.cursor = (self.cursor + 104_729) % self.windows.len();
            pairs += self.refit(self.cursor);
        }
    }

    /// A predictor for these groups, or `None` if one of them is unknown.
    pub fn predictor(&self, groups: &[GroupId]) -> Option<Predictor<'_>> {
        let columns = groups.iter().map(|id| self.columns.get(id).copied());
        Some(Predictor { model: self, columns: columns.collect::<Option<_>>()? })
    }

    fn demand(&self, columns: &[usize]) -> f64 {
        columns.iter().map(|&column| self.rows[column].solo).sum()
    }

    /// A group's fair share of its solo speed under `pressure`, and its features.
    fn situation(&self, column: usize, pressure: f64, mates: f64) -> (f64, [f64; 4]) {
        let usable = self.capacity.0 / self.cpus as f64;
        let row = &self.rows[column];
        let load = pressure / usable.max(row.solo * row.narrowness);
        if load <= 1.0 {
            return (1.0, [1.0, 0.0, 0.0, mates]);
        }
        // The first thread too many does the most harm.
        let excess = (load - 1.0 - ROUNDING * row.narrowness).max(0.0);
        (1.0 / load, [1.0, (excess / CLIFF_WIDTH).min(1.0).sqrt(), load.ln(), mates])
    }

    /// One descent step for each reading of a window. Returns the work done.
    fn refit(&mut self, index: usize) -> usize {
        let window = &mut self.windows[index];
        for at in 0..window.len() {
            let reading = &window[at];
            let row = &mut self.rows[reading.column];
            let mut predicted = dot(&row.own, &reading.features);
            let mut kernel = dot(&PRIOR, &reading.features.map(|f| f * f));
            for mate in window.iter().filter(|mate| mate.column != reading.column) {
                predicted += row.pair[mate.column] * mate.share;
                kernel += PAIR_PRIOR * mate.share * mate.share;
            }
            let noise = NOISE + CROWDED_NOISE * reading.features[1];
            let step = (reading.target - predicted - noise * reading.dual) / (kernel + noise);
            row.shift(reading, window, step);
            window[at].dual += step;
        }
        window.len() * (window.len() + 8) + 1
    }
}

impl Row {
    fn shift(&mut self, reading: &Reading, window: &[Reading], step: f64) {
        for ((own, prior), feature) in self.own.iter_mut().zip(PRIOR).zip(reading.features) {
            *own += step * prior * feature;
        }
        for mate in window.iter().filter(|mate| mate.column != reading.column) {
            self.pair[mate.column] += step * PAIR_PRIOR * mate.share;
        }
    }
}

impl Predictor<'_> {
    /// The part of a full slot's work that these two cost each other, beyond what any two would.
    pub fn clash(&self, a: usize, b: usize) -> f64 {
        let (rows, a, b) = (&self.model.rows, self.columns[a], self.columns[b]);
        -(rows[a].pair[b] + rows[b].pair[a]) * rows[a].solo * rows[b].solo
            / self.model.capacity.0.powi(2)
    }

    /// The speed of each member of `slot`, in order.
    pub fn speeds(&self, slot: &[usize]) -> Vec<Speed> {
        let model = self.model;
        let columns: Vec<usize> = slot.iter().map(|&index| self.columns[index]).collect();
        let solos: Vec<f64> = columns.iter().map(|&column| model.rows[column].solo).collect();
        let demand: f64 = solos.iter().sum();
        let scale = 1.0 / demand.max(model.capacity.0);
        let speed = |&column: &usize| {
            let row = &model.rows[column];
            let (mut pressure, mut pairs) = (0.0, 0.0);
            for (&other, solo) in columns.iter().zip(&solos) {
                pressure += row.overlap[other] * solo;
                pairs += row.pair[other] * solo;
            }
            let (fair, features) = model.situation(column, pressure, (demand - row.solo) * scale);
            let ln_speed = dot(&row.own, &features) + pairs * scale;
            // A group that has only been evaluated in company may be faster in better company.
            Speed((fair * ln_speed.exp()).min(if row.ran_alone { 1.0 } else { MOST_SPEED }))
        };
        columns.iter().map(speed).collect()
    }
}

fn dot(a: &[f64; 4], b: &[f64; 4]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn model(cpus: u32, solos: &[f64]) -> Model {
        let mut model = Model::new(cpus as usize);
        for (id, &solo) in solos.iter().enumerate() {
            model.set_group(GroupId(id as u64), Cpus(solo), &(0..cpus).collect());
        }
        model
    }

    fn teach(model: &mut Model, window: &[(u64, f64)]) {
        let window: Vec<_> = window.iter().map(|&(id, s)| (GroupId(id), Speed(s))).collect();
        (0..3).for_each(|_| model.observe(&window));
    }

    fn first_speed(model: &Model, slot: &[u64]) -> f64 {
        let ids: Vec<_> = slot.iter().copied().map(GroupId).collect();
        model.predictor(&ids).unwrap().speeds(&(0..ids.len()).collect::<Vec<_>>())[0].0
    }

    #[test]
    fn groups_that_fit_on_separate_nodes_are_expected_to_do_better() {
        let mut model = Model::new(16);
        model.set_domains(vec![vec![(0..8).collect(), (8..16).collect()]]);
        for (id, cpus) in [0..8, 0..8, 8..16].into_iter().enumerate() {
            model.set_group(GroupId(id as u64), Cpus(2.0), &cpus.collect());
        }
        let (near, apart) = (first_speed(&model, &[0, 1]), first_speed(&model, &[0, 2]));
        model.set_domains(Vec::new());
        model.set_group(GroupId(0), Cpus(2.0), &(0..8).collect());
        assert!(near < apart && near < first_speed(&model, &[0, 1]), "{near} {apart}");
    }

    #[test]
    fn one_crowded_window_tells_a_barrier_job_from_a_tolerant_one() {
        let mut model = model(4, &[4.0, 4.0, 2.0]);
        teach(&mut model, &[(0, 0.1), (1, 0.4), (2, 0.4)]);
        assert!(first_speed(&model, &[0, 2]) < 0.35);
        assert!(first_speed(&model, &[1, 2]) > 0.62);
        assert!(first_speed(&model, &[0]) > 0.95);
    }

    #[test]
    fn a_bad_pair_is_remembered_when_another_group_comes_and_goes() {
        let mut model = model(4, &[1.0; 4]);
        teach(&mut model, &[(0, 0.6), (1, 1.0), (3, 1.0)]);
        teach(&mut model, &[(0, 1.0), (2, 1.0), (3, 1.0)]);
        model.forget(GroupId(3));
        model.set_group(GroupId(4), Cpus(1.0), &(0..4).collect());
        teach(&mut model, &[(2, 1.0), (4, 1.0)]);
        assert!(first_speed(&model, &[0, 1]) < 0.75);
        assert!(first_speed(&model, &[0, 2]) > 0.95);
    }

    #[test]
    fn load_is_judged_on_a_groups_own_cpus() {
        let mut model = Model::new(64);
        for (id, first) in [(0, 0), (1, 0), (2, 2)] {
            model.set_group(GroupId(id), Cpus(2.0), &(first..first + 2).collect());
        }
        assert_eq!((first_speed(&model, &[0, 1]), first_speed(&model, &[0, 2])), (0.5, 1.0));
    }
}
