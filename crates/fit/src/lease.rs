//! Leases: how a daemon tells running processes to wait, and on which CPUs.
//!
//! The daemon alone writes the file, in its own directory, so that root never writes where a user can. A
//! process that finds no fresh lease decides for itself. The file is 64-bit words in the machine's byte
//! order: the time at which all leases lapse, in microseconds since boot; the rows; and then sets of CPUs.

use crate::settings::MOST_CPUS;

/// The version is in the name, so that releases with different layouts never share a file.
pub const FILE: &str = "leases-1";
/// A process's row is one of so many, from that of its PID onwards.
pub const PROBES: usize = 4;
const ROWS: usize = 1024;
/// The words before the first set of CPUs.
pub const HEAD_WORDS: usize = 1 + ROWS + PROBES;
/// The length of a set of CPUs, which has the kernel's layout.
pub const SET_WORDS: usize = MOST_CPUS as usize / 64;

/// What one process is told.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Lease {
    /// Its waiting threads are to give up their CPU. Otherwise it has room enough whenever it runs.
    pub is_calm: bool,
    /// The number of the set of CPUs that are its job's own, if there is one.
    pub set: Option<u16>,
}

/// The word at which a process's rows begin.
pub fn first_row(pid: u32) -> usize {
    1 + pid as usize % ROWS
}

/// The word at which a set of CPUs begins.
pub fn start_of_set(number: u16) -> usize {
    HEAD_WORDS + usize::from(number) * SET_WORDS
}

impl Lease {
    /// Puts it in a free row among the file's `words`. If there is none, the process decides for itself.
    pub fn write(self, pid: u32, words: &mut [u64]) {
        let set = self.set.map_or(0, |number| u64::from(number) + 1);
        let mut rows = words.iter_mut().skip(first_row(pid)).take(PROBES);
        if let Some(row) = rows.find(|row| **row == 0) {
            *row = u64::from(pid) << 32 | set << 1 | u64::from(self.is_calm);
        }
    }

    /// A process's lease, given the words from its [`first_row`] on.
    pub fn find(pid: u32, rows: [u64; PROBES]) -> Option<Self> {
        let row = rows.into_iter().find(|row| row >> 32 == pid.into() && pid > 0)? as u32;
        Some(Self { is_calm: row & 1 == 1, set: (row >> 1).checked_sub(1).map(|set| set as u16) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_that_share_a_row_each_find_their_own_lease_or_none() {
        let mut words = [0; HEAD_WORDS];
        let pids = [1, 2, 3, 4, 5].map(|turn| turn * ROWS as u32 - 1);
        let lease = |at: u16| Lease { is_calm: at % 2 == 1, set: at.checked_sub(1) };
        (0..).zip(pids).for_each(|(at, pid)| lease(at).write(pid, &mut words));
        let found =
            pids.map(|pid| Lease::find(pid, *words[first_row(pid)..].first_chunk().unwrap()));
        assert_eq!(found, [Some(lease(0)), Some(lease(1)), Some(lease(2)), Some(lease(3)), None]);
    }
}
