//! Samples of each process's cache and TLB misses, for the detector.
//!
//! Most cores can count these six events on only four counters. So they form two groups that take
//! turns, and each ratio is of two events of one group.

use std::time::Duration;

use perf_event_open::config::{Cpu, Proc};
use types::{CacheCounts, CpuSet};

use crate::description::{Description, Pmu};
use crate::rings::{Allowance, FOR_CACHES};
use crate::sampler::SamplerError;
use crate::stream::{Health, Item, Reach, Recipe, Stream};

const CYCLES: u64 = 0x003c;
/// These have a fixed counter of their own, which the NMI watchdog leaves alone.
const REFERENCE_CYCLES: u64 = 0x0300;
/// With SMT these have only four general counters, and none to spare for cycles.
const SKYLAKES: [&str; 7] = ["4E", "5E", "8E", "9E", "A5", "A6", "55"];
/// From Intel's event lists: demand reads of L2, those that miss it, those that miss L3, completed
/// page walks, L2 write-backs, and lines brought into L2.
const SKYLAKE_TO_ROCKET_LAKE: [u64; 6] = [0xe124, 0x2124, 0x10b0, 0x0e08, 0x40f0, 0x1ff1];
const GOLDEN_AND_REDWOOD_COVE: [u64; 6] = [0xe124, 0x2124, 0x1021, 0x0e12, 0x4023, 0x1f25];
/// Groups take turns every few milliseconds, so one that has not run in this time never will.
const STARVING: Duration = Duration::from_millis(100);
const RING_BYTES: u64 = 128 << 10;

fn events(pmu: &Pmu) -> Option<[u64; 6]> {
    match pmu
        .cpu
        .strip_prefix("GenuineIntel-6-")
        .filter(|_| ["cpu", "cpu_core"].contains(&&*pmu.name))?
    {
        "4E" | "5E" | "8E" | "9E" | "A5" | "A6" | "55" | "7D" | "7E" | "6A" | "6C" | "8C"
        | "8D" | "A7" => Some(SKYLAKE_TO_ROCKET_LAKE),
        "97" | "9A" | "B7" | "BA" | "BF" | "8F" | "CF" | "AD" | "AE" => {
            Some(GOLDEN_AND_REDWOOD_COVE)
        }
        _ => None,
    }
}

/// The event that paces each group.
fn leader(cpu: &str) -> u64 {
    if SKYLAKES.iter().any(|model| cpu.strip_prefix("GenuineIntel-6-") == Some(model)) {
        REFERENCE_CYCLES
    } else {
        CYCLES
    }
}

/// A sampler on every CPU that has the events.
pub struct CacheWatch {
    /// Each with the process of its last sample.
    streams: Vec<(Stream, u32)>,
    health: Health,
    starved: bool,
}

impl CacheWatch {
    /// It samples every so many `cycles` of user mode. The error says what is missing.
    pub fn open(description: &Description, cpus: &CpuSet, cycles: u64) -> Result<Self, String> {
        let pmus = description.pmus();
        let Some((pmu, events)) = pmus.iter().find_map(|pmu| Some((pmu, events(pmu)?))) else {
            return Err(match pmus.first() {
                None => "this machine has no hardware counters".into(),
                Some(pmu) => format!("the cache events of {} are not known", pmu.cpu),
            });
        };
        let (mut streams, bytes) =
            (Vec::new(), Allowance::ours().ring(FOR_CACHES, 2 * cpus.len(), RING_BYTES));
        for cpu in pmu.cpus.as_ref().unwrap_or(cpus).and(cpus).iter() {
            for members in [&events[..4], &events[4..]] {
                let layout = [leader(&pmu.cpu)]
                    .into_iter()
                    .chain(members.iter().copied())
                    .map(|config| (String::new(), pmu.raw(config)));
                let recipe = Recipe { layout: layout.collect(), ..Recipe::clock() };
                let reach = Reach { bytes, kernel: false, forks: false };
                let stream = Stream::open(
                    &recipe,
                    (Proc::ALL, Cpu(cpu)).into(),
                    Duration::from_nanos(cycles),
                    reach,
                );
                let stream = stream.and_then(|stream| stream.switch(true).map(|()| (stream, 0)));
                streams.push(stream.map_err(|error| {
                    format!("cannot count cache events: {}", SamplerError::from(error))
                })?);
            }
        }
        Ok(Self { streams, health: Health::default(), starved: false })
    }

    /// Whether some group of events had no counters at all before the last [`Self::drain`]. The kernel opens
    /// such a group without an error, and never runs it.
    pub fn is_starved(&self) -> bool {
        self.starved
    }

    /// Hands over the waiting samples, each with its process.
    pub fn drain(&mut self, mut take: impl FnMut(u32, CacheCounts)) {
        self.starved = false;
        for pair in self.streams.chunks_mut(2) {
            let mut samples = Vec::new();
            for (stream, last) in pair {
                let totals = stream.drain(&mut self.health, |item| {
                    let Item::Tick(tick) = item else { return };
                    // Otherwise its counts are partly another process's.
                    if std::mem::replace(last, tick.pid) == tick.pid && !tick.after_gap {
                        samples.push((tick.time, tick.pid, counts(tick.counts)));
                    }
                });
                self.starved |= totals.enabled >= STARVING && totals.running.is_zero();
            }
            samples.sort_by_key(|(time, ..)| *time);
            samples.into_iter().for_each(|(_, pid, counts)| take(pid, counts));
        }
    }
}

/// Only the first group's cycles count towards a window.
fn counts(group: &[u64]) -> CacheCounts {
    let mut all = CacheCounts::default();
    match *group {
        [cycles, l1, l2, llc, tlb] => {
            (all.cycles, all.l1_misses, all.l2_misses, all.llc_misses, all.tlb_misses) =
                (cycles, l1, l2, llc, tlb);
        }
        [_, write_backs, lines_in] => {
            (all.l2_write_backs, all.l2_lines_in) = (write_backs, lines_in)
        }
        _ => {}
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_skylake_the_leader_takes_no_general_counter() {
        assert_eq!(["GenuineIntel-6-55", "GenuineIntel-6-6A"].map(leader), [0x0300, 0x003c]);
    }
}
