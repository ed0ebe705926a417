//! Sets of CPUs, and the project's one parser of the kernel's list format (`0-2,4`).

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// The largest `NR_CPUS` that Linux can be built with.
const MOST_CPUS: u32 = 8192;

/// A set of CPU numbers.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct CpuSet(Vec<u64>);

/// A CPU list that does not parse.
#[derive(Debug, thiserror::Error)]
#[error("bad entry {0:?} in a CPU list; expected numbers below {MOST_CPUS}, as in 0-2,4")]
pub struct CpuListError(String);

impl CpuSet {
    /// The CPUs, lowest first.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (0..self.0.len() as u32 * 64).filter(|&cpu| self.contains(cpu))
    }

    /// Whether `cpu` is in the set.
    pub fn contains(&self, cpu: u32) -> bool {
        self.0.get(cpu as usize / 64).is_some_and(|word| word >> (cpu % 64) & 1 == 1)
    }

    /// How many CPUs the set holds.
    pub fn len(&self) -> usize {
        self.shared(self)
    }

    /// Whether the set holds no CPU.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether every CPU of this set is in `other`.
    pub fn is_within(&self, other: &Self) -> bool {
        self.shared(other) == self.len()
    }

    /// The CPUs that are in both sets.
    pub fn and(&self, other: &Self) -> Self {
        self.iter().filter(|&cpu| other.contains(cpu)).collect()
    }

    /// The CPUs that are not in `other`.
    pub fn without(&self, other: &Self) -> Self {
        self.iter().filter(|&cpu| !other.contains(cpu)).collect()
    }

    /// How many CPUs are in both sets.
    pub fn shared(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).map(|(a, b)| (a & b).count_ones() as usize).sum()
    }
}

impl Extend<u32> for CpuSet {
    fn extend<T: IntoIterator<Item = u32>>(&mut self, cpus: T) {
        for cpu in cpus {
            let word = cpu as usize / 64;
            self.0.resize(self.0.len().max(word + 1), 0);
            self.0[word] |= 1 << (cpu % 64);
        }
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<T: IntoIterator<Item = u32>>(cpus: T) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

impl FromStr for CpuSet {
    type Err = CpuListError;

    fn from_str(list: &str) -> Result<Self, CpuListError> {
        let mut set = Self::default();
        for entry in list.trim().split_terminator(',') {
            let (first, last) = entry.split_once('-').unwrap_or((entry, entry));
            match (first.parse::<u32>(), last.parse::<u32>()) {
                (Ok(first), Ok(last)) if first <= last && last < MOST_CPUS => {
                    set.extend(first..=last);
                }
                _ => return Err(CpuListError(entry.to_owned())),
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cpus: Vec<u32> = self.iter().collect();
        let runs = cpus.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        out.pad(&runs.collect::<Vec<_>>().join(","))
    }
}

impl TryFrom<String> for CpuSet {
    type Error = CpuListError;

    fn try_from(list: String) -> Result<Self, CpuListError> {
        list.parse()
    }
}

impl From<CpuSet> for String {
    fn from(set: CpuSet) -> Self {
        set.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn malformed_lists_are_refused() {
        for list in ["10-6", "1--3", "1,2abc,3", "1,,2", "0-4000000000"] {
            assert!(list.parse::<CpuSet>().is_err(), "{list}");
        }
    }

    #[test]
    fn lists_with_gaps_round_trip() {
        let set: CpuSet = "0-2,4-23\n".parse().unwrap();
        assert_eq!(set.len(), 23);
        assert_eq!(set.to_string(), "0-2,4-23");
        assert_eq!("0,2,70".parse::<CpuSet>().unwrap().shared(&set), 2);
    }

    #[test]
    fn an_empty_kernel_file_is_the_empty_set() {
        assert!("\n".parse::<CpuSet>().unwrap().is_empty());
    }
}
