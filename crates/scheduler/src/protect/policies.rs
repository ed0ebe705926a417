//! Gathers the claims of every policy. Each is off until it is configured. They learn from events
//! and state claims; only the allocator turns those into shares.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use types::{Cpus, GroupId, Machine, Sample, Topology};

use super::allocator::{Allotment, COMMON_WAYS, Claim, Stock, Want, common_run};
use super::offload::{self, OffloadAccount};
use super::placement::Placement;
use super::shuffle::Draw;
use super::slo::{Controller, Ladder};
use crate::estimate::knowledge::Knowledge;
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::event::ServiceReading;
use crate::input::protection::{Protection, Shuffle};
use crate::input::spec::{Class, GroupSpec, LEAST_CAP, Secure};

/// The controller's first step takes at most one part in this many of the machine.
const FINEST: u32 = 6;

#[derive(Debug)]
pub(crate) struct Policies {
    pub settings: Protection,
    /// All of it. The search knows only the part that is left.
    pub machine: Machine,
    pub topology: Topology,
    pub allotment: Allotment,
    pub controllers: BTreeMap<GroupId, Controller>,
    pub accounts: BTreeMap<GroupId, OffloadAccount>,
    pub draw: Draw,
    /// What a hand-over from a secret group has lately cost.
    pub sanitising: Duration,
    placement: Placement,
    bandwidth: Option<f64>,
    /// Those that the allotment answers. `None` if something else has changed.
    claims: Option<BTreeSet<Claim>>,
}

fn thousandths(Cpus(cpus): Cpus) -> u32 {
    (cpus.max(LEAST_CAP) * 1000.0).round() as u32
}

fn is_batch(spec: &GroupSpec) -> bool {
    spec.class == Class::Batch && spec.cpus.is_none()
}

/// The batch groups that use CPU time, or have yet to be measured.
fn busy_batch(snapshot: &Snapshot) -> impl Iterator<Item = &Group> {
    let batch = snapshot.groups.values().filter(|group| is_batch(&group.spec));
    batch.filter(|group| group.demand.is_none_or(|cpus| cpus.0 >= LEAST_CAP))
}

impl Policies {
    pub fn new(machine: Machine) -> Self {
        Self {
            settings: Protection::default(),
            allotment: Allotment { pool: machine.cpus.clone(), ..Allotment::default() },
            machine,
            topology: Topology::default(),
            controllers: BTreeMap::new(),
            accounts: BTreeMap::new(),
            placement: Placement::default(),
            draw: Draw::default(),
            sanitising: Duration::ZERO,
            bandwidth: None,
            claims: None,
        }
    }

