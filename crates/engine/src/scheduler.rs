//! The state machine: takes an event, moves to the next window when one ends, and returns the plan.

use std::time::Duration;

use crate::contention::{Demand, misplaced};
use crate::cycle::{self, Cycle, Purpose, Window};
use crate::group::Group;
use crate::knowledge::Knowledge;
use crate::policy::{Policies, shuffle};
use crate::study::{Next, Study, tidy};
use crate::{
    Cpus, Event, GroupId, GroupSpec, Machine, Partition, Plan, Sample, SearchMode, Settings,
    Shuffle, arbiter, tenancy, trust,
};

/// How often groups are looked at while they do not contend. Many are looked at less often.
const WATCH: Duration = Duration::from_millis(500);
/// How long after its grace period a new group is watched closely.
const YOUTH: Duration = Duration::from_secs(2);
/// Windows of each pair in a survey, and the cycles that it may take for each of them.
const SURVEY_WINDOWS: u32 = 4;
const SURVEY_PATIENCE: usize = 3;
/// The time constant, in seconds, with which a late switch is forgotten.
const LATENESS_MEMORY: f64 = 60.0;

/// The scheduler. Time is whatever the caller counts from, and must not run backwards.
#[derive(Debug)]
pub struct Engine {
    pub(crate) known: Knowledge,
    pub(crate) study: Study,
    pub(crate) policies: Policies,
    pub(crate) window: Window,
    pub(crate) enabled: bool,
    /// The groups that contend and could be paused. In a dry run they never join the rota.
    pub(crate) contending: Vec<GroupId>,
    /// Cycles left to a survey of all pairs.
    pub(crate) survey: usize,
    pub(crate) now: Duration,
    pub(crate) plan: Plan,
    /// The last cycle was too short for what sanitising costs.
    pub(crate) cramped: bool,
    cycle: Cycle,
    /// The window has not run as planned, so it teaches nothing.
    spoiled: bool,
}

impl Engine {
    /// An engine with no groups. The settings must have passed [`Settings::check`].
    pub fn new(settings: Settings, machine: Machine) -> Self {
        Self {
            policies: Policies::new(machine.clone()),
            known: Knowledge::new(settings, machine),
            study: Study::default(),
            window: Window::default(),
            enabled: true,
            contending: Vec::new(),
            survey: 0,
            now: Duration::ZERO,
            plan: Plan::default(),
            cycle: Cycle::new(),
            spoiled: false,
            cramped: false,
        }
    }

    /// The plan in force.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// The longest that a group may be paused at a stretch. `None` if there is no such group.
    pub fn pause_limit(&self, id: GroupId) -> Option<Duration> {
        Some(self.known.groups.get(&id)?.pause_limit(&self.known.settings))
    }

    /// Takes in an event. The caller applies the plan, and sends a sample at its `until`.
    pub fn step(&mut self, now: Duration, event: Event) -> &Plan {
        self.now = now;
        match event {
            Event::Think => self.study.think(&self.known),
            Event::Sample(sample) => {
                self.learn(&sample);
                self.policies.learn(now, &self.known, &self.window.running, &sample);
                self.allot();
                self.regroup();
                self.begin_window();
                if let Some(seed) =
                    sample.entropy.filter(|_| self.shuffles() && self.window.world.is_none())
                {
                    let cores = self.policies.topology.whole_cores(&self.known.machine.cpus);
                    self.policies.draw.renew(now, &self.known, cores, seed);
                    self.allot();
                }
                self.arbitrate();
            }
            Event::Latency(id, signal) => {
                signal
                    .into_iter()
                    .for_each(|signal| self.policies.hear(now, &self.known, id, signal));
                if self.allot() {
                    self.interrupt();
                }
            }
            change => {
                self.change(change);
                self.policies.follow(&self.known);
                self.allot();
                self.interrupt();
            }
        }
        self.plan.thinking = self.study.wants_thought();
        &self.plan
    }

    /// Says what is missing, if a group could not be given what `spec` asks beside the others.
    pub fn admit(&self, id: GroupId, spec: &GroupSpec) -> Result<(), String> {
        trust::admit(self.now, &self.known, id, spec, self.policies.topology.ways.is_some())?;
        self.policies.admit(&self.known, id, spec)
    }

    fn is_active(&self) -> bool {
        self.enabled && !self.known.settings.dry_run
    }

    pub(crate) fn shuffles(&self) -> bool {
        self.is_active() && self.policies.settings.shuffle == Shuffle::On
    }

    /// Ends the window now.
    fn interrupt(&mut self) {
        self.regroup();
        self.cycle.clear();
        (self.spoiled, self.plan.until) = (true, self.now);
        self.arbitrate();
    }

