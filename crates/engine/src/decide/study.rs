//! The planner for `--search auto` and `exhaustive`, which differ in their proposer.
//!
//! It enforces the partition that the estimates favour, from the first cycle on. While another may
//! be better, that one is tried, as soon as the purse can pay. Once none may be, plain Linux is still
//! run now and then, since the gain is measured against it. `docs/architecture.md` has the method.

use std::time::Duration;

use types::GroupId;

use super::appraisal::Appraisal;
use super::partition::{Next, Partition, tidy};
use super::proposer::Proposer;
use super::purse::Purse;
use super::{layout, order};
use crate::estimate::knowledge::Knowledge;
use crate::estimate::learning::is_measurable;
use crate::groups::solo::Steadiness;
use crate::input::settings::{Objective, SearchMode};
use crate::input::tuning::{
    ADVANCE, FEW, GAIN_SHARE, LEAST_WINDOWS, MEMORY, NOISE, PATIENCE, ROUNDS_PER_GROUP,
};

/// The most partitions that are kept for `explain`.
const REMEMBERED: usize = 48;

#[derive(Debug, Default)]
pub(crate) struct Study {
    /// The groups that contend and may be paused, ascending.
    pub rota: Vec<GroupId>,
    pub incumbent: Partition,
    /// The partitions that have been measured for these groups, oldest first.
    pub tried: Vec<Partition>,
    /// The choice may yet change.
    pub open: bool,
    pub rounds: u64,
    pub purse: Purse,
    /// The incumbent's useful CPUs, against which a trial's loss is counted.
    pub pace: f64,
    proposer: Option<Proposer>,
    /// The trial that waits for the purse.
    wish: Option<Next>,
    /// The partition that was tried last.
    candidate: Option<Partition>,
    /// The merits of the incumbent and of plain Linux at the last choice. `None` calls for a new one.
    basis: Option<(f64, f64)>,
    /// Since the study last opened: its trials, and the choices in a row that found nothing to try.
    trials: usize,
    fruitless: u32,
    /// Since when these groups have been the rota, and when they were last reviewed.
    began: Duration,
    reviewed: Duration,
}

impl Study {
    pub fn has(&self, id: GroupId) -> bool {
        self.rota.binary_search(&id).is_ok()
    }

    pub fn linux(&self) -> Partition {
        vec![self.rota.clone()]
    }

    /// Follows a change of groups. Until the next choice, those that stay keep their slots, and a
    /// newcomer joins the first slot that has room for it.
    pub fn reshape(&mut self, now: Duration, known: &Knowledge, rota: Vec<GroupId>) {
        let mut slots = std::mem::take(&mut self.incumbent);
        let took_turns = slots.len() > 1;
        slots.iter_mut().for_each(|slot| slot.retain(|id| rota.binary_search(id).is_ok()));
        for id in rota.iter().filter(|id| took_turns && !self.has(**id)) {
            let room = known.scene.machine.capacity.0 - known.scene.groups[id].cpus().0;
            match slots.iter_mut().find(|slot| known.scene.cpus(slot).0 <= room) {
                Some(slot) => slot.push(*id),
                None => slots.push(vec![*id]),
            }
        }
        self.rota = rota;
        self.incumbent = tidy(if took_turns { slots } else { self.linux() });
        self.tried.clear();
        (self.began, self.reviewed) = (now, now);
        self.reopen();
    }

