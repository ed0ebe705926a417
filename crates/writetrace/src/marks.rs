//! A bitmap that any thread, or a signal handler, may set bits in.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// Tells a region of writes, from any thread, while its bytes are lent out.
#[derive(Clone, Debug)]
pub struct Marker {
    words: Arc<[AtomicU64]>,
    len: usize,
    /// The bytes that a bit stands for.
    unit: usize,
}

impl Marker {
    pub(crate) fn new(len: usize, unit: usize) -> Self {
        let words = (0..len.div_ceil(unit * 64)).map(|_| AtomicU64::new(0)).collect();
        Self { words, len, unit }
    }

    /// Notes that these bytes have been written, or are about to be. What lies past the region's
    /// end is ignored.
    pub fn mark(&self, bytes: Range<usize>) {
        let end = bytes.end.min(self.len);
        if bytes.start < end {
            for bit in bytes.start / self.unit..end.div_ceil(self.unit) {
                self.words[bit / 64].fetch_or(1 << (bit % 64), Relaxed);
            }
        }
    }

    pub(crate) fn covers(&self, bytes: &Range<usize>) -> bool {
        let mut bits = bytes.start / self.unit..bytes.end.div_ceil(self.unit);
        bits.all(|bit| self.words[bit / 64].load(Relaxed) >> (bit % 64) & 1 == 1)
    }

    /// Hands over the marked ranges, and clears them.
    pub(crate) fn take(&self, mut each: impl FnMut(Range<usize>)) {
        for (at, word) in self.words.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0)
        {
            let mut bits = word.swap(0, Relaxed);
            while bits != 0 {
                let start = (at * 64 + bits.trailing_zeros() as usize) * self.unit;
                each(start..start + self.unit);
                bits &= bits - 1;
            }
        }
    }
}