    /// Puts the policies' shares in the plan, and leaves the rota what remains. Returns whether
    /// that has changed.
    fn allot(&mut self) -> bool {
        let active = self.is_active();
        if !self.policies.allot(self.now, &self.known, active) {
            return false;
        }
        trust::divide(&mut self.known, active, |id| self.policies.has_room(id));
        let allotment = &self.policies.allotment;
        for (id, group) in &mut self.known.groups {
            let cpus = allotment.shares.get(id).and_then(|share| share.cpus.as_ref());
            if cpus != self.plan.shares.get(id).and_then(|share| share.cpus.as_ref()) {
                (group.allowed, group.moved) = (cpus.unwrap_or(&allotment.pool).clone(), None);
            }
            group.apart = cpus.is_some_and(|cpus| cpus.shared(&allotment.pool) == 0);
        }
        (self.plan.shares, self.plan.common_ways) =
            (allotment.shares.clone(), allotment.common_ways);
        let remainder = self.policies.remainder();
        let changed = remainder != self.known.machine;
        if changed {
            self.known.machine = remainder;
            self.known.reset_all();
            self.cycle.clear();
        }
        changed
    }

    fn change(&mut self, event: Event) {
        let (now, known) = (self.now, &mut self.known);
        let grace_until = now + known.settings.grace;
        match event {
            Event::Arrive(id, spec) => {
                known.reset(id);
                let new = Group::new(spec.clone(), known.machine.cpus.clone(), grace_until);
                let group = known.groups.entry(id).or_insert(new);
                (group.spec, group.grace_until) = (spec, grace_until);
            }
            Event::Leave(id) => {
                known.forget(id);
                known.groups.remove(&id);
            }
            Event::Hold(id, held) => {
                let hold =
                    |group: &mut Group| (group.held, group.grace_until) = (held, grace_until);
                known.groups.entry(id).and_modify(hold);
            }
            Event::Unpausable(id, reason) => {
                known.groups.entry(id).and_modify(|group| group.give_up(now, reason));
            }
            Event::Enable(enabled) => {
                self.enabled = enabled;
                known.groups.values_mut().for_each(|group| group.moved = None);
            }
            Event::Survey => {
                self.survey = SURVEY_PATIENCE * SURVEY_WINDOWS as usize * known.groups.len();
                known.reset_all();
            }
            Event::Machine(machine) => {
                self.policies.machine = machine.clone();
                known.machine = machine;
                known.reset_all();
            }
            Event::Suspect(id, penalised) => {
                known.groups.entry(id).and_modify(|group| group.penalised = penalised);
            }
            Event::Topology(topology) => self.policies.topology = topology,
            Event::Protection(settings) => self.policies.settings = *settings,
            Event::Settings(settings) => {
                if !settings.spread || settings.dry_run {
                    known.groups.values_mut().for_each(|group| group.moved = None);
                }
                known.settings = *settings;
                known.reset_all();
                self.study.reshape(now, known, Vec::new());
            }
            Event::Sample(_) | Event::Think | Event::Latency(..) => {}
        }
        tenancy::weigh(known, &self.study.rota);
    }

