//! Suspects a process of working a cache side channel, by the ratios of its cache misses. Each
//! window of its cycles raises or lowers its score, and a child starts with its parent's.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use types::CacheCounts;

use crate::input::{SettingError, within};

/// A window halves if some ratio moved by more than this part, and doubles if none moved by more
/// than that.
const UNSTEADY: f64 = 0.5;
const STEADY: f64 = 0.1;
/// A process that has not run for this long is cleared, since it has no windows to be cleared by.
const REST: Duration = Duration::from_secs(60);

/// L2, last-level and TLB misses for each L1 miss, and write-backs for each line brought in.
/// One that has nothing to divide by is NaN, which passes no threshold.
fn ratios(counts: &CacheCounts) -> [f64; 4] {
    let over =
        |part: u64, whole: u64| if whole == 0 { f64::NAN } else { part as f64 / whole as f64 };
    let misses = [counts.l2_misses, counts.llc_misses, counts.tlb_misses];
    let [l2, llc, tlb] = misses.map(|misses| over(misses, counts.l1_misses));
    [l2, llc, tlb, over(counts.l2_write_backs, counts.l2_lines_in)]
}

/// The thesis's five thresholds, in its order.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Thresholds {
    pub l2_misses: f64,
    pub llc_misses: f64,
    pub write_backs: f64,
    pub tlb_high: f64,
    pub tlb_low: f64,
}

impl Thresholds {
    /// Halfway between the means of benign patterns and of those that thrash cache `lines`, or the
    /// translations of `pages`. The error says which the counts do not tell apart.
    pub fn calibrate(
        benign: &[CacheCounts],
        lines: &[CacheCounts],
        pages: &[CacheCounts],
    ) -> Result<Self, String> {
        let mean = |patterns: &[CacheCounts], at: usize| {
            let each =
                || patterns.iter().map(|counts| ratios(counts)[at]).filter(|ratio| !ratio.is_nan());
            each().sum::<f64>() / each().count() as f64
        };
        let between = |name: &str, low: f64, high: f64| match low < high {
            true => Ok((low + high) / 2.0),
            false => Err(format!(
                "the patterns do not differ in {name} as they should: {low:.3} is not below {high:.3}"
            )),
        };
        let tlb_high = between("TLB misses", mean(benign, 2), mean(pages, 2))?;
        Ok(Self {
            l2_misses: between("L2 misses", mean(benign, 0), mean(lines, 0))?.min(1.0),
            llc_misses: between("last-level misses", mean(benign, 1), mean(lines, 1))?.min(1.0),
            write_backs: between("write-backs", mean(lines, 3), mean(benign, 3))?,
            tlb_high,
            tlb_low: between("TLB misses", mean(lines, 2), tlb_high)?,
        })
    }

    fn suspects(&self, counts: &CacheCounts) -> bool {
        let [l2, llc, tlb, write_backs] = ratios(counts);
        let direct = l2 > self.l2_misses
            && llc > self.llc_misses
            && write_backs < self.write_backs
            && tlb < self.tlb_low;
        direct || tlb > self.tlb_high
    }
}

/// The `[detector]` table of the config. `configs/consolidator.toml` explains each key.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[allow(missing_docs)]
pub struct Detection {
    pub thresholds: Option<Thresholds>,
    pub mitigate: bool,
    pub rise: u32,
    pub fall: u32,
    pub suspect_at: u32,
    pub least_window: u64,
    pub most_window: u64,
    pub replay: Option<PathBuf>,
}

impl Default for Detection {
    fn default() -> Self {
        Self {
            thresholds: None,
            mitigate: true,
            rise: 1,
            fall: 1,
            suspect_at: 100,
            least_window: 4_000_000,
            most_window: 64_000_000,
            replay: None,
        }
    }
}

