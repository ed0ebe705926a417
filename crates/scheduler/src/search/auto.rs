//! The search. It enforces the partition that the estimates favour, from the first cycle on, and runs
//! the trial that is worth most for as long as any is worth its price. `docs/architecture.md` has the method.

use std::time::Duration;

use types::GroupId;

use super::evaluation::Evaluation;
use super::exhaustive::Exhaustive;
use super::proposer::Proposer;
use super::trial::{ExplorationBudget, TrialValue};
use super::{Next, Partition, fairness, tidy};
use crate::estimate::knowledge::Knowledge;
use crate::estimate::learning::is_measurable;
use crate::groups::solo::Steadiness;
use crate::input::settings::{Objective, SearchMode};
use crate::input::tuning::{
    ADVANCE, FEW, GAIN_SHARE, LEAST_WINDOWS, NEARLY_ALL, NOISE, PATIENCE, ROUNDS_PER_GROUP, YOUTH,
};
use crate::timetable::table::Way;

/// The most partitions that are kept for `explain`.
const REMEMBERED: usize = 48;

/// What the last choice rested on.
#[derive(Clone, Copy, Debug)]
struct Basis {
    /// The merits of the incumbent and of plain Linux.
    merits: [f64; 2],
    horizon: f64,
}

#[derive(Debug, Default)]
pub(crate) struct Search {
    /// The groups that contend and may be paused, ascending.
    pub contenders: Vec<GroupId>,
    pub incumbent: Partition,
    /// The partitions that have been measured for these groups, oldest first.
    pub tried: Vec<Partition>,
    /// The choice may yet change.
    pub open: bool,
    pub rounds: u64,
    pub budget: ExplorationBudget,
    /// The incumbent's useful CPUs, against which a trial's loss is counted.
    pub pace: f64,
    proposer: Option<Proposer>,
    exhaustive: Exhaustive,
    /// The trial that waits for the budget.
    wish: Option<TrialValue>,
    /// `None` calls for a new choice.
    basis: Option<Basis>,
    /// Since the search last opened: its trials, and the choices in a row that found nothing to try.
    trials: usize,
    fruitless: u32,
    /// Since when these groups have been the contenders, and when they were last reviewed.
    began: Duration,
    reviewed: Duration,
}

impl Search {
    pub fn has(&self, id: GroupId) -> bool {
        self.contenders.binary_search(&id).is_ok()
    }

    /// Follows a change of groups. Until the next choice, those that stay keep their slots, and a
    /// newcomer joins the first slot that has room for it.
    pub fn reshape(&mut self, now: Duration, known: &Knowledge, contenders: Vec<GroupId>) {
        let mut slots = std::mem::take(&mut self.incumbent);
        let took_turns = slots.len() > 1;
        slots.iter_mut().for_each(|slot| slot.retain(|id| contenders.binary_search(id).is_ok()));
        for id in contenders.iter().filter(|id| took_turns && !self.has(**id)) {
            let room = known.snapshot.machine.capacity.0 - known.snapshot.groups[id].cpus().0;
            match slots.iter_mut().find(|slot| known.snapshot.cpus(slot).0 <= room) {
                Some(slot) => slot.push(*id),
                None => slots.push(vec![*id]),
            }
        }
        self.incumbent = tidy(if took_turns { slots } else { vec![contenders.clone()] });
        self.contenders = contenders;
        self.tried.clear();
        (self.began, self.reviewed) = (now, now);
        self.reopen();
    }

    fn reopen(&mut self) {
        (self.open, self.trials, self.fruitless) = (true, 0, 0);
        (self.proposer, self.exhaustive, self.basis) = Default::default();
    }

    pub fn wants_thought(&self) -> bool {
        self.open && self.proposer.as_ref().is_some_and(Proposer::wants_thought)
    }

    pub fn think(&mut self, known: &Knowledge) {
        if let Some(proposer) = &mut self.proposer {
            proposer.think(known);
        }
    }

    /// The incumbent and plain Linux, as far as they are known.
    pub fn standing(&self, known: &Knowledge) -> Option<(Evaluation, Evaluation)> {
        let linux = Evaluation::of_linux(known, &self.contenders)
            .filter(|_| !self.contenders.is_empty())?;
        Some((Evaluation::of(known, &self.incumbent, &linux)?, linux))
    }

