//! The state machine: hands each event to the parts that it concerns, and returns the plan.

use std::time::Duration;

use types::{Cpus, GroupId, Lease, Machine, Plan, Sample};

use crate::estimate::gangs;
use crate::estimate::knowledge::Knowledge;
use crate::estimate::learning::{self, is_readable};
use crate::groups::group::Group;
use crate::groups::snapshot::Snapshot;
use crate::input::event::{Event, ProgramRecord};
use crate::input::protection::Shuffle;
use crate::input::settings::Settings;
use crate::input::spec::GroupSpec;
use crate::input::tuning::BREATH;
use crate::protect::policies::Policies;
use crate::protect::{calm, shuffle, spread};
use crate::search::planner::Planner;
use crate::search::survey::Survey;
use crate::search::{fairness, layout};
use crate::timetable::dispatcher::Dispatcher;
use crate::timetable::table::{self, Purpose, Timetable, Window};
use crate::timetable::{tenants, turns};

/// The time constant, in seconds, with which a late switch is forgotten.
const LATENESS_MEMORY: f64 = 60.0;

/// The scheduler. Time is whatever the caller counts from, and must not run backwards.
#[derive(Debug)]
pub struct Scheduler {
    pub(crate) known: Knowledge,
    pub(crate) planner: Planner,
    pub(crate) policies: Policies,
    pub(crate) dispatcher: Dispatcher,
    pub(crate) enabled: bool,
    pub(crate) now: Duration,
    /// The last cycle was too short for what sanitising costs.
    pub(crate) cramped: bool,
}

impl Scheduler {
    /// A scheduler with no groups. The settings must have passed [`Settings::check`].
    pub fn new(settings: Settings, machine: Machine) -> Self {
        Self {
            policies: Policies::new(machine.clone()),
            known: Knowledge::new(Snapshot::new(settings, machine)),
            planner: Planner::default(),
            dispatcher: Dispatcher::default(),
            enabled: true,
            now: Duration::ZERO,
            cramped: false,
        }
    }

    /// The plan in force.
    pub fn plan(&self) -> &Plan {
        &self.dispatcher.plan
    }

    /// The longest that a group may be paused at a stretch. `None` if there is no such group.
    pub fn pause_limit(&self, id: GroupId) -> Option<Duration> {
        Some(self.known.snapshot.groups.get(&id)?.pause_limit(&self.known.snapshot.settings))
    }

    /// The groups that compete for CPUs and could take turns, ascending.
    pub fn contending(&self) -> &[GroupId] {
        &self.planner.contending
    }

    /// The CPU time that a group gets or waits for, without its gangs.
    pub fn demand(&self, id: GroupId) -> Option<Cpus> {
        self.known.snapshot.groups.get(&id)?.demand
    }

    /// The groups that are busy, and could take turns if they had to.
    pub fn pausable(&self) -> Vec<GroupId> {
        let Snapshot { groups, settings, .. } = &self.known.snapshot;
        let free = groups.iter().filter(|(_, group)| group.exemption(self.now, settings).is_none());
        free.map(|(id, _)| *id).collect()
    }

    /// Whether any group has a turn on the wall clock in force.
    pub fn takes_turns(&self) -> bool {
        self.known.snapshot.groups.values().any(|group| group.turn.is_some())
    }

    /// Takes in an event. The caller applies the plan, and sends a sample at its `until`.
    pub fn step(&mut self, now: Duration, event: Event) -> &Plan {
        self.now = now;
        if !matches!(event, Event::Sample(_) | Event::Think) {
            self.write_account();
        }
        match event {
            Event::Think => self.planner.search.think(&self.known),
            Event::Sample(sample) => self.end_window(&sample),
            Event::Latency(id, signal) => {
                if let Some(signal) = signal {
                    self.policies.hear(now, &self.known.snapshot, id, signal);
                }
                if self.allot() {
                    self.interrupt();
                }
            }
            Event::Recall(programs) => self.known.programs.recall(programs),
            Event::Identify(id, reading) => {
                self.known.snapshot.groups.entry(id).and_modify(|group| group.identify(&reading));
                self.arbitrate();
            }
            Event::Unapplied => {
                self.dispatcher.give_up_pauses(now, &mut self.known.snapshot);
                self.arbitrate();
            }
            Event::Arrive(id, _)
            | Event::Discover(id, _)
            | Event::Leave(id)
            | Event::Hold(id, _)
            | Event::Unpausable(id, _) => self.follow_group(id, event),
            change => {
                self.change(change);
                self.policies.follow(&self.known.snapshot);
                self.allot();
                self.interrupt();
            }
        }
        self.dispatcher.plan.thinking = self.planner.search.wants_thought();
        self.plan()
    }

