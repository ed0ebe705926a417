//! Decides from the times so far which ways still run, when to stop, and which has won.
//!
//! Times are compared as logarithms, over the rounds in which both ways ran, by Student's t with the spread
//! pooled over all the ways. Way 0 is the plain one.

use std::collections::BTreeMap;
use std::time::Duration;

use distrs::StudentsT;

pub const PLAIN: usize = 0;
/// A smaller difference than this factor, or these seconds, is not worth a change of habit.
const WORTHWHILE: f64 = 1.05;
const NOTICEABLE_S: f64 = 0.02;
/// One way beats another if it is ahead by one of these factors, with that chance of being wrong. The chances are
/// this small since the question is asked of each way, and after each round. They shrink after `FEW_ROUNDS`.
const CLAIMS: [(f64, f64); 2] = [(1.0, 0.001), (1.1, 0.01)];
const FEW_ROUNDS: f64 = 4.0;
/// How sure that more runs would find nothing worthwhile.
const TO_STOP: f64 = 0.95;
/// How sure that a rival is not worthwhile against the leader, before its runs go to the others.
const TO_DROP: f64 = 0.8;
/// No machine is taken to repeat a time better than this.
const LEAST_SPREAD: f64 = 0.01;
/// Runs that were cut off show no spread, and such crowded runs vary the most. They are taken to have
/// this spread, with these degrees of freedom.
const SPREAD_OF_CUT: (f64, f64) = (0.15, 10.0);
/// A run is ended once it has taken this many times as long as the leader's, and this much more.
const HOPELESS: f64 = 2.0;
const SLACK_S: f64 = 0.25;
const ROUNDS: std::ops::RangeInclusive<u32> = 2..=30;

/// One run.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    pub seconds: f64,
    /// A digest of what it printed. `None` if it was ended early.
    pub output: Option<u64>,
}

impl Timing {
    pub fn is_cut(&self) -> bool {
        self.output.is_none()
    }
}

impl std::fmt::Display for Timing {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{:.2} s", if self.is_cut() { "over " } else { "" }, self.seconds)
    }
}

/// How many times as fast one way was as another.
#[derive(Clone, Copy, Debug)]
pub struct Lead {
    pub ratio: f64,
    /// The standard error of its logarithm, and the degrees of freedom of that.
    error: f64,
    freedom: f64,
    rounds: usize,
}

impl Lead {
    /// It is below this bound with this probability.
    pub fn bound(&self, probability: f64) -> f64 {
        self.ratio * (StudentsT::ppf(probability, self.freedom) * self.error).exp()
    }
}

pub struct Contest {
    /// For each way, by round.
    runs: Vec<BTreeMap<u32, Timing>>,
    /// The first run of all, and its way. It is not counted.
    pub warm_up: Option<(usize, Timing)>,
    pub rounds: u32,
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

/// The sum of the squares of their distances from their mean.
fn squares(values: &[f64]) -> f64 {
    values.iter().map(|value| (value - mean(values)).powi(2)).sum()
}

impl Contest {
    pub fn new(ways: usize) -> Self {
        Self { runs: vec![BTreeMap::new(); ways], warm_up: None, rounds: 0 }
    }

    pub fn record(&mut self, way: usize, timing: Timing) {
        self.runs[way].insert(self.rounds, timing);
    }

    pub fn runs(&self, way: usize) -> impl Iterator<Item = &Timing> + Clone {
        self.runs[way].values()
    }

    fn ways(&self) -> std::ops::Range<usize> {
        0..self.runs.len()
    }

    /// The geometric mean of its times.
    pub fn seconds(&self, way: usize) -> Option<f64> {
        let logs = Vec::from_iter(self.runs(way).map(|run| run.seconds.ln()));
        (!logs.is_empty()).then(|| mean(&logs).exp())
    }

    fn fastest(&self, counts: impl Fn(usize) -> bool) -> Option<usize> {
        let timed = self
            .ways()
            .filter(|way| counts(*way))
            .filter_map(|way| Some((way, self.seconds(way)?)));
        timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(way, _)| way)
    }

    /// The fastest so far, of those that have run to their end.
    pub fn leader(&self) -> Option<usize> {
        self.fastest(|way| self.runs(way).any(|run| !run.is_cut()))
    }

    /// A leader of one run may be a slow way that came first, so the first run of all still bounds it.
    pub fn best_seconds(&self) -> f64 {
        let first = self.warm_up.map(|(_, run)| run.seconds);
        let leader = self.leader().and_then(|way| self.seconds(way));
        let first = first.filter(|_| self.rounds < 2 || leader.is_none());
        leader.into_iter().chain(first).reduce(f64::min).unwrap_or_default()
    }

    /// When the next run is ended.
    pub fn limit(&self) -> Duration {
        Duration::from_secs_f64(HOPELESS * self.best_seconds() + SLACK_S)
    }