    fn stock(&self) -> Stock<'_> {
        Stock {
            cpus: &self.machine.cpus,
            topology: &self.topology,
            system_cpus: self.settings.system_cpus,
        }
    }

    /// Follows a change of groups, settings or machine.
    pub fn follow(&mut self, snapshot: &Snapshot) {
        self.claims = None;
        let has_slo =
            |id: &GroupId| snapshot.groups.get(id).is_some_and(|group| group.spec.slo.is_some());
        self.controllers.retain(|id, _| has_slo(id));
        for id in snapshot.groups.keys().filter(|id| has_slo(id)) {
            self.controllers.entry(*id).or_insert_with(Controller::new);
        }
        for (id, _) in self.accounts.extract_if(.., |id, _| !snapshot.groups.contains_key(id)) {
            self.placement.forget(id);
        }
        if self.settings.shuffle != Shuffle::On {
            self.draw = Draw::default();
        }
        if !self.settings.placement {
            self.placement = Placement::default();
        }
    }

    pub fn learn(
        &mut self,
        now: Duration,
        known: &Knowledge,
        running: &[GroupId],
        sample: &Sample,
    ) {
        self.bandwidth = sample.bandwidth;
        if let Some(cost) = sample.sanitising {
            // It follows a rise at once and a fall slowly, to stay under its limit.
            self.sanitising = cost.max((self.sanitising * 3 + cost) / 4);
        }
        let charges = offload::charges(sample);
        for (id, group) in &known.snapshot.groups {
            let own = sample.groups.get(id).map_or(0.0, |reading| reading.cpu.as_secs_f64());
            let offloaded = charges.get(id).copied().unwrap_or(0.0);
            let account = self.accounts.entry(*id).or_default();
            account.add(sample.length.as_secs_f64(), own, offloaded, group.spec.cpu_cap);
        }
        if self.settings.placement {
            self.placement.learn(now, known, running, sample, &self.settings);
        }
    }

    fn ladder(&self, snapshot: &Snapshot) -> Ladder {
        let reservations =
            snapshot.groups.iter().flat_map(|(id, group)| self.needs(*id, &group.spec));
        let reserved =
            self.stock().allot(std::iter::empty(), &reservations.collect(), &self.allotment);
        let cores = self.stock().spare_cores();
        let ways = self.topology.ways.map_or(0, |ways| {
            let common = reserved.common_ways.map_or(ways.count, u64::count_ones);
            common.saturating_sub(common_run(ways).0)
        });
        let cores = cores.iter().filter(|core| core.cpus.is_within(&reserved.pool)).count() as u32;
        let contested = busy_batch(snapshot).next().is_some();
        let hushed = busy_batch(snapshot).all(|group| group.paused_since.is_some());
        let all = self.topology.whole_cores(&reserved.pool).len() as u32;
        let trims = if cores == 0 { 0 } else { FINEST.div_ceil(all.max(1)) - 1 };
        Ladder { cores, ways, least_cap: self.settings.least_cap, contested, hushed, trims }
    }

    /// Whether a controller wants batch work paused, to see if its service is the better for that.
    pub fn tests(&self) -> bool {
        self.controllers.values().any(|controller| controller.judge.tests())
    }

    pub fn hear(
        &mut self,
        now: Duration,
        snapshot: &Snapshot,
        id: GroupId,
        signal: ServiceReading,
    ) {
        let ladder = self.ladder(snapshot);
        if let Some((controller, group)) =
            self.controllers.get_mut(&id).zip(snapshot.groups.get(&id))
        {
            controller.hear(now, signal, &group.spec, ladder, &self.settings);
        }
    }

    /// The claims that a registration itself makes, which must be met.
    fn needs(&self, group: GroupId, spec: &GroupSpec) -> Vec<Claim> {
        let reserve =
            |cpus| Claim { want: Want::Reserve(cpus), group, reason: "it has reserved cores" };
        let splits = spec.secure == Secure::Full && self.topology.ways.is_some();
        let mut needs: Vec<Claim> =
            spec.cpus.or(splits.then_some(1)).map(reserve).into_iter().collect();
        // Its part of the cache is as its part of the CPUs.
        let part = self.topology.ways.unwrap_or_default().count * spec.cpus.unwrap_or(1);
        let want = Want::NeedWays((part / self.machine.cpus.len().max(1) as u32).max(COMMON_WAYS));
        needs.extend(splits.then_some(Claim { want, group, reason: "it is secure" }));
        needs
    }

    /// Says what is missing, if `spec` cannot be served beside the other groups.
    pub fn admit(&self, snapshot: &Snapshot, id: GroupId, spec: &GroupSpec) -> Result<(), String> {
        let others = snapshot.groups.iter().filter(|(other, _)| **other != id);
        let mut claims: BTreeSet<Claim> =
            others.flat_map(|(id, g)| self.needs(*id, &g.spec)).collect();
        let without = self.stock().allot(std::iter::empty(), &claims, &self.allotment);
        claims.extend(self.needs(id, spec));
        let with = self.stock().allot(std::iter::empty(), &claims, &without);
        let unchanged = snapshot
            .groups
            .get(&id)
            .is_some_and(|g| self.needs(id, &g.spec) == self.needs(id, spec));
        let Some((_, what)) =
            with.short.iter().find(|(id, _)| !without.short.contains_key(id) && !unchanged)
        else {
            return Ok(());
        };
        let spare = self.stock().spare_cores();
        let free: usize = spare.iter().map(|core| core.cpus.shared(&without.pool)).sum();
        Err(format!(
            "there are too few {what} for {}: {free} of the {} CPUs are free in whole cores, with \
             system_cpus = {} kept back; ask for less, or unregister a group that has some",
            spec.name,
            self.machine.cpus.len(),
            self.settings.system_cpus
        ))
    }

    fn claim(&mut self, now: Duration, snapshot: &Snapshot) -> BTreeSet<Claim> {
        let mut claims: BTreeSet<Claim> =
            snapshot.groups.iter().flat_map(|(id, group)| self.needs(*id, &group.spec)).collect();
        let mut claim = |group, want, reason| claims.insert(Claim { want, group, reason });
        for (id, cap) in snapshot.groups.iter().filter_map(|(id, g)| Some((id, g.spec.cpu_cap?))) {
            let own = self.accounts.get(id).map_or(cap, |account| account.own_cap(cap));
            claim(*id, Want::Cap(thousandths(own)), "its cap covers the work that it offloads");
        }
        let is_batch = |id: &GroupId| is_batch(&snapshot.groups[id].spec);
        let batch: Vec<GroupId> = snapshot.groups.keys().copied().filter(is_batch).collect();
        let busy = busy_batch(snapshot).count().max(1) as f64;
        let pool = self.allotment.pool.len() as f64;
        let core = pool / self.topology.whole_cores(&self.allotment.pool).len().max(1) as f64;
        let (ladder, left) = match self.controllers.is_empty() {
            true => Default::default(),
            // Caps come only once every spare core has gone, so that only the system's are left.
            false => {
                let spare: usize =
                    self.stock().spare_cores().iter().map(|core| core.cpus.len()).sum();
                (self.ladder(snapshot), self.machine.cpus.len() - spare)
            }
        };
        for (id, controller) in &mut self.controllers {
            controller.run(
                now,
                snapshot.groups[id].spec.peak_load,
                self.bandwidth,
                ladder,
                &self.settings,
            );
            let (rung, reason) = (ladder.rung(controller.level), controller.reason);
            if rung.cores > 0 {
                claim(*id, Want::Cores(rung.cores), reason);
            }
            if rung.ways > 0 {
                claim(*id, Want::Ways(rung.ways), reason);
            }
            let cap = match controller.level {
                0 if controller.trim > 0 => {
                    // What the service leaves of a core, in quarters, so that the cap seldom changes.
                    let used = snapshot.groups[id].cpus().0;
                    let spare = ((core - used).max(0.0) * 4.0).round() / 4.0;
                    let taken = f64::from(controller.trim) / f64::from(ladder.trims + 1);
                    Some(pool - core + spare * (1.0 - taken).max(0.0))
                }
                _ => (rung.cap < 1.0).then_some(rung.cap * left as f64),
            };
            for other in &batch {
                if self.settings.lend {
                    claim(*other, Want::Yield, "it gives way to a service");
                }
                if let Some(cap) = cap {
                    claim(*other, Want::Cap(thousandths(Cpus(cap / busy))), reason);
                }
            }
        }
        for id in self
            .placement
            .storms
            .keys()
            .filter(|id| snapshot.groups.contains_key(id) && is_batch(id))
        {
            claim(*id, Want::Pen, "it is forking wildly");
            claim(*id, Want::Ways(1), "it is forking wildly");
        }
        for (id, group) in &snapshot.groups {
            if group.spec.secure != Secure::Off {
                claim(*id, Want::Secret, "it is secure");
            }
            for want in
                [Want::Pen, Want::Ways(1), Want::Secret].into_iter().filter(|_| group.penalised)
            {
                claim(*id, want, "it is a suspect");
            }
        }
        for (id, cpus) in &self.draw.places {
            claim(*id, Want::Within(cpus.clone()), "it is shuffled");
        }
        if self.settings.placement && self.draw.places.is_empty() {
            let cores = self.topology.whole_cores(&self.allotment.pool);
            let wants = |id| snapshot.groups.get(&id).map_or(0.0, |group| group.cpus().0);
            for (id, cpus) in self.placement.homes(&cores, wants) {
                claim(id, Want::Within(cpus), "it fights with another group over a cache");
            }
        }
        claims
    }

    /// Brings the allotment up to date, and says whether it may have changed.
    pub fn allot(&mut self, now: Duration, snapshot: &Snapshot, active: bool) -> bool {
        let mut claims = self.claim(now, snapshot);
        claims.retain(|claim| active && snapshot.groups.contains_key(&claim.group));
        if self.claims.as_ref() == Some(&claims) {
            return false;
        }
        let allotment =
            self.stock().allot(snapshot.groups.keys().copied(), &claims, &self.allotment);
        (self.claims, self.allotment) = (Some(claims), allotment);
        true
    }

    /// Whether a group has all the cores and cache ways that it needs to itself.
    pub fn has_room(&self, id: GroupId) -> bool {
        let share =
            self.allotment.shares.get(&id).filter(|_| !self.allotment.short.contains_key(&id));
        share.is_some_and(|share| share.own_cpus.is_some() && share.ways.is_some())
    }

    /// The machine that is left to the contenders.
    pub fn remainder(&self) -> Machine {
        let cpus = self.allotment.pool.clone();
        let taken = self.machine.cpus.len() > cpus.len();
        let most = if taken { cpus.len() as f64 } else { f64::INFINITY };
        let capacity = Cpus(self.machine.capacity.0.min(most));
        Machine { cpus, capacity, ..self.machine.clone() }
    }
}
