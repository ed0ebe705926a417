//! `calibrate`: the detector's thresholds for this machine, from plain patterns of access to this
//! process's own memory.

use std::hint::black_box;
use std::path::Path;
use std::time::{Duration, Instant};

use api::base::{Format, bad, print_report, proc_root, read_text, sys_root};
use api::formats::counts::Recorded;
use pmu::{CacheWatch, Description};
use scheduler::{Detection, Thresholds};
use serde::Deserialize;
use types::CacheCounts;

const EACH: Duration = Duration::from_millis(700);
/// Larger than any cache that one core can use.
const WORDS: usize = 64 << 20;
const LINE: usize = 8;
const PAGE: usize = 512;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Benign,
    /// It thrashes the cache's lines.
    Lines,
    /// It thrashes the TLB.
    Pages,
}

#[derive(Deserialize)]
struct Run {
    pattern: Kind,
    #[serde(flatten)]
    counts: Recorded,
}

/// A step of a pattern: it is given the memory, and a number that looks random.
type Step = fn(&mut [u64], usize);

fn block(memory: &mut [u64], at: usize, words: usize) -> &mut [u64] {
    &mut memory[at % (WORDS / words) * words..][..words]
}

const PATTERNS: [(Kind, Step); 5] = [
    (Kind::Benign, |memory, at| block(memory, at, 1 << 16).iter_mut().for_each(|word| *word += 1)),
    (Kind::Benign, |memory, at| {
        let words = block(memory, at, 1 << 14);
        words.iter_mut().zip(1_u64..).for_each(|(word, n)| *word = n.wrapping_mul(at as u64) >> 32);
        words.sort_unstable();
    }),
    (Kind::Benign, |memory, at| {
        (0..4096).for_each(|n| memory[at.wrapping_mul(n) % (1 << 15)] += 1)
    }),
    // Each line of a page once, out of order, so that the prefetcher cannot help.
    (Kind::Lines, |memory, at| {
        let page = block(memory, at, PAGE);
        (0..PAGE / LINE)
            .for_each(|n| _ = black_box(page[n * (n + 1) / 2 * 37 % (PAGE / LINE) * LINE]));
    }),
    (Kind::Pages, |memory, at| _ = black_box(block(memory, at, PAGE)[0])),
];

fn measure() -> anyhow::Result<Vec<Run>> {
    let (description, cpus) =
        (Description::read(proc_root(), sys_root()), host::cpus(proc_root())?.0);
    let mut watch = CacheWatch::open(&description, &cpus, Detection::default().least_window)
        .map_err(|cause| bad(format!("the detector is unavailable: {cause}")))?;
    // Huge pages would hide the TLB's misses.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let (mut memory, mut state) = (vec![1_u64; WORDS], 1_u64);
    let run = |(pattern, step): (Kind, Step)| {
        let (began, mut counts) = (Instant::now(), CacheCounts::default());
        watch.drain(|_, _| {});
        while began.elapsed() < EACH {
            for _ in 0..64 {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                step(black_box(&mut memory), (state >> 16) as usize);
            }
        }
        watch.drain(|pid, sample| {
            counts += if pid == std::process::id() { sample } else { CacheCounts::default() }
        });
        Run { pattern, counts: Recorded(counts) }
    };
    Ok(PATTERNS.map(run).into())
}

fn read(path: &Path) -> anyhow::Result<Vec<Run>> {
    let text = read_text(path)?;
    let lines = (1..).zip(text.lines()).filter(|(_, line)| !line.trim().is_empty());
    let run = |(number, line)| {
        serde_json::from_str(line)
            .map_err(|e| bad(format!("{}, line {number}: {e}", path.display())))
    };
    lines.map(run).collect()
}

pub fn main(from: Option<&Path>, format: Format) -> anyhow::Result<()> {
    let runs = from.map_or_else(measure, read)?;
    let [benign, lines, pages] = [Kind::Benign, Kind::Lines, Kind::Pages].map(|kind| {
        runs.iter().filter(|run| run.pattern == kind).map(|run| run.counts.0).collect::<Vec<_>>()
    });
    let thresholds = Thresholds::calibrate(&benign, &lines, &pages).map_err(bad)?;
    let table = toml::to_string(&thresholds)?;
    print_report(format, &thresholds, |_| format!("[detector.thresholds]\n{}", table.trim_end()))
}