    fn reopen(&mut self) {
        (self.open, self.trials, self.fruitless) = (true, 0, 0);
        (self.proposer, self.candidate, self.basis) = (None, None, None);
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
    pub fn standing(&self, known: &Knowledge) -> Option<(Appraisal, Appraisal)> {
        let linux = Appraisal::of(known, &self.linux(), None).filter(|_| !self.rota.is_empty())?;
        Some((Appraisal::of(known, &self.incumbent, Some(&linux))?, linux))
    }

    /// What is to run in the next cycle, and the fair shares of the incumbent's slots.
    pub fn next(&mut self, now: Duration, known: &mut Knowledge) -> (Next, Vec<f64>) {
        self.review(now, known);
        if std::mem::take(&mut known.changed) {
            self.reopen();
        }
        known.introduce(&self.rota);
        let Some((mut best, linux)) = self.standing(known) else {
            return (Next::Enforce, Vec::new());
        };
        let moved = |then: f64, now: f64| (now / then - 1.0).abs() > NOISE;
        if self
            .basis
            .is_none_or(|(ours, theirs)| moved(ours, best.merit) || moved(theirs, linux.merit))
            || self.wish.is_none() && !self.pending(now, known).is_empty()
        {
            self.wish = self.choose(now, known, &mut best, &linux);
            self.incumbent.clone_from(&best.slots);
            (self.open, self.basis) = (self.wish.is_some(), Some((best.merit, linux.merit)));
        }
        self.pace = best.useful.0;
        // Turns that fill the machine can wait to be checked, and a short job cannot.
        if !best.is_linux()
            && best.is_full(known.ceiling(&self.rota))
            && order::is_hurried(known, &self.rota)
        {
            return (Next::Enforce, best.shares);
        }
        let trial = self.afford(now, known, &best, &linux);
        // A purse that earns nothing is not waited for.
        if trial.is_none() && known.scene.settings.explore_share == 0.0 {
            (self.wish, self.open) = (None, false);
        }
        (trial.unwrap_or(Next::Enforce), best.shares)
    }

    /// Makes old measurements count for little, at intervals that double while the groups stay.
    fn review(&mut self, now: Duration, known: &mut Knowledge) {
        // A job that was merely waiting for its input looks tied, so that is soon checked again.
        let is_tied = |id: &GroupId| known.scene.groups[id].solo.steadiness == Steadiness::Tied;
        let least =
            known.scene.settings.review / if self.rota.iter().any(is_tied) { PATIENCE } else { 1 };
        if self.open || now < self.reviewed + least.max(self.reviewed - self.began) {
            return;
        }
        self.reviewed = now;
        // A group that has a slot to itself is checked there.
        let shared = self.incumbent.iter().filter(|slot| slot.len() > 1 || is_tied(&slot[0]));
        let doubted: Vec<GroupId> = shared.flatten().copied().collect();
        known.recheck(&doubted);
        known.ledger.age();
        self.reopen();
    }

    /// Whether a group is still taken to behave as its program did before.
    fn is_trusted(now: Duration, known: &Knowledge, id: &GroupId) -> bool {
        known.scene.groups[id].is_young(now) && known.remembered(id).is_some()
    }

    /// The groups to evaluate.
    fn pending(&self, now: Duration, known: &Knowledge) -> Vec<GroupId> {
        if known.scene.settings.search == SearchMode::Exhaustive {
            return known.unevaluated(&self.rota);
        }
        // A reference serves to measure a group in company. In so large a crowd that is not done.
        let is_measurable = is_measurable(known, &self.rota);
        let is_pending = |id: &&GroupId| {
            known.lacks_reference(id)
                && (is_measurable || known.feels_company(id))
                && !Self::is_trusted(now, known, id)
        };
        self.rota.iter().filter(is_pending).copied().collect()
    }

    /// Makes `best` the partition to enforce, and returns the trial that might change that.
    fn choose(
        &mut self,
        now: Duration,
        known: &Knowledge,
        best: &mut Appraisal,
        linux: &Appraisal,
    ) -> Option<Next> {
        let (settings, pending) = (&known.scene.settings, self.pending(now, known));
        let exhaustive = settings.search == SearchMode::Exhaustive;
        let unmeasured =
            |it: &Appraisal| (it.windows < LEAST_WINDOWS).then(|| Next::Try(it.slots.clone()));
        let evaluation = (!pending.is_empty()).then_some(Next::Evaluate(pending));
        // The thesis predicts nothing, so it measures before it chooses.
        if let Some(first) =
            evaluation.clone().or(unmeasured(linux)).or(unmeasured(best)).filter(|_| exhaustive)
        {
            return Some(first);
        }
        let judge = |slots: &Partition| Appraisal::of(known, slots, Some(linux));
        let proposer = self.proposer.get_or_insert_with(|| Proposer::new(known, &self.rota));
        let proposals = self.candidate.take().into_iter().chain(proposer.propose(known));
        let rivals: Vec<Appraisal> =
            proposals.filter_map(|slots| judge(&slots)).chain([linux.clone()]).collect();
        let earlier = self.tried.iter().rev().take(PATIENCE as usize).filter_map(judge);
        if best.flaw.is_some() {
            *best = linux.clone();
        }
        for rival in rivals.iter().cloned().chain(earlier).collect::<Vec<_>>() {
            self.remember(&rival);
            if rival.replaces(best, settings.min_gain, known.ceiling(&self.rota)) {
                *best = rival;
            }
        }
        if exhaustive {
            return self.proposer.as_mut()?.next_in_queue().map(Next::Try);
        }
        if evaluation.is_some() || self.rota.iter().any(|id| known.lacks_reference(id)) {
            return evaluation;
        }
        // Turns rest on a guess until their groups have been seen to share.
        let is_guess = |id: &GroupId| {
            known.spin(id) > 0.0
                && !known.is_blind_to(id)
                && known.account.spin(id).is_none()
                && !Self::is_trusted(now, known, id)
        };
        if linux.windows == 0 && self.rota.iter().any(is_guess) && is_measurable(known, &self.rota)
        {
            return Some(Next::Try(self.linux()));
        }
        // Slots that are expected to fill the machine are measured as their turns come.
        let is_full = best.is_full(known.ceiling(&self.rota));
        unmeasured(best).filter(|_| !is_full).or_else(|| self.hopeful(known, best, &rivals))
    }

    /// A trial of a partition that may be better than `best`.
    fn hopeful(
        &mut self,
        known: &Knowledge,
        best: &Appraisal,
        rivals: &[Appraisal],
    ) -> Option<Next> {
        if self.trials >= ROUNDS_PER_GROUP * self.rota.len().max(2 * FEW) {
            return None;
        }
        let (min_gain, ceiling) = (known.scene.settings.min_gain, known.ceiling(&self.rota));
        let has_room = ceiling.is_none_or(|most| best.merit * (1.0 + min_gain) < most);
        let is_open = |rival: &&Appraisal| {
            rival.slots != best.slots
                && (has_room || rival.is_linux())
                && (rival.flaw.is_none() || rival.windows == 0)
                && rival.windows.min(best.windows) < MEMORY
        };
        let reaches = |rival: &Appraisal, faith: f64| {
            rival.merit * (1.0 + faith * rival.hope) > best.bar(rival, min_gain)
        };
        let first = |faith| rivals.iter().filter(is_open).find(|rival| reaches(rival, faith));
        // With many groups, trying only the best guess would never show most pairs to the model.
        let proposer = self.proposer.as_mut()?;
        let probes = has_room
            && self.rota.iter().any(|id| known.sees_caches(id))
            && known.forecast.has_more_to_learn()
            && !self.trials.is_multiple_of(FEW)
            && first(0.0).is_none_or(|rival| rival.windows == 0);
        let is_new = |slots: &Partition| slots.iter().any(|slot| known.ledger.windows(slot) == 0);
        if let Some(slots) = probes.then(|| proposer.probe()).flatten().filter(is_new) {
            self.fruitless = 0;
            return Some(Next::Try(slots));
        }
        // What looks better already comes before what merely might be.
        let Some(rival) = first(0.0).or_else(|| first(1.0)) else {
            self.fruitless += 1;
            let searching = has_room && proposer.wants_thought() && self.fruitless < 2 * PATIENCE;
            return searching.then_some(Next::Enforce);
        };
        (self.candidate, self.fruitless) = (Some(rival.slots.clone()), 0);
        // Whichever side of the comparison is less certain is measured.
        let doubt_is_ours = best.windows < MEMORY
            && rival.windows >= PATIENCE
            && (best.noise > rival.noise || rival.windows >= MEMORY);
        Some(Next::Try(if doubt_is_ours { &best.slots } else { &rival.slots }.clone()))
    }

    /// The trial that is wanted, if the purse can pay for it. A trial that may change the choice may
    /// borrow against the likely gain. One that only measures that gain may not.
    fn afford(
        &mut self,
        now: Duration,
        known: &Knowledge,
        best: &Appraisal,
        linux: &Appraisal,
    ) -> Option<Next> {
        let settings = &known.scene.settings;
        // The others are likely to need as long as the group that has had most.
        let served = self.rota.iter().filter_map(|id| Some(known.account.lives.get(id)?.served));
        let horizon = served.fold(0.0, f64::max) * (self.rota.len() - 1) as f64;
        let likely_gain = (1.0 - linux.useful.0 / best.useful.0).max(0.0);
        let is_seen = |id: &GroupId| {
            known.needs_reference(id) && !known.is_blind_to(id) && !Self::is_trusted(now, known, id)
        };
        let is_thorough = settings.search == SearchMode::Exhaustive
            || settings.objective == Objective::Efficiency;
        let (next, limit) = match &self.wish {
            // These two were asked for at any cost in time, and half of such a search is worth nothing.
            Some(wish) if is_thorough && (self.trials > 0 || self.tried.is_empty()) => {
                (wish.clone(), f64::INFINITY)
            }
            Some(wish) => (wish.clone(), ADVANCE + GAIN_SHARE * likely_gain * horizon),
            None if !best.is_linux()
                && (linux.windows < LEAST_WINDOWS
                    || linux.noise > NOISE && linux.windows < PATIENCE * MEMORY)
                && self.rota.iter().any(is_seen)
                && !self.rota.iter().any(|id| known.lacks_reference(id))
                && is_measurable(known, &self.rota) =>
            {
                (Next::Try(self.linux()), settings.loss_share() * horizon)
            }
            None => return None,
        };
        let price = layout::price(known, &next, &best.slots, best.useful);
        self.purse.affords(price, limit).then(|| {
            self.rounds += u64::from(matches!(next, Next::Try(_)));
            self.trials += usize::from(self.wish.take().is_some());
            self.basis = None;
            next
        })
    }

    fn remember(&mut self, rival: &Appraisal) {
        if !rival.is_linux() && rival.windows > 0 && !self.tried.contains(&rival.slots) {
            if self.tried.len() == REMEMBERED {
                self.tried.remove(0);
            }
            self.tried.push(rival.slots.clone());
        }
    }
}
