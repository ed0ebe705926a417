//! The ledger: one user's file, in which fitted processes tell each other how busy they are.
//!
//! It has no lock. Each process writes its own records and reads the others', so one that is killed
//! or stopped holds nobody up, and its records soon count as stale. A record may be torn or forged,
//! which can only make a width wrong. Records are 64-bit words in the machine's byte order, and times
//! are microseconds since boot.

use crate::settings::MOST_CPUS;
use crate::width_log;

/// The version is in the name, so that releases with different layouts never share a file.
pub const FILE: &str = "fit-1.ledger";

/// A run of records of one kind.
#[derive(Clone, Copy)]
pub struct Table {
    start: u64,
    /// How many there are.
    pub rows: u32,
    words: usize,
}

impl Table {
    /// Where a record is in the file. Numbers past the last row wrap around.
    pub const fn offset(self, row: u32) -> u64 {
        self.start + (row % self.rows) as u64 * self.words as u64 * 8
    }

    /// The offset of the first byte after it.
    pub const fn end(self) -> u64 {
        self.start + self.rows as u64 * self.words as u64 * 8
    }
}

/// When a crowd was last found to be lasting, and on which CPUs: a time and a [`LoadEntry::place`].
pub const CROWDS: Table = Table { start: 0, rows: 16, words: 2 };
/// Every process that has a runtime, at the row of its PID: the time since which it has, and the PID.
pub const ARRIVALS: Table = Table { start: CROWDS.end(), rows: 256, words: 2 };
/// A [`LoadEntry`] for each busy process that has a thread pool, at any row.
pub const LOADS: Table = Table { start: ARRIVALS.end(), rows: 512, words: 4 };
/// The latest [`width_log::Change`]s of each process, at the row of its PID.
pub const WIDTH_LOGS: Table =
    Table { start: LOADS.end(), rows: 1024, words: KEPT * width_log::WORDS };
/// The [id](crate::budget::Budget::id) of each budget whose count some program has been told, at that row.
pub const COUNTED: Table = Table { start: WIDTH_LOGS.end(), rows: 1 << 16, words: 1 };
/// When `fit` last started a command, in microseconds since 1970.
pub const LAST_COMMAND: Table = Table { start: COUNTED.end(), rows: 1, words: 1 };
/// How many changes are kept for each process.
pub const KEPT: usize = 8;

/// An entry that has not been renewed for this long is free.
const STALE_MICROS: u64 = 100_000;

/// A busy process's record.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct LoadEntry {
    /// When it was last renewed.
    pub at: u64,
    /// A hash of the process's CPUs and its quota's cgroup. Those with the same one are peers.
    pub place: u64,
    /// Whose it is.
    pub pid: u32,
    /// Its recent use, in thousandths of a CPU.
    pub used: u32,
    /// The CPUs that it wishes for.
    pub wish: u32,
    /// The thousandths of its work that only one thread can do. An older release writes zero.
    pub serial: u32,
}

impl LoadEntry {
    /// As it is stored.
    pub fn words(self) -> [u64; 4] {
        let pair = |high: u32, low: u32| u64::from(high) << 32 | u64::from(low);
        [self.at, self.place, pair(self.serial, self.pid), pair(self.used, self.wish)]
    }

    /// `None` if it is free. It may have been renewed since the reader took the time.
    pub fn read([at, place, pid, load]: [u64; 4], now: u64) -> Option<Self> {
        let (used, wish) = ((load >> 32) as u32, load as u32);
        let possible = (1..=MOST_CPUS).contains(&wish) && used <= MOST_CPUS * 1000;
        let entry = Self { at, place, pid: pid as u32, used, wish, serial: (pid >> 32) as u32 };
        (possible && now.abs_diff(at) < STALE_MICROS).then_some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_or_impossible_seat_is_free() {
        let entry = LoadEntry { at: 1_000_000, place: 7, pid: 42, used: 1900, wish: 2, serial: 50 };
        assert_eq!(LoadEntry::read(entry.words(), 1_050_000), Some(entry));
        assert_eq!([0, 1_200_000].map(|now| LoadEntry::read(entry.words(), now)), [None; 2]);
        assert_eq!(LoadEntry::read([entry.at, 7, 42, u64::MAX], entry.at), None);
    }
}