    /// How long this way's next run is likely to take.
    pub fn expected(&self, way: usize) -> Duration {
        Duration::from_secs_f64(self.seconds(way).unwrap_or(self.best_seconds()))
    }

    /// The spread of a time's logarithm, and its degrees of freedom.
    fn spread(&self) -> Option<(f64, f64)> {
        let (mut sum, mut freedom) = (0.0, 0.0);
        for way in self.ways() {
            let whole = self.runs(way).filter(|run| !run.is_cut());
            let logs = Vec::from_iter(whole.map(|run| run.seconds.ln()));
            sum += squares(&logs);
            freedom += logs.len().saturating_sub(1) as f64;
        }
        (freedom > 0.0).then(|| ((sum / freedom).sqrt().max(LEAST_SPREAD), freedom))
    }

    /// The logarithm of a way's lead in each round that both ran in.
    fn leads(&self, way: usize, over: usize) -> Vec<f64> {
        Vec::from_iter(self.runs[way].iter().filter_map(|(round, run)| {
            Some((self.runs[over].get(round)?.seconds / run.seconds).ln())
        }))
    }

    /// The lead over the plain way, as it is reported. That way often varies far more than the others, so
    /// the spread of them all is only the least that is assumed.
    pub fn gain(&self, way: usize) -> Option<Lead> {
        let (lead, logs) = (self.lead(way, PLAIN)?, self.leads(way, PLAIN));
        let error_of = |spread: f64| spread / (lead.rounds as f64).sqrt();
        let own = (squares(&logs) / (logs.len().max(2) - 1) as f64).sqrt();
        let measured = Lead { error: lead.error.max(error_of(own)), ..lead };
        let (spread, freedom) = SPREAD_OF_CUT;
        let assumed = Lead { error: error_of(spread), freedom, ..lead };
        let is_cut = self.runs(way).chain(self.runs(PLAIN)).any(Timing::is_cut);
        let is_wider = assumed.bound(TO_STOP) > measured.bound(TO_STOP);
        Some(if is_cut && is_wider { assumed } else { measured })
    }

    fn lead(&self, way: usize, over: usize) -> Option<Lead> {
        let logs = self.leads(way, over);
        let ((spread, freedom), rounds) = (self.spread().filter(|_| !logs.is_empty())?, logs.len());
        let error = spread * (2.0 / rounds as f64).sqrt();
        Some(Lead { ratio: mean(&logs).exp(), error, freedom, rounds })
    }

    /// One bad run may be an accident. That is enough to drop a rival, but not to blame the plain way.
    fn is_hopeless(&self, way: usize) -> bool {
        self.runs[way].len() > usize::from(way == PLAIN) && self.runs(way).all(Timing::is_cut)
    }

    pub fn beats(&self, way: usize, other: usize) -> bool {
        if way == other || self.runs(way).filter(|run| !run.is_cut()).count() < 2 {
            return false;
        }
        let saved = self.seconds(other).zip(self.seconds(way)).map(|(more, less)| more - less);
        let is_clear = |lead: Lead| {
            let looks = (lead.rounds as f64 / FEW_ROUNDS).max(1.0);
            let holds = |(factor, risk): (f64, f64)| lead.bound(risk / looks) > factor;
            lead.rounds > 1 && lead.ratio > WORTHWHILE && CLAIMS.into_iter().any(holds)
        };
        self.is_hopeless(other)
            || saved > Some(NOTICEABLE_S) && self.lead(way, other).is_some_and(is_clear)
    }

    /// The ways that have not lost.
    pub fn contenders(&self) -> Vec<usize> {
        let leader = self.leader();
        let has_lost =
            |way| leader.is_some_and(|leader| self.is_hopeless(way) || self.beats(leader, way));
        self.ways().filter(|way| !has_lost(*way)).collect()
    }

    /// Those of them that run next. Time is short, so a rival sits out while it is unlikely to be worth more
    /// than the leader. The plain way always runs, since a winner must beat it.
    pub fn next_round(&self) -> Vec<usize> {
        let leader = self.leader().filter(|leader| *leader != PLAIN);
        let lead = |way| self.lead(way, leader.filter(|leader| *leader != way && way != PLAIN)?);
        let is_behind = |lead: Lead| lead.rounds > 1 && lead.bound(TO_DROP) < WORTHWHILE;
        let (mut ways, has_winner) = (self.contenders(), self.winner().is_some());
        ways.retain(|way| has_winner || !lead(*way).is_some_and(is_behind));
        ways
    }

    /// The fastest of those that clearly beat the plain way. The plain way must clearly beat every other.
    pub fn winner(&self) -> Option<usize> {
        let beats_all = |way| self.ways().all(|other| other == way || self.beats(way, other));
        self.fastest(|way| if way == PLAIN { beats_all(way) } else { self.beats(way, PLAIN) })
    }