    /// What is known about programs, oldest first. A later scheduler is told it with [`Event::Recall`].
    pub fn programs(&self) -> Vec<ProgramRecord> {
        self.known.programs.all.clone()
    }

    /// Says what is missing, if a group could not be given what `spec` asks beside the others.
    pub fn admit(&self, id: GroupId, spec: &GroupSpec) -> Result<(), String> {
        tenants::admit(
            self.now,
            &self.known.snapshot,
            id,
            spec,
            self.policies.topology.ways.is_some(),
        )?;
        self.policies.admit(&self.known.snapshot, id, spec)
    }

    fn is_active(&self) -> bool {
        self.enabled && !self.known.snapshot.settings.dry_run
    }

    pub(crate) fn shuffles(&self) -> bool {
        self.is_active() && self.policies.settings.shuffle == Shuffle::On
    }

    /// Ends the window now, and the cycle with it.
    fn interrupt(&mut self) {
        self.regroup();
        self.dispatcher.interrupt(self.now);
        self.arbitrate();
    }

    /// Takes in a change of one group. The others keep their turns, and what is known about them.
    fn follow_group(&mut self, id: GroupId, event: Event) {
        let (isolated, had_changed) = (self.known.snapshot.isolates(), self.known.changed);
        self.change(event);
        // The search rests on nothing that was known about a group that is no contender.
        if !self.planner.search.has(id) {
            self.known.changed = had_changed;
        }
        self.policies.follow(&self.known.snapshot);
        if self.allot() || self.known.snapshot.isolates() != isolated {
            return self.interrupt();
        }
        let regrouped = self.regroup();
        if regrouped && !self.keeps_cycle() {
            return self.interrupt();
        }
        self.dispatcher.spoiled |= regrouped;
        self.dispatcher.amend(self.now, &self.known.snapshot, &self.planner.search.contenders);
        self.arbitrate();
    }

    /// Whether the cycle goes on after a change of contenders. That matters only while some group waits
    /// for its turn; otherwise a new cycle can begin at once.
    fn keeps_cycle(&self) -> bool {
        let takes_turns = !self.plan().paused.is_empty() && self.dispatcher.has_turns();
        takes_turns && !self.planner.search.contenders.is_empty()
    }

    fn end_window(&mut self, sample: &Sample) {
        self.learn(sample);
        let taken = learning::intrusion(&self.known, self.now, &self.dispatcher.window, sample);
        let is_whole = self.dispatcher.window.running.iter().all(|id| self.planner.search.has(*id));
        let taken = if is_whole { taken } else { Duration::ZERO };
        // Less than the whole window, so that no stream of newcomers can keep a turn from ending.
        self.dispatcher.repay(self.now, taken.min(sample.length * 2 / 3));
        self.policies.learn(self.now, &self.known, &self.dispatcher.window.running, sample);
        // Many groups that wait make many brief turns, in which next to nothing can have changed.
        let window = &self.dispatcher.window;
        let was_brief = window.purpose == Purpose::Enforce
            && window.length <= BREATH
            && !self.dispatcher.is_spent();
        if !was_brief {
            self.allot();
        }
        match !was_brief && self.regroup() {
            true if self.keeps_cycle() => {
                self.dispatcher.amend_ahead(&self.known.snapshot, &self.planner.search.contenders)
            }
            true => self.dispatcher.end_cycle(),
            false => {}
        }
        if let Some(deal) = turns::deal(self.now, &self.known.snapshot).filter(|deal| deal.is_taken)
        {
            self.dispatcher.interpose(self.now, deal.ends);
            return self.arbitrate();
        }
        let (now, new) = (self.now, self.dispatcher.is_spent().then(|| self.next_timetable()));
        let slots = self.planner.search.incumbent.len();
        let measure = |window: &Window| layout::measure(now, &self.known, window, slots);
        self.dispatcher.advance(now, new, measure);
        // What is left of a trial would be too short to learn from.
        if !self.dispatcher.window.purpose.explores() {
            self.dispatcher.mind_graces(&self.known.snapshot);
        }
        let draws = self.shuffles() && self.dispatcher.window.world.is_none();
        if let Some(seed) = sample.entropy.filter(|_| draws) {
            let cores = self.policies.topology.whole_cores(&self.known.snapshot.machine.cpus);
            self.policies.draw.renew(now, &self.known.snapshot, cores, seed);
            self.allot();
        }
        let leases = self.dispatcher.plan.leases.clone();
        self.arbitrate();
        let Dispatcher { plan, window, .. } = &self.dispatcher;
        if plan.measure && window.running.iter().any(|id| plan.leases.get(id) != leases.get(id)) {
            self.dispatcher.settle_first(now);
        }
    }