    /// For how many seconds the groups are likely to go on contending: as long again as they have, or
    /// until each has had as much as the one that has had most.
    fn horizon(&self, now: Duration, known: &Knowledge) -> f64 {
        let served =
            self.contenders.iter().filter_map(|id| Some(known.account.lives.get(id)?.served));
        let level = served.fold(0.0, f64::max) * (self.contenders.len() - 1) as f64;
        level.max((now - self.began).max(YOUTH).as_secs_f64())
    }

    /// What is to run in the next cycle, and the fair shares of the incumbent's slots.
    pub fn next(&mut self, now: Duration, known: &mut Knowledge) -> (Next, Vec<f64>) {
        self.review(now, known);
        if std::mem::take(&mut known.changed) {
            self.reopen();
        }
        known.introduce(&self.contenders);
        let Some((mut best, linux)) = self.standing(known) else {
            return (Next::Enforce, Vec::new());
        };
        let horizon = self.horizon(now, known);
        let holds = |basis: Basis| {
            let mut merits = basis.merits.into_iter().zip([best.merit, linux.merit]);
            merits.all(|(then, now)| (now / then - 1.0).abs() <= NOISE)
                && horizon < 2.0 * basis.horizon
        };
        if !self.basis.is_some_and(holds) {
            self.wish = match known.snapshot.settings.search {
                SearchMode::Auto => self.search(now, known, &mut best, &linux),
                SearchMode::Exhaustive => self.enumerate(known, &mut best, &linux),
            };
            self.incumbent.clone_from(&best.slots);
            self.basis = Some(Basis { merits: [best.merit, linux.merit], horizon });
        }
        self.pace = best.useful.0;
        // A budget that earns nothing is not waited for.
        let trial = self.afford(known, &best, &linux, horizon);
        self.wish.take_if(|_| known.snapshot.settings.explore_share == 0.0);
        self.open = self.wish.is_some() || trial.as_ref().is_some_and(|trial| trial.gain > 0.0);
        (trial.map_or(Next::Enforce, |trial| trial.next), best.shares)
    }

    /// Makes old measurements count for little, at intervals that double while the groups stay.
    fn review(&mut self, now: Duration, known: &mut Knowledge) {
        // A job that was merely waiting for its input looks tied, so that is soon checked again.
        let is_tied = |id: &GroupId| known.snapshot.groups[id].solo.steadiness == Steadiness::Tied;
        let least = known.snapshot.settings.review
            / if self.contenders.iter().any(is_tied) { PATIENCE } else { 1 };
        if self.open || now < self.reviewed + least.max(self.reviewed - self.began) {
            return;
        }
        self.reviewed = now;
        // A group that has a slot to itself is checked there.
        let shared = self.incumbent.iter().filter(|slot| slot.len() > 1 || is_tied(&slot[0]));
        let doubted: Vec<GroupId> = shared.flatten().copied().collect();
        known.recheck(&doubted);
        known.ledgers().into_iter().for_each(|measurements| measurements.age());
        self.reopen();
    }

    /// Makes `best` the best of itself, these `proposals`, and what was tried lately. Returns the proposals.
    fn choose(
        &mut self,
        known: &Knowledge,
        proposals: Vec<Partition>,
        best: &mut Evaluation,
        linux: &Evaluation,
    ) -> Vec<Evaluation> {
        let judge = |slots: &Partition| Evaluation::of(known, slots, linux);
        let rivals: Vec<Evaluation> =
            proposals.iter().chain([&linux.slots]).filter_map(judge).collect();
        let earlier = self.tried.iter().rev().take(PATIENCE as usize).filter_map(judge);
        if let Some(together) = rivals.last().filter(|_| best.flaw.is_some()) {
            best.clone_from(together);
        }
        for rival in rivals.iter().cloned().chain(earlier).collect::<Vec<_>>() {
            if rival.takes_turns() && rival.windows > 0 && !self.tried.contains(&rival.slots) {
                self.tried.drain(..(self.tried.len() + 1).saturating_sub(REMEMBERED));
                self.tried.push(rival.slots.clone());
            }
            if rival.replaces(
                best,
                known.snapshot.settings.min_gain,
                known.ceiling(&self.contenders),
            ) {
                *best = rival;
            }
        }
        rivals
    }

    fn enumerate(
        &mut self,
        known: &Knowledge,
        best: &mut Evaluation,
        linux: &Evaluation,
    ) -> Option<TrialValue> {
        let next = Exhaustive::first(known, best, linux).or_else(|| {
            self.choose(known, Vec::from_iter(self.exhaustive.ran.clone()), best, linux);
            self.exhaustive.next(known, &self.contenders)
        })?;
        Some(TrialValue::new(known, next, f64::INFINITY, best))
    }

