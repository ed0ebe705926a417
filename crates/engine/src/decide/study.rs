//! The planner for `--search auto` and `exhaustive`, which differ in their proposer. It decides
//! whether to evaluate the groups, try a partition, or enforce the best one known. A study opens
//! when the groups or their behaviour change, and from time to time; it closes when nothing untried
//! looks better than what is enforced.

use std::time::Duration;

use types::GroupId;

use super::appraisal::Appraisal;
use super::budget::Budget;
use super::partition::{Partition, tidy};
use super::proposer::Proposer;
use crate::estimate::knowledge::Knowledge;
use crate::estimate::ledger::LEAST_WINDOWS;
use crate::groups::solo::Steadiness;
use crate::input::settings::SearchMode;

/// A slot that has this many windows is not run again to settle a doubt.
const MOST_WINDOWS: u32 = 16;
/// Standard errors by which a partition must beat plain Linux. Many are tried, so some get lucky.
const SURE: f64 = 3.0;
/// To replace another rota takes less, as a mistake there costs little.
const ROTA_MARGIN: f64 = 0.01;
const FAIRLY_SURE: f64 = 1.0;
/// A trial stops once its partition cannot reach this part of the incumbent's merit.
const HOPELESS: f64 = 0.85;
/// A study opens when the incumbent falls to this part of what it was chosen for.
const DECAYED: f64 = 0.85;
/// Turns that use this part of the machine cost little.
const FULL: f64 = 0.9;
const WIDE_LEAD: f64 = 0.15;
const ROUNDS_PER_GROUP: usize = 3;
const LEAST_ROUNDS: usize = 60;
/// Rounds that are run whatever the budget says, while plain Linux has not been beaten.
const FIRST_ROUNDS: usize = 8;
/// Annealing gets this many more rounds to find something before the study closes.
const FRUITLESS_ROUNDS: u32 = 8;
const PROBES_PER_GUESS: usize = 8;
const LONGEST_BACKOFF: u32 = 40;
const REMEMBERED: usize = 48;
/// Jobs that advance together end together. So after a departure, turns that still keep the
/// machine full go on for this long before any time is spent on trials.
const LULL: Duration = Duration::from_secs(2);

/// What a planner wants to run in the next cycle.
pub(crate) enum Next {
    Evaluate(Vec<GroupId>),
    Try(Partition),
    Enforce,
}

#[derive(Debug, Default)]
pub(crate) struct Study {
    /// The groups that contend and may be paused, ascending.
    pub rota: Vec<GroupId>,
    pub incumbent: Partition,
    /// The rotas proposed for these groups, oldest first.
    pub tried: Vec<Partition>,
    pub open: bool,
    pub rounds: u64,
    pub budget: Budget,
    proposer: Option<Proposer>,
    /// The candidate that ran last, while it may yet win.
    candidate: Option<Partition>,
    optional_rounds: usize,
    fruitless: u32,
    /// The incumbent when the last study closed, and its merit then.
    settled: Option<(Partition, f64)>,
    backoff: u32,
    review_at: Duration,
    lull_until: Duration,
}

impl Study {
    pub fn has(&self, id: GroupId) -> bool {
        self.rota.binary_search(&id).is_ok()
    }

    pub fn linux(&self) -> Partition {
        vec![self.rota.clone()]
    }

    /// Follows a change of groups. While the rest is worked out, those that stay keep their slots,
    /// and a newcomer joins the first slot that has room for it.
    pub fn reshape(&mut self, now: Duration, known: &mut Knowledge, rota: Vec<GroupId>) {
        let mut slots = std::mem::take(&mut self.incumbent);
        let took_turns = slots.len() > 1;
        slots.iter_mut().for_each(|slot| slot.retain(|id| rota.binary_search(id).is_ok()));
        let mut first_timers = 0;
        for id in rota.iter().filter(|id| self.rota.binary_search(id).is_err()) {
            let room = known.scene.machine.capacity.0 - known.scene.groups[id].cpus().0;
            match slots.iter_mut().find(|slot| known.scene.cpus(slot).0 <= room) {
                Some(slot) => slot.push(*id),
                None => slots.push(vec![*id]),
            }
            known.scene.groups.entry(*id).and_modify(|group| {
                first_timers += usize::from(!std::mem::replace(&mut group.has_contended, true));
            });
        }
        self.budget
            .resize(known.scene.groups.values().filter(|g| g.has_contended).count(), first_timers);
        let only_left = rota.iter().all(|id| self.rota.binary_search(id).is_ok());
        self.lull_until = if only_left && took_turns { now + LULL } else { now };
        self.rota = rota;
        self.incumbent = tidy(if took_turns { slots } else { self.linux() });
        self.tried.clear();
        self.settled = None;
        self.reopen();
    }