    /// Puts the policies' shares in the plan, and leaves the contenders what remains. Returns whether
    /// that has changed.
    fn allot(&mut self) -> bool {
        let active = self.is_active();
        let is_new = self.policies.allot(self.now, &self.known.snapshot, active);
        let tests = active && self.policies.tests();
        let toggled = std::mem::replace(&mut self.known.snapshot.hushed, tests) != tests;
        if !is_new {
            return toggled;
        }
        tenants::divide(&mut self.known.snapshot, active, |id| self.policies.has_room(id));
        let allotment = &self.policies.allotment;
        for (id, group) in &mut self.known.snapshot.groups {
            let cpus = allotment.shares.get(id).and_then(|share| share.cpus.as_ref());
            if cpus != self.dispatcher.plan.shares.get(id).and_then(|share| share.cpus.as_ref()) {
                (group.allowed, group.moved) = (cpus.unwrap_or(&allotment.pool).clone(), None);
            }
            group.apart = cpus.is_some_and(|cpus| cpus.shared(&allotment.pool) == 0);
        }
        (self.dispatcher.plan.shares, self.dispatcher.plan.common_ways) =
            (allotment.shares.clone(), allotment.common_ways);
        let remainder = self.policies.remainder();
        let changed = remainder != self.known.snapshot.machine;
        if changed {
            self.known.snapshot.machine = remainder;
            self.known.reset_all();
            self.dispatcher.end_cycle();
        }
        changed || toggled
    }

    fn change(&mut self, event: Event) {
        let (now, known) = (self.now, &mut self.known);
        let grace_until = now + known.snapshot.settings.grace;
        match event {
            Event::Arrive(id, spec) => {
                known.reset(id);
                let mut new =
                    Group::new(spec.clone(), known.snapshot.machine.cpus.clone(), grace_until);
                new.arrived = Some(now);
                let group = known.snapshot.groups.entry(id).or_insert(new);
                (group.spec, group.grace_until) = (spec, grace_until);
                known.account.arrive(now, id, group);
            }
            Event::Discover(id, gang) => gangs::discover(known, now, id, *gang),
            Event::Leave(id) => {
                let job = known.snapshot.groups.get(&id).and_then(|group| group.job);
                known.part_with(now, id);
                job.into_iter().for_each(|job| gangs::follow_split(known, now, job));
                if known.snapshot.groups.is_empty() {
                    self.planner.search.budget.clear();
                }
            }
            Event::Hold(id, held) => {
                for (other, group) in &mut known.snapshot.groups {
                    if *other == id || group.job == Some(id) {
                        (group.held, group.grace_until) = (held, grace_until);
                    }
                }
            }
            Event::Unpausable(id, reason) => {
                known.snapshot.groups.entry(id).and_modify(|group| group.give_up(now, reason));
            }
            Event::Enable(enabled) => {
                self.enabled = enabled;
                known.snapshot.groups.values_mut().for_each(|group| group.moved = None);
            }
            Event::Survey => {
                self.planner.survey = Survey::of(known.snapshot.groups.len());
                known.reset_all();
            }
            Event::Machine(machine) => {
                self.policies.machine = machine.clone();
                known.snapshot.machine = machine;
                known.reset_all();
            }
            Event::Clock(clock) => known.snapshot.clock = Some((now, clock)),
            Event::Turns(turns) => {
                for (id, group) in &mut known.snapshot.groups {
                    (group.is_spread, group.assigned) =
                        (turns.contains_key(id), turns.get(id).copied().flatten());
                }
            }
            Event::Suspect(id, penalised) => {
                known.snapshot.groups.entry(id).and_modify(|group| group.penalised = penalised);
            }
            Event::Topology(topology) => {
                known.forecast.learn_topology(&topology);
                self.policies.topology = topology;
            }
            Event::Protection(settings) => self.policies.settings = *settings,
            Event::Settings(settings) => {
                if !settings.spread || settings.dry_run {
                    known.snapshot.groups.values_mut().for_each(|group| group.moved = None);
                }
                known.snapshot.settings = *settings;
                known.reset_all();
                self.planner.search.reshape(now, known, Vec::new());
            }
            Event::Sample(_)
            | Event::Think
            | Event::Identify(..)
            | Event::Unapplied
            | Event::Latency(..)
            | Event::Recall(_) => {}
        }
        fairness::weigh(&mut known.snapshot, &self.planner.search.contenders);
    }