    /// While a group is young, it is taken to be as its program was.
    fn is_trusted(now: Duration, known: &Knowledge, id: &GroupId) -> bool {
        known.snapshot.groups[id].is_young(now) && known.record(id).is_some()
    }

    /// The groups that must be evaluated before this can be measured.
    fn pending(&self, now: Duration, known: &Knowledge, judged: &Evaluation) -> Vec<GroupId> {
        let is_measurable = is_measurable(known, &self.contenders);
        let is_pending = |(id, way): &(&GroupId, Way)| {
            let is_trusted = Self::is_trusted(now, known, id);
            known.lacks_reference_in(id, *way)
                && (is_measurable || known.feels_company(id))
                && !is_trusted
        };
        let members = judged
            .slots
            .iter()
            .zip(&judged.ways)
            .flat_map(|(slot, way)| slot.iter().map(|id| (id, *way)));
        let mut pending: Vec<GroupId> = members.filter(is_pending).map(|(id, _)| *id).collect();
        pending.sort();
        pending
    }

    /// Whether windows of this would teach anything, once the `pending` groups have been evaluated.
    fn can_measure(known: &Knowledge, judged: &Evaluation, pending: &[GroupId]) -> bool {
        judged.slots.iter().zip(&judged.ways).all(|(slot, way)| {
            let is_ready = |id| !known.lacks_reference_in(id, *way) || pending.contains(id);
            is_measurable(known, slot) && slot.iter().all(is_ready)
        })
    }

    /// Whether plain Linux has been measured to spend nearly all of the machine on work, and no meter
    /// could show a partition to be better.
    fn is_shown_to_waste_nothing(
        known: &Knowledge,
        linux: &Evaluation,
        ceiling: Option<f64>,
    ) -> bool {
        let is_clear = |id: &GroupId| {
            let group = &known.snapshot.groups[id];
            let is_hidden = group.may_spin() && known.is_blind_to(id);
            !is_hidden && !group.shows_waiting() && !known.feels_company(id)
        };
        linux.windows > 0
            && !linux.assumed
            && ceiling.is_some_and(|most| linux.useful.0 >= NEARLY_ALL * most)
            && linux.speeds.keys().all(is_clear)
    }

