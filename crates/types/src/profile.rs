//! The `profile` meter: tells work from waiting by where a group's samples fall.
//!
//! Working code takes the same CPU time for each unit of progress, crowded or not. Waiting code
//! takes more when the group is crowded. So the places whose share of the samples has grown
//! beyond chance are set aside, and what is left is work. Pooling all that is left, rather than
//! taking a low quantile of each place's ratio, keeps short windows from biasing the result.
//!
//! Code that is plainly waiting has a place of its own, and needs no such comparison.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A place is 16 bytes of a mapping. Shifting its key gives its 256 bytes, its 4 KiB page, and then its
/// mapping, which is how waiting that is spread thinly over a library comes to light.
const LEVELS: [u32; 3] = [4, 8, 32];
/// A place is waiting if its share grew by this factor, by this many standard deviations.
const WAITING: Test = Test { growth: 1.15, deviations: 2.2, against_rest: false };
/// The share of a place that has most of the samples cannot grow much, so it is also set against
/// the rest alone. A job's one hot loop looks the same when its waiting shrinks, so this test is
/// stricter, and holds only while the rest is [`LEAST_WORK`] of the solo profile.
const DOMINANT: Test = Test { growth: 2.0, deviations: 3.0, against_rest: true };
/// A small program's spinning loop may be next to its working one. Single places are too many for the usual
/// test, so they have this one.
const NARROW: Test = Test { growth: 2.0, deviations: 4.0, against_rest: false };
const LEAST_WORK: f64 = 0.25;
/// The least part of a profile that is enough to measure the work by.
const LEAST_OWN: f64 = 0.03;
/// A far stricter test, for code that has come or gone.
const NOVEL: Test = Test { growth: 4.0, deviations: 3.0, against_rest: false };
/// Fewer samples than this never make a case against a place.
const LEAST_EVIDENCE: f64 = 4.0;
/// Fewer samples of working code than this say too little about how fast it retires.
const LEAST_WEIGHED: f64 = 10.0;
/// Old samples fade to keep the total near this, so that a slow drift is followed.
const MOST_SAMPLES: f32 = 6000.0;

/// A bucket of code addresses. It is the same in every process that maps the same file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place(u64);

impl Place {
    /// The kernel is one place: where it runs says little about whether the job advances.
    pub const KERNEL: Self = Self(0);

    /// So is all code that only waits: a parallel runtime, or a loop with the CPU's hint for spinning.
    pub const WAITING: Self = Self(1);
    /// The size of a place.
    pub const BYTES: usize = 16;

    /// The place of `offset` in the mapping that has this name.
    pub fn new(mapping: &[u8], offset: u64) -> Self {
        // FNV-1a, because the standard hasher may change between releases and traces must not.
        let hash = |hash: u32, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
        Self(u64::from(mapping.iter().fold(0x811c_9dc5, hash)) << 32).at(offset)
    }

    /// Where it begins in its mapping's file.
    pub fn offset(self) -> u64 {
        u64::from(self.0 as u32) * Self::BYTES as u64
    }

    /// The place of `offset` in the same mapping.
    pub fn at(self, offset: u64) -> Self {
        Self((self.0 >> 32 << 32) | (offset >> Self::BYTES.ilog2() & u64::from(u32::MAX)))
    }
}

/// Samples, counted by place.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile(BTreeMap<u64, f32>);

#[derive(Clone, Copy)]
struct Test {
    growth: f64,
    deviations: f64,
    against_rest: bool,
}

/// One place's samples in the two profiles that are being compared.
#[derive(Clone, Copy)]
struct Pair {
    key: u64,
    now: f64,
    then: f64,
}

fn totals(pairs: &[Pair]) -> (f64, f64) {
    pairs.iter().fold((0.0, 0.0), |(now, then), pair| (now + pair.now, then + pair.then))
}

impl Test {
    /// The pairs whose place, page or mapping has not grown. A place's samples are split between
    /// the two profiles binomially, which allows for chance in both.
    fn survivors(self, pairs: &[Pair], level: u32) -> Vec<Pair> {
        let (all_now, all_then) = totals(pairs);
        let grew = |run: &[Pair]| {
            let (now, then) = totals(run);
            let (base_now, base_then) = match self.against_rest {
                false => (all_now, all_then),
                true if then > all_then / 2.0 => (all_now - now, all_then - then),
                true => return false,
            };
            let chance = self.growth * base_now / (self.growth * base_now + base_then);
            let spread = ((now + then) * chance * (1.0 - chance)).sqrt();
            now >= LEAST_EVIDENCE && now - (now + then) * chance > self.deviations * spread
        };
        let runs = pairs.chunk_by(|a, b| a.key >> level == b.key >> level);
        runs.filter(|run| !grew(run)).flatten().copied().collect()
    }
}

impl Profile {
    /// Counts `samples` at `place`.
    pub fn add(&mut self, place: Place, samples: u32) {
        *self.0.entry(place.0).or_default() += samples as f32;
    }