    fn reopen(&mut self) {
        (self.open, self.optional_rounds, self.fruitless) = (true, 0, 0);
        (self.proposer, self.candidate) = (None, None);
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

    /// Whether the trial under way has already shown that its partition cannot win.
    pub fn is_hopeless(&self, known: &Knowledge) -> bool {
        let verdict = || {
            let candidate = Appraisal::of(known, self.candidate.as_ref()?, None)?;
            let incumbent = Appraisal::of(known, &self.incumbent, None)?;
            let best_case = candidate.merit * (1.0 + candidate.hope);
            Some(best_case < HOPELESS * incumbent.merit * (1.0 - incumbent.noise))
        };
        known.scene.settings.search == SearchMode::Auto && verdict().unwrap_or(false)
    }

    pub fn next(&mut self, now: Duration, known: &mut Knowledge) -> Next {
        if !self.open && !self.is_due(now, known) {
            return Next::Enforce;
        }
        if now < self.lull_until && self.incumbent.len() > 1 && self.is_full(known) {
            return Next::Enforce;
        }
        if std::mem::take(&mut known.changed) || !self.open {
            self.reopen();
        }
        let exhaustive = known.scene.settings.search == SearchMode::Exhaustive;
        let affordable = exhaustive || !self.budget.is_overdrawn();
        let Some(next) = affordable.then(|| self.advance(known)).flatten() else {
            if !affordable {
                self.play_safe(known);
            }
            self.close(now, known);
            return Next::Enforce;
        };
        self.rounds += u64::from(matches!(next, Next::Try(_)));
        next
    }

    fn is_due(&mut self, now: Duration, known: &mut Knowledge) -> bool {
        let merit = Appraisal::of(known, &self.incumbent, None).map(|now| now.merit);
        let decayed = match (merit, &self.settled) {
            (Some(merit), Some((_, promised))) => merit < DECAYED * promised,
            _ => true,
        };
        if known.changed || decayed {
            if !self.budget.allows_repair() {
                self.play_safe(known);
            }
            return self.budget.allows_repair();
        }
        let due = now >= self.review_at && self.budget.allows_curiosity();
        if due {
            known.ledger.age();
            known.recheck(&self.rota);
        }
        due
    }

    fn is_full(&self, known: &Knowledge) -> bool {
        let capacity = known.scene.machine.capacity.0;
        let used: f64 =
            self.incumbent.iter().map(|slot| known.scene.cpus(slot).0.min(capacity)).sum();
        used >= FULL * capacity * self.incumbent.len() as f64
    }

    /// For a rota that cannot be checked now. Turns that keep the machine full cost little even
    /// if they are needless; any others give way to plain Linux.
    fn play_safe(&mut self, known: &mut Knowledge) {
        if !self.is_full(known) {
            self.incumbent = self.linux();
        }
        known.changed = true;
    }

    fn close(&mut self, now: Duration, known: &Knowledge) {
        let same = self.settled.as_ref().is_some_and(|(slots, _)| *slots == self.incumbent);
        self.backoff = if same { (self.backoff * 2).min(LONGEST_BACKOFF) } else { 1 };
        // A job that was merely waiting for its input looks tied, so that is soon checked again.
        let tied =
            self.rota.iter().any(|id| known.scene.groups[id].solo.steadiness == Steadiness::Tied);
        self.review_at =
            now + known.scene.settings.review * self.backoff / if tied { 4 } else { 1 };
        self.settled = Appraisal::of(known, &self.incumbent, None).map(|a| (a.slots, a.merit));
        (self.open, self.proposer, self.candidate) = (false, None, None);
    }

    /// The next thing worth running, or `None` when there is nothing left to learn.
    fn advance(&mut self, known: &mut Knowledge) -> Option<Next> {
        let pending = known.unevaluated(&self.rota);
        if !pending.is_empty() {
            return Some(Next::Evaluate(pending));
        }
        let last = self.candidate.take();
        for slots in [self.linux(), self.incumbent.clone()] {
            if slots.iter().any(|slot| known.ledger.windows(slot) < LEAST_WINDOWS) {
                return Some(Next::Try(slots));
            }
        }
        known.introduce(&self.rota);
        let mut proposer = self.proposer.take().unwrap_or_else(|| Proposer::new(known, &self.rota));
        let next = self.compare(known, &mut proposer, last);
        self.proposer = Some(proposer);
        next
    }

    fn compare(
        &mut self,
        known: &Knowledge,
        proposer: &mut Proposer,
        last: Option<Partition>,
    ) -> Option<Next> {
        let (mut best, linux) = self.standing(known)?;
        let (min_gain, ceiling) = (known.scene.settings.min_gain, known.ceiling(&self.rota));
        // Half the margin that it took to leave plain Linux, so that noise cannot flap between them.
        if !best.beats(&linux, min_gain / 2.0, 0.0) {
            best = linux.clone();
        }
        let margin = |best: &Appraisal| if best.slots.len() == 1 { min_gain } else { ROTA_MARGIN };
        let judge = |slots: &Partition| Appraisal::of(known, slots, Some(&linux));
        let last = last.as_ref().and_then(judge);
        let proposals: Vec<Appraisal> = proposer.propose(known).iter().filter_map(judge).collect();
        let earlier: Vec<Appraisal> = self.tried.iter().rev().take(4).filter_map(judge).collect();
        for rival in last.iter().chain(&proposals).chain(&earlier) {
            self.remember(rival);
            // Plain Linux is at its noisiest when it is worst, and each window of it is dear. Turns
            // that use the whole machine risk nothing, so a wide lead is proof enough.
            let riskless = ceiling.is_some_and(|most| rival.merit * (1.0 + min_gain) >= most)
                && rival.beats(&best, WIDE_LEAD.max(min_gain), 0.0);
            let proven = rival.beats(&linux, min_gain, SURE)
                && rival.beats(&best, margin(&best), FAIRLY_SURE);
            if rival.windows >= LEAST_WINDOWS && (riskless || proven) {
                best = rival.clone();
            }
        }
        self.incumbent = best.slots.clone();
        if let Some(slots) = proposer.next_in_queue() {
            return Some(Next::Try(slots));
        }

        // Until a rota has won, the first candidate is not a luxury: it is the reason we run.
        let first = self.optional_rounds < FIRST_ROUNDS && best.slots.len() == 1;
        let limit = (ROUNDS_PER_GROUP * self.rota.len()).max(LEAST_ROUNDS);
        if !first && (self.optional_rounds >= limit || !self.budget.allows_curiosity()) {
            return None;
        }
        let bar = best.merit * (1.0 + margin(&best));
        let fills_machine = |slot: &Vec<GroupId>| {
            slot.len() == 1 && known.scene.cpus(slot).0 >= FULL * known.scene.machine.capacity.0
        };
        if ceiling.is_some_and(|most| bar >= most || best.slots.iter().all(fills_machine)) {
            return None;
        }
        let open = |rival: &&Appraisal| {
            rival.slots != best.slots
                && rival.slots.len() > 1
                && (rival.flaw.is_none() || rival.windows == 0)
                && rival.windows.min(best.windows) < MOST_WINDOWS
        };
        let leading = last.iter().filter(open).find(|rival| rival.merit > bar);
        // What looks better already comes before what merely might be: time may run out.
        let hopeful = [0.0, 1.0].into_iter().find_map(|faith| {
            proposals.iter().filter(open).find(|r| r.merit * (1.0 + faith * r.hope) > bar)
        });
        // With many groups, trying only the best guess would never show most pairs to the model.
        let probe = proposer.probe().filter(|slots| {
            leading.is_none()
                && known.forecast.has_more_to_learn()
                && !self.optional_rounds.is_multiple_of(PROBES_PER_GUESS)
                && slots.iter().any(|slot| known.ledger.windows(slot) == 0)
        });
        if let Some(slots) = probe {
            (self.optional_rounds, self.fruitless) = (self.optional_rounds + 1, 0);
            return Some(Next::Try(slots));
        }
        let Some(rival) = leading.or(hopeful) else {
            self.optional_rounds += 1;
            self.fruitless += 1;
            let more = proposer.wants_thought() && self.fruitless < FRUITLESS_ROUNDS;
            return more.then_some(Next::Enforce);
        };
        (self.optional_rounds, self.fruitless) = (self.optional_rounds + 1, 0);
        self.candidate = Some(rival.slots.clone());
        // Measure whichever side of the comparison is less certain.
        let doubt_is_ours = best.windows < MOST_WINDOWS
            && rival.windows >= LEAST_WINDOWS
            && (best.noise > rival.noise || rival.windows >= MOST_WINDOWS);
        Some(Next::Try(if doubt_is_ours { best.slots } else { rival.slots.clone() }))
    }

    fn remember(&mut self, rival: &Appraisal) {
        if rival.slots.len() > 1 && rival.windows > 0 && !self.tried.contains(&rival.slots) {
            if self.tried.len() == REMEMBERED {
                self.tried.remove(0);
            }
            self.tried.push(rival.slots.clone());
        }
    }
}