    /// Makes `best` the partition to enforce, and returns the trial that is worth most, if any is.
    fn search(
        &mut self,
        now: Duration,
        known: &Knowledge,
        best: &mut Evaluation,
        linux: &Evaluation,
    ) -> Option<TrialValue> {
        let proposer = self.proposer.get_or_insert_with(|| Proposer::new(known, &self.contenders));
        let proposals = proposer.propose(known);
        let mut rivals = self.choose(known, proposals, best, linux);
        // Where plain Linux wastes nothing, turns only move time from one group to another, which needs a reason.
        let ceiling = known.ceiling(&self.contenders);
        let is_fair = linux.is_even() || fairness::are_equals(&known.snapshot, &self.contenders);
        if known.shares_freely(&self.contenders) && best.is_linux() && is_fair {
            return None;
        }
        if is_fair && Self::is_shown_to_waste_nothing(known, linux, ceiling) {
            best.clone_from(linux);
            return None;
        }
        // What is enforced is measured as its turns come, once its groups can be.
        let pending = self.pending(now, known, best);
        if !pending.is_empty() {
            return Some(TrialValue::new(known, Next::Evaluate(pending), 1.0, best));
        }
        // No job is kept waiting for good on a guess.
        let is_guess = |id: &GroupId| known.is_guess(id) && !Self::is_trusted(now, known, id);
        if linux.windows == 0
            && self.contenders.iter().any(is_guess)
            && Self::can_measure(known, linux, &[])
        {
            return Some(TrialValue::new(known, Next::TryLinux, 1.0, best));
        }
        // Slots that fill the machine risk nothing, unless that rests on their members not spinning.
        let may_spin = |id: &GroupId| known.snapshot.groups[id].may_spin();
        let is_risky = |slot: &Vec<GroupId>| {
            known.snapshot.load(slot) > 1.0 + NOISE && slot.iter().any(may_spin)
        };
        let is_safe = best.is_full(ceiling) && !best.slots.iter().any(is_risky);
        if best.windows < LEAST_WINDOWS && !is_safe && Self::can_measure(known, best, &[]) {
            return Some(TrialValue::new(known, Next::Try(best.slots.clone()), best.noise, best));
        }
        if self.trials >= ROUNDS_PER_GROUP * self.contenders.len().max(2 * FEW) {
            return None;
        }
        rivals.extend((known.way(&self.contenders) == Way::Calm).then(|| linux.clone()));
        rivals.retain(|rival| (&rival.slots, &rival.ways) != (&best.slots, &best.ways));
        // A trial that is not yet worth its price is waited for, if it will be within a few reviews.
        let horizon =
            self.horizon(now, known).max((known.snapshot.settings.review * PATIENCE).as_secs_f64());
        let trials = rivals.iter().filter_map(|rival| {
            let pending = self.pending(now, known, rival);
            let is_measurable = Self::can_measure(known, rival, &pending);
            Some((
                rival,
                TrialValue::of_rival(known, rival, best, pending).filter(|_| is_measurable)?,
            ))
        });
        // A reference may yet show waiting that looks like work.
        let is_lean =
            best.ways == [Way::Calm] && known.wastes_nothing(&self.contenders) && best.is_even();
        let chosen = trials
            .filter(|(rival, _)| !is_lean || !self.pending(now, known, rival).is_empty())
            .filter(|(_, trial)| trial.worth(horizon) > 0.0)
            .max_by(|a, b| a.1.worth(horizon).total_cmp(&b.1.worth(horizon)));
        let has_room = !is_lean
            && ceiling
                .is_none_or(|most| best.merit * (1.0 + known.snapshot.settings.min_gain) < most);
        let proposer = self.proposer.as_mut()?;
        // With many groups, trying only the best guess would never show most pairs to the model.
        let is_busy =
            chosen.as_ref().is_some_and(|(rival, _)| rival.windows > 0 && rival.merit > best.merit);
        let probe = (has_room && !is_busy && !self.trials.is_multiple_of(FEW))
            .then(|| proposer.probe(known));
        let probe = probe
            .flatten()
            .map(|slots| TrialValue::new(known, Next::Try(slots), known.forecast.error(), best));
        proposer.retry(
            chosen.as_ref().filter(|_| probe.is_none()).map(|(rival, _)| rival.slots.clone()),
        );
        let trial = probe.or(chosen.map(|(_, trial)| trial));
        self.fruitless = if trial.is_some() { 0 } else { self.fruitless + 1 };
        // Only a meter that sees caches could tell the partitions that fill the machine apart.
        let may_improve =
            !best.is_full(ceiling) || self.contenders.iter().any(|id| known.sees_caches(id));
        let is_thinking =
            has_room && may_improve && proposer.wants_thought() && self.fruitless < 2 * PATIENCE;
        trial.or_else(|| is_thinking.then(|| TrialValue::new(known, Next::Enforce, NOISE, best)))
    }

    /// The trial that is wanted, if the budget can pay for it. If none is, turns that are in doubt are set against plain Linux.
    fn afford(
        &mut self,
        known: &Knowledge,
        best: &Evaluation,
        linux: &Evaluation,
        horizon: f64,
    ) -> Option<TrialValue> {
        let settings = &known.snapshot.settings;
        let is_thorough = settings.search == SearchMode::Exhaustive
            || settings.objective == Objective::Efficiency;
        let likely_gain = (1.0 - linux.useful.0 / best.useful.0).max(0.0);
        let is_seen = |id: &GroupId| known.needs_reference(id) && !known.is_blind_to(id);
        // A job may cease to spin, and look the same when it runs alone. And one window may not show whether it does.
        let is_in_doubt = self.reviewed > self.began && linux.windows < LEAST_WINDOWS
            || linux.windows <= PATIENCE && self.contenders.iter().any(|id| known.is_guess(id));
        let (trial, debt) = match self.wish.clone() {
            // These two were asked for at any cost in time, and half of such a search is worth nothing.
            Some(wish) if is_thorough && (self.trials > 0 || self.tried.is_empty()) => {
                (wish, f64::INFINITY)
            }
            Some(wish) if wish.worth(horizon) < 0.0 && !is_thorough => return None,
            Some(wish) => (wish, ADVANCE + GAIN_SHARE * likely_gain * horizon),
            None if best.takes_turns()
                && is_in_doubt
                && self.contenders.iter().any(is_seen)
                && !self.contenders.iter().any(|id| known.lacks_reference(id))
                && is_measurable(known, &self.contenders) =>
            {
                (TrialValue::new(known, Next::TryLinux, 0.0, best), 0.0)
            }
            None => return None,
        };
        self.budget.affords(trial.price, debt).then(|| {
            self.rounds += u64::from(matches!(trial.next, Next::Try(_) | Next::TryLinux));
            self.trials += usize::from(self.wish.take().is_some());
            self.basis = None;
            trial
        })
    }
}
