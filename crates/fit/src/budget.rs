//! The CPUs that a command's programs are told of, when that is fewer than they could run on.
//!
//! The command works this out once, and passes it on in the environment. So a program that only counts
//! CPUs reads no file for it.

use core::fmt;

use crate::kernel::number;
use crate::settings::MOST_CPUS;

/// A set of CPUs, in the kernel's layout.
pub type Mask = [u64; MOST_CPUS as usize / 64];

/// It is written as its two numbers and then the words of its mask in hexadecimal, with commas between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// The most CPUs that a count gives: the quota, or a job's part of that.
    pub most: u32,
    /// How many CPUs a job of a batch was started on. It may have been given more since.
    pub share: Option<u32>,
    /// The CPUs of the whole command.
    pub all: Mask,
}

/// The CPUs of a mask, lowest first.
pub fn cpus_of(mask: &Mask) -> impl Iterator<Item = u32> {
    let words = (0_u32..).step_by(64).zip(mask).filter(|(_, word)| **word != 0);
    words.flat_map(|(first, word)| {
        (0..64).filter(move |bit| word >> bit & 1 == 1).map(move |bit| first + bit)
    })
}

/// The mask of these CPUs.
pub fn mask_of(cpus: impl Iterator<Item = u32>) -> Mask {
    let mut mask = [0; _];
    for cpu in cpus {
        mask.get_mut(cpu as usize / 64).into_iter().for_each(|word| *word |= 1 << (cpu % 64));
    }
    mask
}

impl Budget {
    /// `None` for any other text.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut parts = text.split(|byte| *byte == b',');
        let mut count = || u32::try_from(number(parts.next()?)?).ok();
        let (most, share, mut all) = (count().filter(|most| *most > 0)?, count()?, [0; _]);
        for (word, part) in all.iter_mut().zip(parts) {
            *word = u64::from_str_radix(core::str::from_utf8(part).ok()?, 16).ok()?;
        }
        (all != [0; _]).then_some(Self { most, share: (share > 0).then_some(share), all })
    }

    /// How many CPUs the whole command has.
    pub fn cpus(&self) -> u32 {
        self.all.iter().map(|word| word.count_ones()).sum()
    }

    /// A program that is told of `count` CPUs is told of the first so many. Each of those stands for a
    /// *stripe*, which is every `count`th CPU from there on. So threads that it pins to different CPUs stay
    /// apart, and do not pile up with those of other programs that were told the same.
    ///
    /// Returns the stripes of these CPUs, or `None` if it was not told of them all.
    pub fn stripes(&self, told: &Mask, count: u32) -> Option<Mask> {
        let first = mask_of(cpus_of(&self.all).take(count as usize));
        told.iter().zip(first).all(|(told, first)| told & !first == 0).then_some(())?;
        let is_chosen = |cpu: u32| told.get(cpu as usize / 64).map(|word| word >> (cpu % 64) & 1);
        let chosen = mask_of(
            (0..).zip(cpus_of(&first)).filter(|it| is_chosen(it.1) == Some(1)).map(|it| it.0),
        );
        let has = |at: u32| chosen.get(at as usize / 64).is_some_and(|w| w >> (at % 64) & 1 == 1);
        let striped = (0..).zip(cpus_of(&self.all)).filter(|(at, _)| has(at % count.max(1)));
        Some(mask_of(striped.map(|(_, cpu)| cpu)))
    }

    /// What such a program is told of a thread that may run on these CPUs. Unless it `has_pinned` some thread
    /// to stripes, a set that looks like one is someone else's choice.
    pub fn told(&self, real: &Mask, count: u32, has_pinned: bool) -> Mask {
        let mut heads = mask_of(cpus_of(&self.all).take(count as usize));
        heads.iter_mut().zip(real).for_each(|(head, real)| *head &= real);
        match has_pinned && self.stripes(&heads, count).as_ref() == Some(real) {
            true => heads,
            false => mask_of(cpus_of(real).take(count as usize)),
        }
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{},{}", self.most, self.share.unwrap_or(0))?;
        let length = self.all.iter().rposition(|word| *word != 0).map_or(0, |last| last + 1);
        self.all.iter().take(length).try_for_each(|word| write!(out, ",{word:x}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(cpus: &[u32]) -> Mask {
        mask_of(cpus.iter().copied())
    }

    #[test]
    fn a_budget_reads_back_as_it_was_written() {
        let budget = Budget { most: 4, share: Some(2), all: mask(&[1, 5, 130]) };
        assert_eq!(budget.to_string(), "4,2,22,0,4");
        assert_eq!(Budget::parse(b"4,2,22,0,4"), Some(budget));
        for text in ["", "0,0,3", "2,0", "2,0,0", "x,0,3", "2,0,3,g"] {
            assert_eq!(Budget::parse(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn pins_by_the_told_cpus_stay_apart_cover_all_and_read_back() {
        let all = [2, 3, 6, 7, 8, 70, 71];
        let budget = Budget { most: 3, share: None, all: mask(&all) };
        assert_eq!(budget.told(&budget.all, 3, false), mask(&[2, 3, 6]));
        let stripes: [(&[u32], &[u32]); 4] =
            [(&[2], &[2, 7, 71]), (&[3], &[3, 8]), (&[6], &[6, 70]), (&[2, 3, 6], &all)];
        for (told, real) in stripes {
            assert_eq!(budget.stripes(&mask(told), 3), Some(mask(real)));
            assert_eq!(budget.told(&mask(real), 3, true), mask(told));
        }
        assert_eq!(budget.stripes(&mask(&[2, 7]), 3), None);
        assert_eq!(budget.told(&mask(&[3, 8]), 3, false), mask(&[3, 8]));
    }
}