    /// Whether no way that is left could be better by enough than the one that would be advised.
    pub fn is_clear(&self) -> bool {
        let choice = self.winner().unwrap_or(PLAIN);
        let enough = WORTHWHILE.max(1.0 + NOTICEABLE_S / self.best_seconds());
        let is_no_better = |way: usize| {
            let is_small = |lead: Lead| lead.rounds > 1 && lead.bound(TO_STOP) < enough;
            way == choice || self.lead(way, choice).is_some_and(is_small)
        };
        // More runs may yet show that every other way does harm.
        let is_behind = |way| self.lead(PLAIN, way).is_some_and(|lead| lead.ratio > enough);
        let may_win = self.winner().is_none() && self.ways().skip(1).all(is_behind);
        !may_win
            && self.runs[choice].len() >= *ROUNDS.start() as usize
            && self.contenders().into_iter().all(is_no_better)
    }

    pub fn is_settled(&self) -> bool {
        self.is_clear() || self.rounds >= *ROUNDS.end()
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_pcg::Pcg64;

    use super::*;

    /// Plays 45 s of a contest among ways that take these seconds, give or take the part `noise`. One run in
    /// twenty is a third slower still.
    fn played(seconds: [f64; 4], noise: f64, seed: u64) -> Contest {
        let (mut contest, mut random) = (Contest::new(4), Pcg64::seed_from_u64(seed));
        contest.warm_up = Some((1, Timing { seconds: seconds[1], output: Some(0) }));
        let mut spent = seconds[1];
        while spent < 45.0 && !contest.is_settled() {
            contest.rounds += 1;
            for way in contest.next_round() {
                let swing: f64 = (0..3).map(|_| random.random_range(-noise..noise)).sum();
                let taken =
                    seconds[way] * (swing + 0.3 * f64::from(random.random_bool(0.05))).exp();
                let limit = contest.limit().as_secs_f64();
                contest.record(
                    way,
                    Timing { seconds: taken.min(limit), output: (taken < limit).then_some(0) },
                );
                spent += taken.min(limit);
            }
        }
        contest
    }

    #[test]
    fn equal_ways_seldom_have_a_winner_however_noisy_or_short_they_are() {
        for (seconds, noise) in [(3.0, 0.02), (3.0, 0.1), (0.5, 0.1), (0.005, 0.3)] {
            let named = (0..400).filter_map(|seed| played([seconds; 4], noise, seed).winner());
            assert!(named.clone().count() <= 4, "{seconds} s, {noise}: {}", named.count());
        }
    }

    #[test]
    fn the_winner_is_within_a_twentieth_of_the_best() {
        for seconds in [[30.0, 3.0, 3.0, 5.0], [4.0, 3.4, 2.8, 4.0], [1.0, 1.3, 2.5, 1.4]] {
            let best = seconds.into_iter().fold(f64::MAX, f64::min);
            let winners = (0..200).filter_map(|seed| played(seconds, 0.04, seed).winner());
            let right = winners.filter(|way| seconds[*way] <= WORTHWHILE * best).count();
            assert!(right >= 150, "{seconds:?}: {right}");
        }
    }

    #[test]
    fn steady_rivals_do_not_narrow_the_gain_over_a_plain_way_that_varies_or_was_cut_off() {
        for (plain, output, truth) in [([1.5, 2.0], Some(0), 1.45), ([2.25, 2.25], None, 1.9)] {
            let mut contest = Contest::new(4);
            for seconds in plain {
                contest.rounds += 1;
                contest.record(PLAIN, Timing { seconds, output });
                (1..4)
                    .for_each(|way| contest.record(way, Timing { seconds: 1.0, output: Some(0) }));
            }
            let low = contest.gain(1).unwrap().bound(0.025);
            assert!((1.0..truth).contains(&low), "{low}");
        }
    }

    #[test]
    fn a_run_that_was_cut_off_does_not_narrow_a_gain() {
        let low = |output| {
            let mut contest = Contest::new(2);
            for seconds in [1.0, 1.4] {
                contest.rounds += 1;
                contest.record(PLAIN, Timing { seconds: 3.0, output });
                contest.record(1, Timing { seconds, output: Some(0) });
            }
            contest.gain(1).unwrap().bound(0.025)
        };
        assert!(low(None) <= low(Some(0)));
    }

    #[test]
    fn a_hopeless_way_is_cut_off_and_a_clear_answer_ends_it() {
        let contest = played([30.0, 1.0, 30.0, 30.0], 0.02, 1);
        assert_eq!([0, 1, 2, 3].map(|way| contest.runs(way).count()), [2, 2, 1, 1]);
        assert_eq!((contest.winner(), contest.is_clear()), (Some(1), true));
    }
}