    fn learn(&mut self, sample: &Sample) {
        let (now, known) = (self.now, &mut self.known);
        let Dispatcher { plan, window, spoiled, .. } = &self.dispatcher;
        if !spoiled {
            let fading = (-sample.length.as_secs_f64() / LATENESS_MEMORY).exp();
            // A tenant's turn begins only once the last one's traces have been cleared.
            let handover = window.world.map_or(Duration::ZERO, |_| self.policies.sanitising);
            let late = now.saturating_sub(plan.until) + handover;
            known.snapshot.lateness = known.snapshot.lateness.mul_f64(fading).max(late);
        }
        for (id, &held) in &sample.pauses {
            known.snapshot.groups.entry(*id).and_modify(|group| group.note_pause(now, held));
        }
        for (id, reading) in &sample.groups {
            known.snapshot.groups.entry(*id).and_modify(|group| group.identify(reading));
        }
        if is_readable(sample.length) {
            learning::observe(known, now, window, sample, plan.paused == plan.isolated && !spoiled);
        }
        self.write_account();
        let (known, Dispatcher { plan, window, spoiled, unapplied, .. }) =
            (&mut self.known, &self.dispatcher);
        let lost = |known: &Knowledge| self.planner.lost_in(known, window).filter(|_| !unapplied);
        let expected = lost(known);
        if plan.measure && is_readable(sample.length) {
            match !spoiled
                && sample.window == plan.window
                && sample.pauses.values().all(|held| *held)
            {
                true => learning::absorb(known, now, window, sample),
                false => known.discarded += 1,
            }
        }
        // A window of evaluation leaves no estimate behind until the next has confirmed it.
        let lost = if window.purpose == Purpose::Try { lost(known) } else { expected };
        self.planner.search.budget.pass(sample.length, lost, known.snapshot.settings.loss_share());
    }

    /// Writes the time since the last event into the account.
    fn write_account(&mut self) {
        let Knowledge { account, snapshot, .. } = &mut self.known;
        let search = &self.planner.search;
        let is_decided =
            !search.open || !snapshot.settings.schedule.is_empty() || search.contenders.is_empty();
        let is_settled = is_decided && self.dispatcher.window.purpose == Purpose::Enforce;
        account.pass(self.now, snapshot, &self.dispatcher.plan, is_settled);
    }

    /// Returns whether the contenders have changed.
    fn regroup(&mut self) -> bool {
        let unplaced = self.plan().shares.values().all(|share| share.cpus.is_none());
        if self.known.snapshot.settings.spread && self.is_active() && unplaced {
            let outside = self.known.outside.load.unwrap_or_default();
            spread::spread(self.now, &mut self.known.snapshot, outside);
        }
        let allowed = self.is_active() && !self.shuffles();
        turns::settle(&mut self.known.snapshot, allowed);
        self.planner.regroup(self.now, &mut self.known, allowed)
    }

    fn next_timetable(&mut self) -> Timetable {
        let commons = if self.planner.search.contenders.is_empty() {
            let shuffled = self.shuffles().then(|| shuffle::length(&self.known.snapshot));
            layout::observe(self.now, &self.known.snapshot, shuffled)
        } else {
            self.planner.next_cycle(self.now, &mut self.known)
        };
        let (snapshot, sanitising) = (&self.known.snapshot, self.policies.sanitising);
        let all = tenants::surround(
            self.now,
            snapshot,
            &self.planner.search.contenders,
            commons,
            sanitising,
        );
        let timetable = table::fit(self.now, snapshot, all);
        self.cramped = tenants::is_cramped(&timetable, sanitising);
        timetable
    }

    fn arbitrate(&mut self) {
        let (snapshot, contenders) = (&mut self.known.snapshot, &self.planner.search.contenders);
        let (benched, mut giving_way) =
            (&self.policies.draw.benched, self.planner.giving_way.clone());
        if let Some(deal) = turns::deal(self.now, snapshot) {
            giving_way.extend(deal.waiting);
            self.dispatcher.plan.until = self.dispatcher.plan.until.min(deal.ends);
        }
        self.dispatcher.arbitrate(
            self.now,
            snapshot,
            self.enabled,
            contenders,
            benched,
            &giving_way,
        );
        let moves =
            snapshot.groups.iter().filter_map(|(id, group)| Some((*id, group.moved.clone()?)));
        self.dispatcher.plan.moves = moves.collect();
        let (topology, before) = (&self.policies.topology, &self.dispatcher.plan.leases);
        let leases =
            calm::leases(snapshot, topology, contenders, self.dispatcher.windows(), before);
        // A library that has no lease calms its process by itself, so one that is not to be calmed is told so.
        self.dispatcher.plan.leases = match self.enabled && !snapshot.settings.dry_run {
            true => leases,
            false => snapshot
                .groups
                .iter()
                .filter(|(_, it)| it.is_calmable())
                .map(|(id, _)| (*id, Lease::default()))
                .collect(),
        };
        for (id, group) in &mut snapshot.groups {
            group.note_place(
                self.now,
                self.dispatcher.plan.leases.get(id).and_then(|it| it.cpus.as_ref()),
            );
        }
    }
}
