//! The CPUs that a command's programs are told of, when that is fewer than they could run on.
//!
//! The command works this out once, and passes it on in the environment. So a program that only counts
//! CPUs reads no file for it.

use core::fmt;

use crate::kernel::number;
use crate::settings::{MOST_CPUS, OPENBLAS_TIMEOUT, XDIST_WORKERS};

/// A set of CPUs, in the kernel's layout.
pub type Mask = [u64; MOST_CPUS as usize / 64];

/// Stands for a set of CPUs.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Share {
    /// How many there are.
    pub count: u32,
    hash: u32,
}

impl Share {
    /// For these CPUs.
    pub fn of(mask: &Mask) -> Self {
        let mix = |hash: u32, cpu: u32| (hash ^ cpu).wrapping_mul(0x0100_0193);
        Self { count: cpus_of(mask).count() as u32, hash: cpus_of(mask).fold(0x811c_9dc5, mix) }
    }
}

/// It is written as five numbers and then the words of its mask in hexadecimal, with commas between.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budget {
    /// The most CPUs that a count gives: the quota, or a job's part of that.
    pub most: u32,
    /// The CPUs that a job of a batch was started on. It may have been given more since.
    pub share: Option<Share>,
    /// How many variables [held](holds_count) its [first count](Self::first_count) before anything had been
    /// told that, and so by chance.
    pub inherited: u32,
    /// Tells one command or job from the others, in the [ledger](crate::ledger::COUNTED). It is not zero.
    pub id: u32,
    /// The CPUs of the whole command.
    pub all: Mask,
}

/// Whether a variable has this value, and a name which suggests that it was set by `$(nproc)`.
pub fn holds_count(name: &[u8], value: &[u8], count: u32) -> bool {
    let has =
        |sign: &str| name.windows(sign.len()).any(|it| it.eq_ignore_ascii_case(sign.as_bytes()));
    number(value) == Some(count.into())
        && [XDIST_WORKERS, OPENBLAS_TIMEOUT.0].iter().all(|ours| name != ours.as_bytes())
        && ["CPU", "PROC", "CORE", "THREAD", "JOBS", "WORKERS"].into_iter().any(has)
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
        let most = count().filter(|most| *most > 0)?;
        let (share, mut all) = (Share { count: count()?, hash: count()? }, [0; _]);
        let (inherited, id) = (count()?, count()?);
        for (word, part) in all.iter_mut().zip(parts) {
            *word = u64::from_str_radix(core::str::from_utf8(part).ok()?, 16).ok()?;
        }
        let share = (share.count > 0).then_some(share);
        (all != [0; _]).then_some(Self { most, share, inherited, id, all })
    }

    /// What a count of CPUs gives as the command or the job starts.
    pub fn first_count(&self) -> u32 {
        self.share.map_or(self.most, |share| share.count)
    }

    /// How many CPUs the whole command has.
    pub fn cpus(&self) -> u32 {
        self.all.iter().map(|word| word.count_ones()).sum()
    }

    /// Whether these are just the CPUs that the job was started on.
    pub fn is_share(&self, mask: &Mask) -> bool {
        self.share == Some(Share::of(mask))
    }
}

/// Whether a mask has this CPU.
pub fn has(mask: &Mask, cpu: u32) -> bool {
    mask.get(cpu as usize / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1)
}

/// A program that has the CPUs `own` and is told of `count` is told of the first so many. Each of those stands
/// for a *stripe*, which is every `count`th of its CPUs from there on. So threads that it pins to different
/// CPUs stay apart, and do not pile up with those of other programs that were told the same.
///
/// Returns the stripes for the CPUs that it has `asked` for. It may also have taken its CPUs to be numbered from
/// zero. `None` if it means others.
pub fn stripes(own: &Mask, count: u32, asked: &Mask) -> Option<Mask> {
    let first = mask_of(cpus_of(own).take(count as usize));
    let places = match cpus_of(asked).all(|cpu| has(&first, cpu)) {
        true => mask_of((0..).zip(cpus_of(&first)).filter(|it| has(asked, it.1)).map(|it| it.0)),
        false => Some(*asked).filter(|asked| cpus_of(asked).all(|cpu| cpu < count))?,
    };
    let striped = (0..).zip(cpus_of(own)).filter(|(at, _)| has(&places, at % count.max(1)));
    Some(mask_of(striped.map(|(_, cpu)| cpu))).filter(|stripes| *stripes != [0; _])
}

/// What such a program is told of a thread that may run on the CPUs `real`. Unless it `has_pinned` some thread
/// to stripes, a set that looks like one is someone else's choice.
pub fn told(own: &Mask, count: u32, real: &Mask, has_pinned: bool) -> Mask {
    let heads = mask_of(cpus_of(own).take(count as usize).filter(|cpu| has(real, *cpu)));
    match has_pinned && stripes(own, count, &heads).as_ref() == Some(real) {
        true => heads,
        false => mask_of(cpus_of(real).take(count as usize)),
    }
}

impl fmt::Display for Budget {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Share { count, hash } = self.share.unwrap_or(Share { count: 0, hash: 0 });
        write!(out, "{},{count},{hash},{},{}", self.most, self.inherited, self.id)?;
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
        let share = mask(&[1, 130]);
        let all = mask(&[1, 5, 130]);
        let budget = Budget { most: 4, share: Some(Share::of(&share)), inherited: 1, id: 9, all };
        assert_eq!(Budget::parse(budget.to_string().as_bytes()), Some(budget));
        assert!(budget.is_share(&share) && !budget.is_share(&mask(&[1, 5])));
        for text in ["", "0,0,0,0,9,3", "2,0,0,0,9", "2,0,0,0,9,0", "x,0,0,0,9,3", "2,0,0,0,9,3,g"]
        {
            assert_eq!(Budget::parse(text.as_bytes()), None, "{text}");
        }
    }

    #[test]
    fn no_variable_of_ours_is_taken_for_a_count() {
        let names = ["CORES", OPENBLAS_TIMEOUT.0, XDIST_WORKERS, "WIDTH"];
        assert_eq!(
            names.map(|it| holds_count(it.as_bytes(), b"24", 24)),
            [true, false, false, false]
        );
    }

    #[test]
    fn pins_by_the_told_cpus_stay_apart_cover_all_and_read_back() {
        let all = [2, 3, 6, 7, 8, 70, 71];
        let own = mask(&all);
        assert_eq!(told(&own, 3, &own, false), mask(&[2, 3, 6]));
        let pins: [(&[u32], &[u32]); 4] =
            [(&[2], &[2, 7, 71]), (&[3], &[3, 8]), (&[6], &[6, 70]), (&[2, 3, 6], &all)];
        for (asked, real) in pins {
            assert_eq!(stripes(&own, 3, &mask(asked)), Some(mask(real)));
            assert_eq!(told(&own, 3, &mask(real), true), mask(asked));
        }
        assert_eq!(stripes(&own, 3, &mask(&[1])), Some(mask(&[3, 8])));
        assert_eq!([&[2, 7][..], &[]].map(|asked| stripes(&own, 3, &mask(asked))), [None; 2]);
        assert_eq!(told(&own, 3, &mask(&[3, 8]), false), mask(&[3, 8]));
    }
}
