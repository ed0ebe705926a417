//! A set of CPUs, in the kernel's layout.

use fit::budget::{self, Mask};

use super::sys;

#[derive(Clone, Copy, PartialEq)]
pub struct Cpus(pub Mask);

impl Cpus {
    pub const NONE: Self = Self([0; _]);

    /// Where a thread may run. Zero stands for the calling one. It is empty if the thread has ended.
    pub fn of(tid: u32) -> Self {
        let mut cpus = Self::NONE;
        let arguments = [tid as usize, size_of::<Self>(), sys::into(&mut cpus)];
        // SAFETY: the set is as long as the kernel is told.
        unsafe { sys::call(sys::SCHED_GETAFFINITY, arguments) };
        cpus
    }

    /// Lets a thread run on just these.
    pub fn give_to(&self, tid: u32) {
        // SAFETY: the set is as long as the kernel is told.
        unsafe {
            sys::call(sys::SCHED_SETAFFINITY, [tid as usize, size_of::<Self>(), sys::from(self)])
        };
    }

    pub fn and(mut self, other: &Self) -> Self {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours &= theirs);
        self
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|word| word.count_ones()).sum()
    }

    pub fn has(&self, cpu: u32) -> bool {
        budget::has(&self.0, cpu)
    }

    /// Just the one at this place among them, counting round.
    pub fn only(&self, place: usize) -> Self {
        let cpu = budget::cpus_of(&self.0).nth(place % self.count().max(1) as usize);
        Self(budget::mask_of(cpu.into_iter()))
    }

    /// From a program's mask, which may be of any length.
    pub fn from_bytes(mask: &[u8]) -> Self {
        let mut cpus = Self::NONE;
        for (word, bytes) in cpus.0.iter_mut().zip(mask.chunks(8)) {
            *word = bytes.iter().rev().fold(0, |word, byte| word << 8 | u64::from(*byte));
        }
        cpus
    }

    pub fn write_to(&self, mask: &mut [u8]) {
        let bytes = self.0.iter().flat_map(|word| word.to_le_bytes());
        mask.iter_mut().zip(bytes).for_each(|(place, byte)| *place = byte);
    }

    pub fn with(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(ours, theirs)| *ours |= theirs);
        self
    }
}