impl Detection {
    /// Checks every value against its limits.
    pub fn check(&self) -> Result<(), SettingError> {
        within("suspect_at", self.suspect_at, 1..=1_000_000)?;
        within("rise", self.rise, 1..=1_000_000)?;
        within("fall", self.fall, 1..=1_000_000)?;
        within("least_window", self.least_window, 500_000..=1 << 32)?;
        within("most_window", self.most_window, self.least_window..=1 << 40)?;
        let Some(limits) = self.thresholds else { return Ok(()) };
        let parts =
            [limits.l2_misses, limits.llc_misses].iter().all(|part| (0.0..=1.0).contains(part));
        match parts && limits.write_backs > 0.0 && (0.0..limits.tlb_high).contains(&limits.tlb_low) {
            true => Ok(()),
            false => Err(SettingError(
                "thresholds",
                "l2_misses and llc_misses must be from 0 to 1, write_backs above 0, and tlb_low below tlb_high".into(),
            )),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct ProcessScore {
    score: u32,
    suspected: bool,
    /// In cycles. Zero until its first window has ended.
    window: u64,
    counts: CacheCounts,
    ratios: Option<[f64; 4]>,
    /// Since its last window.
    rested: Duration,
}

/// Every watched process's score.
#[derive(Debug, Default)]
pub struct Detector(BTreeMap<i32, ProcessScore>);

impl Detector {
    /// Starts watching a process, with the score of the worst of `relatives`.
    pub fn watch(&mut self, pid: i32, relatives: &[i32]) {
        let worst = relatives
            .iter()
            .filter_map(|relatives| self.0.get(relatives))
            .max_by_key(|relatives| (relatives.suspected, relatives.score));
        let ProcessScore { score, suspected, .. } = worst.copied().unwrap_or_default();
        self.0.entry(pid).or_insert(ProcessScore { score, suspected, ..ProcessScore::default() });
    }

    /// Stops watching the processes that fail `keep`.
    pub fn retain(&mut self, keep: impl Fn(i32) -> bool) {
        self.0.retain(|pid, _| keep(*pid));
    }

    /// `None` if it is not watched. It is suspected from when its score reaches `suspect_at` until
    /// that is zero again.
    pub fn is_suspected(&self, pid: i32) -> Option<bool> {
        self.0.get(&pid).map(|record| record.suspected)
    }

    /// Takes in that this much time has gone by.
    pub fn pass(&mut self, time: Duration) {
        for record in self.0.values_mut() {
            record.rested += time;
            if record.rested >= REST {
                (record.score, record.suspected) = (0, false);
            }
        }
    }

    /// Takes in a sample of a watched process.
    pub fn add(&mut self, pid: i32, counts: CacheCounts, settings: &Detection) {
        let Some((record, thresholds)) = self.0.get_mut(&pid).zip(settings.thresholds) else {
            return;
        };
        let window = record.window.clamp(settings.least_window, settings.most_window);
        record.counts += counts;
        if record.counts.cycles < window {
            return;
        }
        let counts = std::mem::take(&mut record.counts);
        record.rested = Duration::ZERO;
        // The ceiling lets a process that has stopped be cleared in a bounded time.
        record.score = match thresholds.suspects(&counts) {
            true => (record.score + settings.rise).min(2 * settings.suspect_at),
            false => record.score.saturating_sub(settings.fall),
        };
        record.suspected =
            record.score >= settings.suspect_at || record.suspected && record.score > 0;
        let moves = record.ratios.replace(ratios(&counts)).map(|before| {
            let each = before.into_iter().zip(ratios(&counts));
            each.map(|(then, now)| (now - then).abs() / now.max(then)).fold(0.0, f64::max)
        });
        record.window = match moves {
            Some(UNSTEADY..) => window / 2,
            Some(..STEADY) => window * 2,
            _ => window,
        };
    }
}

#[cfg(test)]
mod tests {
    //! The thesis gives its cases in words and no counts, so these are composed to fit them.

    use super::*;

    const LIMITS: Thresholds = Thresholds {
        l2_misses: 0.5,
        llc_misses: 0.4,
        write_backs: 0.2,
        tlb_high: 0.6,
        tlb_low: 0.3,
    };
    const BENIGN: [u64; 4] = [20, 5, 40, 2];
    const DIRECT: [u64; 4] = [90, 80, 2, 5];
    const INDIRECT: [u64; 4] = [30, 10, 40, 120];

    /// Each ratio in percent.
    fn counts(
        cycles: u64,
        [l2_misses, llc_misses, l2_write_backs, tlb_misses]: [u64; 4],
    ) -> CacheCounts {
        let mut counts = CacheCounts::default();
        (counts.cycles, counts.l1_misses, counts.l2_lines_in) = (cycles, 100, 100);
        (counts.l2_misses, counts.llc_misses) = (l2_misses, llc_misses);
        (counts.l2_write_backs, counts.tlb_misses) = (l2_write_backs, tlb_misses);
        counts
    }

    fn settings(rise: u32, fall: u32, suspect_at: u32) -> Detection {
        Detection {
            thresholds: Some(LIMITS),
            rise,
            fall,
            suspect_at,
            least_window: 100,
            most_window: 800,
            ..Detection::default()
        }
    }

    #[test]
    fn a_direct_channel_needs_all_four_predicates_and_an_indirect_one_only_the_tlbs() {
        for case in 0..16 {
            let pick = |bit: u32, holds, fails| if case >> bit & 1 == 1 { holds } else { fails };
            let ratios = [pick(0, 51, 50), pick(1, 41, 40), pick(2, 19, 20), pick(3, 29, 30)];
            assert_eq!(LIMITS.suspects(&counts(0, ratios)), case == 15, "{ratios:?}");
        }
        assert!(
            LIMITS.suspects(&counts(0, INDIRECT)) && !LIMITS.suspects(&counts(0, [30, 10, 40, 60]))
        );
        let no_l1_misses = CacheCounts { tlb_misses: 5, ..CacheCounts::default() };
        assert!(!LIMITS.suspects(&no_l1_misses));
    }

    #[test]
    fn the_score_rises_and_falls_and_a_child_inherits_it() {
        let (mut detector, quick) = (Detector::default(), settings(2, 1, 4));
        detector.watch(1, &[]);
        let story = [DIRECT, BENIGN, BENIGN, DIRECT, INDIRECT, BENIGN, BENIGN, BENIGN, BENIGN];
        let seen = story.map(|ratios| {
            detector.add(1, counts(800, ratios), &quick);
            (detector.0[&1].score, u8::from(detector.0[&1].suspected))
        });
        assert_eq!(seen, [(2, 0), (1, 0), (0, 0), (2, 0), (4, 1), (3, 1), (2, 1), (1, 1), (0, 0)]);
        // With a threshold of one there is in effect no score, and one odd window is enough.
        detector.add(1, counts(800, DIRECT), &settings(1, 1, 1));
        detector.watch(2, &[1]);
        detector.watch(3, &[]);
        assert_eq!(
            [2, 3, 4].map(|pid| detector.is_suspected(pid)),
            [Some(true), Some(false), None]
        );
    }

    #[test]
    fn a_suspects_child_that_only_sleeps_is_cleared_and_a_busy_suspect_is_not() {
        let (mut detector, settings) = (Detector::default(), settings(1, 1, 1));
        detector.watch(1, &[]);
        detector.add(1, counts(800, DIRECT), &settings);
        detector.watch(2, &[1]);
        let seen = [0; 2].map(|_| {
            detector.add(1, counts(800, DIRECT), &settings);
            detector.pass(REST / 2);
            [1, 2].map(|pid| detector.is_suspected(pid) == Some(true))
        });
        assert_eq!(seen, [[true, true], [true, false]]);
    }

    #[test]
    fn a_window_grows_while_steady_shrinks_when_not_and_is_kept_between_samples() {
        let (mut detector, settings) = (Detector::default(), settings(1, 1, 9));
        detector.watch(1, &[]);
        let story = [BENIGN, BENIGN, BENIGN, BENIGN, BENIGN, DIRECT, BENIGN, DIRECT, BENIGN];
        let windows = story.map(|ratios| {
            detector.add(1, counts(800, ratios), &settings);
            detector.0[&1].window.clamp(100, 800)
        });
        assert_eq!(windows, [100, 200, 400, 800, 800, 400, 200, 100, 100]);
        let scores = [0; 3].map(|_| {
            detector.add(1, counts(40, DIRECT), &settings);
            detector.0[&1].score
        });
        assert_eq!(scores, [0, 0, 1]);
    }

    #[test]
    fn calibration_sets_each_threshold_between_the_patterns() {
        let [benign, lines, pages] = [BENIGN, DIRECT, INDIRECT].map(|ratios| [counts(0, ratios)]);
        let found = Thresholds::calibrate(&benign, &lines, &pages).unwrap();
        assert_eq!(
            [benign, lines, pages].map(|[counts]| found.suspects(&counts)),
            [false, true, true]
        );
        assert!((found.l2_misses - 0.55).abs() < 1e-9 && (found.tlb_high - 0.61).abs() < 1e-9);
        assert!(Thresholds::calibrate(&benign, &benign, &pages).unwrap_err().contains("L2 misses"));
        assert!(Thresholds::calibrate(&benign, &lines, &[]).is_err());
    }
}