    fn learn(&mut self, sample: &Sample) {
        let (now, known, seconds) = (self.now, &mut self.known, sample.length.as_secs_f64());
        // The slots that a candidate shares with the incumbent would have run anyway.
        let exploring = match self.window.purpose {
            Purpose::Try => !self.study.incumbent.contains(&self.window.running),
            purpose => purpose == Purpose::Evaluate,
        };
        if !self.spoiled {
            let faded = known.lateness.mul_f64((-seconds / LATENESS_MEMORY).exp());
            // A tenant's turn begins only once the last one's traces have been cleared.
            let handover = self.window.world.map_or(Duration::ZERO, |_| self.policies.sanitising);
            known.lateness = faded.max(now.saturating_sub(self.plan.until) + handover);
        }
        self.study.budget.pass(sample.length, exploring, known.settings.explore_share);
        for (id, &held) in &sample.pauses {
            known.groups.entry(*id).and_modify(|group| group.note_pause(now, held));
        }
        let too_short = sample.length < cycle::SHORTEST / 2;
        let busy_groups = sample.groups.values().filter(|reading| !reading.cpu.is_zero()).count();
        let crowding = busy_groups as f64 / known.machine.capacity.0;
        let plain = self.plan.paused == self.plan.isolated && !self.spoiled;
        for (id, reading) in &sample.groups {
            let Some(group) = known.groups.get_mut(id) else { continue };
            group.identify(reading);
            if !too_short {
                group.observe(
                    reading,
                    seconds,
                    plain,
                    self.study.rota.binary_search(id).is_ok(),
                    crowding,
                );
            }
        }
        if too_short {
            return;
        }
        if let Some(busy) = sample.busy {
            let ours: Duration = sample.groups.values().map(|reading| reading.cpu).sum();
            let outside = busy.saturating_sub(ours).as_secs_f64() / seconds;
            let usual = known.outside.map_or(outside, |usual| usual.0);
            known.outside = Some(Cpus(usual + (outside - usual) * seconds.min(1.0)));
        }
        if !self.plan.measure {
            return;
        }
        if self.spoiled
            || sample.window != self.plan.window
            || sample.pauses.values().any(|held| !held)
        {
            known.discarded += 1;
            return;
        }
        // What runs on other CPUs is no load on the rota's.
        let apart =
            sample.groups.iter().filter(|(id, _)| known.groups.get(id).is_some_and(|g| g.apart));
        match apart.map(|(_, reading)| reading.cpu).sum() {
            Duration::ZERO => known.absorb(now, &self.window, sample),
            apart => {
                let busy = sample.busy.map(|busy| busy.saturating_sub(apart));
                known.absorb(now, &self.window, &Sample { busy, ..sample.clone() });
            }
        }
        if self.window.purpose == Purpose::Try && self.study.is_hopeless(known) {
            self.cycle.clear();
        }
    }

    /// Works out which groups belong in the rota now, and tells the study if that has changed.
    fn regroup(&mut self) {
        let (now, known) = (self.now, &mut self.known);
        if known.settings.spread
            && self.enabled
            && !known.settings.dry_run
            && self.plan.shares.values().all(|share| share.cpus.is_none())
            && let Some((id, to)) =
                misplaced(&known.machine, &known.groups, known.outside.unwrap_or_default())
            && let Some(group) = known.groups.get_mut(&id)
            && now >= group.grace_until
        {
            (group.allowed, group.moved) = (to.to.clone(), Some(to));
        }
        let named =
            |group: &Group| known.settings.schedule.iter().flatten().any(|n| *n == group.spec.name);
        let wants = |id: &GroupId, group: &Group| {
            let alone = group.solo.cpus().filter(|_| self.study.rota.binary_search(id).is_ok());
            Cpus(group.demand.unwrap_or_default().0.max(alone.unwrap_or_default().0))
        };
        let demands = known
            .groups
            .iter()
            .filter(|(_, group)| !group.apart && group.world.is_none())
            .map(|(id, group)| (&group.allowed, wants(id, group)));
        let contended = Demand::new(&known.machine, demands).contended(!self.contending.is_empty());
        // A group that has room enough on other CPUs is left to move there.
        let captive = |id: &GroupId, group: &Group| {
            let shared = group.allowed.shared(&contended);
            shared > 0 && wants(id, group).0 > (group.allowed.len() - shared) as f64
        };
        let joins = |id: &GroupId, group: &Group| match &known.settings.schedule[..] {
            _ if group.exemption(now, &known.settings).is_some() || group.world.is_some() => false,
            [] => self.survey > 0 || captive(id, group),
            _ => named(group),
        };
        self.contending =
            known.groups.iter().filter(|(id, g)| joins(id, g)).map(|(id, _)| *id).collect();
        if self.contending.len() < 2 {
            self.contending.clear();
            self.survey = 0;
        }
        let active = self.enabled && !known.settings.dry_run;
        let searches = active && self.policies.settings.shuffle != Shuffle::On;
        let rota = if searches { self.contending.clone() } else { Vec::new() };
        if rota != self.study.rota {
            // While a group was out of the rota, nothing checked that it still behaves as it did.
            let back = rota.iter().filter(|id| self.study.rota.binary_search(id).is_err());
            known.recheck(&back.copied().collect::<Vec<_>>());
            self.study.reshape(now, known, rota);
            tenancy::weigh(known, &self.study.rota);
            self.cycle.clear();
            if !known.settings.schedule.is_empty() {
                self.study.incumbent = self.fixed_partition();
            }
        }
    }

    fn fixed_partition(&self) -> Partition {
        let slot = |names: &Vec<String>| {
            let named = |id: &&GroupId| names.contains(&self.known.groups[id].spec.name);
            self.study.rota.iter().filter(named).copied().collect()
        };
        tidy(self.known.settings.schedule.iter().map(slot).collect())
    }