    /// All its samples.
    pub fn samples(&self) -> f64 {
        self.0.values().copied().map(f64::from).sum()
    }

    /// Each place, and its samples.
    pub fn places(&self) -> impl Iterator<Item = (Place, f64)> + '_ {
        self.0.iter().map(|(key, samples)| (Place(*key), f64::from(*samples)))
    }

    /// Its samples of the kernel.
    pub fn in_kernel(&self) -> f64 {
        self.0.get(&Place::KERNEL.0).copied().map_or(0.0, f64::from)
    }

    /// Its samples of code that only waits.
    pub fn waiting(&self) -> f64 {
        self.0.get(&Place::WAITING.0).copied().map_or(0.0, f64::from)
    }

    /// The part of its samples that are the program's own code. Sleeping and yielding are done in the
    /// kernel, so that is left out. What it does for the program grows with the rest, and is not missed.
    pub fn own_share(&self) -> f64 {
        1.0 - (self.waiting() + self.in_kernel()) / self.samples().max(1.0)
    }

    /// The same samples, with those at the chosen places moved to [`Place::WAITING`].
    pub fn mark_waiting(&mut self, is_waiting: impl Fn(Place) -> bool) {
        let moved: f32 =
            self.0.extract_if(.., |key, _| is_waiting(Place(*key))).map(|(_, n)| n).sum();
        if moved > 0.0 {
            *self.0.entry(Place::WAITING.0).or_default() += moved;
        }
    }

    /// The places that work, and the work per CPU-second that their samples show. That passes 1 only by
    /// as much as the job plainly waited in `solo`.
    fn working(&self, solo: &Self) -> (Vec<Pair>, f64) {
        let mut work = self.beside(solo);
        let (all_now, all_then) = totals(&work);
        if all_now == 0.0 || all_then == 0.0 {
            return (Vec::new(), 1.0);
        }
        let is_work = |pair: &Pair| pair.key != Place::WAITING.0;
        let most = all_then / (all_then - solo.waiting());
        // A job that is next to nothing but its runtime has too few other samples to go by.
        let most = if most < 1.0 / LEAST_OWN { most } else { 1.0 };
        work.retain(|pair| most == 1.0 && solo.waiting() > 0.0 || is_work(pair));
        work = NARROW.survivors(&work, 0);
        // Each place set aside lowers the bar for the rest, so go on until none falls.
        while let Some(rest) = LEVELS
            .iter()
            .map(|&level| WAITING.survivors(&work, level))
            .find(|rest| rest.len() < work.len())
        {
            work = rest;
        }
        let rest = DOMINANT.survivors(&work, LEVELS[0]);
        let work = if totals(&rest).1 >= LEAST_WORK * all_then { rest } else { work };
        let (now, then) = totals(&work);
        (work, ((now / all_now) / (then / all_then)).min(most))
    }

    /// Work per CPU-second in this profile, as a fraction of the same in `solo`.
    pub fn work_per_cpu(&self, solo: &Self) -> f64 {
        self.working(solo).1
    }

    /// As [`Self::work_per_cpu`], with each sample of working code weighted by the slots that it
    /// retired. Time alone cannot see that a fight over caches makes such code slower.
    pub fn retired_per_cpu(&self, retired: &Self, solo: &Self, solo_retired: &Self) -> f64 {
        let (work, by_time) = self.working(solo);
        // Slots become the samples that they took alone, place by place: code retires at many rates.
        let (mut taken, mut worth) = (0.0, 0.0);
        // The kernel is one place, and has no one rate.
        for pair in work.iter().filter(|pair| pair.key != Place::KERNEL.0) {
            let slots =
                |of: &Self| of.0.get(&pair.key).copied().map(f64::from).filter(|n| *n > 0.0);
            if let Some((now, then)) =
                slots(retired).zip(slots(solo_retired)).filter(|_| pair.then > 0.0)
            {
                (taken, worth) = (taken + pair.now, worth + pair.then * now / then);
            }
        }
        (by_time * if taken >= LEAST_WEIGHED { worth / taken } else { 1.0 }).min(by_time.max(1.0))
    }

    /// The part of either profile that is code which the other hardly ran.
    pub fn novelty(&self, other: &Self) -> f64 {
        let one_way = |pairs: Vec<Pair>| {
            let all = totals(&pairs).0;
            let old = LEVELS.iter().fold(pairs, |rest, &level| NOVEL.survivors(&rest, level));
            (all - totals(&old).0) / all.max(1.0)
        };
        one_way(self.beside(other)).max(one_way(other.beside(self)))
    }

    /// What is kept of these samples when more are merged in.
    pub fn fade(&self) -> f32 {
        (MOST_SAMPLES / self.samples() as f32).min(1.0)
    }

    /// Scales its samples by `fade`, and adds those of `newer`.
    pub fn merge(&mut self, fade: f32, newer: Option<&Self>) {
        self.0.retain(|_, samples| {
            *samples *= fade;
            *samples > 0.1
        });
        for (&key, samples) in newer.iter().flat_map(|newer| &newer.0) {
            *self.0.entry(key).or_default() += samples;
        }
    }

    fn beside(&self, then: &Self) -> Vec<Pair> {
        let now = self.0.iter().map(|(&key, &n)| Pair { key, now: n.into(), then: 0.0 });
        let then = then.0.iter().map(|(&key, &n)| Pair { key, now: 0.0, then: n.into() });
        let mut pairs: Vec<Pair> = now.chain(then).collect();
        pairs.sort_by_key(|pair| pair.key);
        pairs.dedup_by(|later, first| {
            let same = later.key == first.key;
            first.then += if same { later.then } else { 0.0 };
            same
        });
        pairs
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `(mapping, places, samples at each)`.
    fn profile(parts: &[(&str, u64, u32)]) -> Profile {
        let mut profile = Profile::default();
        for &(mapping, places, samples) in parts {
            (0..places).for_each(|n| profile.add(Place::new(mapping.as_bytes(), n << 12), samples));
        }
        profile
    }

    #[test]
    fn a_spin_loop_is_not_work() {
        let solo = profile(&[("app", 20, 45), ("wait", 1, 100)]);
        let crowded = profile(&[("app", 20, 3), ("wait", 1, 240)]);
        assert!((crowded.work_per_cpu(&solo) - 0.2 / 0.9).abs() < 1e-6);
    }

    #[test]
    fn a_job_that_mostly_spins_even_alone_is_measured_by_its_work() {
        let solo = profile(&[("app", 10, 30), ("wait", 1, 700)]);
        let crowded = profile(&[("app", 10, 3), ("wait", 1, 370)]);
        assert!((crowded.work_per_cpu(&solo) - 0.25).abs() < 1e-6);
    }

    #[test]
    fn a_job_that_plainly_waited_alone_can_do_more_in_each_second_when_calmed() {
        let marked = |parts| {
            let mut profile = profile(parts);
            profile.mark_waiting(|place| place == Place::new(b"wait", 0));
            profile
        };
        let solo = marked(&[("app", 10, 60), ("wait", 1, 400)]);
        let mut calm = marked(&[("app", 10, 27), ("wait", 1, 6)]);
        calm.add(Place::KERNEL, 24);
        assert!((calm.work_per_cpu(&solo) - 0.9 / 0.6).abs() < 1e-6);
        assert!((calm.own_share() - 0.9).abs() < 1e-6);
    }

    #[test]
    fn a_spin_loop_is_told_from_a_working_loop_that_is_next_to_it() {
        let loops = |working, spinning| {
            let mut profile = Profile::default();
            profile.add(Place::new(b"app", 0x20), working);
            profile.add(Place::new(b"app", 0x50), spinning);
            profile
        };
        assert!((loops(150, 150).work_per_cpu(&loops(570, 30)) - 0.5 / 0.95).abs() < 1e-6);
    }

    #[test]
    fn one_hot_loop_is_still_work_when_the_waiting_shrinks() {
        let solo = profile(&[("app", 1, 870), ("wait", 1, 130)]);
        assert_eq!(profile(&[("app", 1, 390), ("wait", 1, 10)]).work_per_cpu(&solo), 1.0);
    }

    #[test]
    fn waiting_spread_over_a_library_is_found() {
        let solo = profile(&[("app", 10, 60)]);
        let crowded = profile(&[("app", 10, 10), ("mpi", 100, 1)]);
        assert!((crowded.work_per_cpu(&solo) - 0.5).abs() < 1e-6);
    }

    #[test]
    fn a_sparse_window_does_not_slander_a_working_job() {
        let solo = profile(&[("app", 400, 2)]);
        let sparse = profile(&[("app", 40, 1)]);
        assert_eq!((sparse.work_per_cpu(&solo), sparse.novelty(&solo)), (1.0, 0.0));
    }

    #[test]
    fn retired_slots_show_cache_harm_and_give_spinning_no_credit() {
        let solo = profile(&[("app", 20, 45), ("wait", 1, 100)]);
        let solo_retired = profile(&[("app", 20, 45_000), ("wait", 1, 400_000)]);
        let slowed = profile(&[("app", 20, 27_000), ("wait", 1, 400_000)]);
        // Nine tenths of it run at 0.6 of their pace, which time alone cannot see.
        assert_eq!(solo.work_per_cpu(&solo), 1.0);
        assert!((solo.retired_per_cpu(&slowed, &solo, &solo_retired) - 0.64).abs() < 1e-6);
        let crowded = profile(&[("app", 20, 3), ("wait", 1, 240)]);
        let retired = profile(&[("app", 20, 1500), ("wait", 1, 960_000)]);
        assert!((crowded.retired_per_cpu(&retired, &solo, &solo_retired) - 0.1 / 0.9).abs() < 1e-6);
    }

    #[test]
    fn other_code_is_novel() {
        assert!(profile(&[("solver", 50, 6)]).novelty(&profile(&[("loader", 300, 1)])) > 0.9);
    }
}