    fn begin_window(&mut self) {
        // Each switch comes a little late. In a long cycle that would add up past the pause limits.
        let overrun = match self.cycle.is_empty() {
            true => Duration::ZERO,
            false => self.now.saturating_sub(self.plan.until),
        };
        if self.cycle.is_empty() {
            let cycle = self.next_cycle();
            let cycle =
                trust::surround(&self.known, &self.study.rota, cycle, self.policies.sanitising);
            self.cycle = cycle::fit(self.now, &self.known, cycle);
            self.cramped = trust::is_cramped(&self.cycle, self.policies.sanitising);
        }
        self.window = self.cycle.pop_front().unwrap_or_default();
        self.spoiled = false;
        self.plan.window += 1;
        self.plan.measure =
            self.window.needs_measuring(self.now, &self.known, self.study.incumbent.len());
        if self.plan.measure
            && let Some(rest) = cycle::trim_check(&self.known, &mut self.window)
        {
            self.cycle.push_front(rest);
        }
        self.plan.until = self.now + self.window.length - overrun.min(self.window.length / 2);
        // A newcomer runs beside every slot until its grace period ends, so that must not be missed.
        let graces = self.known.groups.values().map(|group| group.grace_until);
        let graces = graces.filter(|_| self.window.beside.is_empty());
        if let Some(end) = graces.filter(|end| (self.now..self.plan.until).contains(end)).min() {
            self.plan.until = end.max(self.now + self.window.length.min(self.known.settings.tau));
        }
    }

    fn next_cycle(&mut self) -> Cycle {
        let (now, settings) = (self.now, &self.known.settings);
        if self.study.rota.is_empty() {
            let young = self.known.groups.values().any(|group| now < group.grace_until + YOUTH);
            let length = match self.known.groups.len() {
                0 | 1 => WATCH * 2,
                _ if self.shuffles() => shuffle::length(&self.known),
                _ if young => settings.tau * 2 / 3,
                many => WATCH * (many as u32 / 4).clamp(1, 4),
            };
            return Cycle::from([Window { length, ..Window::default() }]);
        }
        let fixed = !settings.schedule.is_empty();
        let pending = self.known.unevaluated(&self.study.rota);
        let alone = self.survey > 0 || fixed || settings.search == SearchMode::Exhaustive;
        let next = if (self.survey > 0 || (fixed && settings.measure)) && !pending.is_empty() {
            Next::Evaluate(pending)
        } else if let Some(pairs) = self.unsurveyed() {
            Next::Try(pairs)
        } else if fixed {
            Next::Enforce
        } else {
            self.study.next(now, &mut self.known)
        };
        self.survey = self.survey.saturating_sub(1);
        let exploration = match next {
            Next::Evaluate(groups) => cycle::evaluate(&self.known, &self.study, &groups, alone),
            Next::Try(slots) => cycle::trial(&self.known, slots),
            Next::Enforce => return cycle::enforce(now, &self.known, &self.study),
        };
        cycle::among_users(&self.known, exploration)
    }

    /// The next round of a survey: pairs that lack windows, and the other groups each alone.
    fn unsurveyed(&mut self) -> Option<Partition> {
        if self.survey == 0 {
            return None;
        }
        let (mut free, mut slots) = (self.study.rota.clone(), Partition::new());
        while let Some(last) = free.pop() {
            let lacking = |id: &GroupId| self.known.ledger.windows(&[*id, last]) < SURVEY_WINDOWS;
            let mate = free.iter().position(lacking).map(|at| free.remove(at));
            slots.push(mate.into_iter().chain([last]).collect());
        }
        if slots.len() == self.study.rota.len() {
            self.survey = 0;
        }
        (self.survey > 0).then_some(slots)
    }

    fn arbitrate(&mut self) {
        // A change ends the window, so it may lift pauses but starts none.
        let runs = |id: &GroupId| self.window.running.binary_search(id).is_ok();
        let rota = &self.study.rota;
        let claims = rota.iter().copied().filter(|id| !runs(id));
        let claims = claims.chain(self.policies.draw.benched.iter().copied());
        let claims = claims.filter(|id| !self.spoiled || self.plan.paused.contains(id));
        let ruling = arbiter::rule(self.now, &self.known, self.enabled, self.window.world, claims);
        self.spoiled |= ruling.overruled;
        (self.window.world, self.plan.isolated) = (ruling.world, ruling.isolated);
        for (id, group) in &mut self.known.groups {
            group.set_paused(self.now, ruling.paused.contains(id));
        }
        self.plan.until = self.plan.until.min(ruling.deadline);
        self.plan.paused = ruling.paused;
        let moves = self.known.groups.iter().filter_map(|(id, g)| Some((*id, g.moved.clone()?)));
        self.plan.moves = moves.collect();
    }
}
