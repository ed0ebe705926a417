//! The time and size of a checkpoint, beside a full copy and `fork`. Each time is of the writes
//! and the checkpoint together, so it has the faults that tracking causes.
//!
//!     cargo bench -p writetrace
#![allow(clippy::unwrap_used)]

use std::hint::black_box;
use std::time::Instant;

use memmap2::{Advice, MmapMut};
use rand::SeedableRng;
use rand::seq::index::sample;
use rand_pcg::Pcg64;
use writetrace::{Region, Tracker};

const PAGE: usize = 4096;
/// Of each page that is written.
const WRITTEN: usize = 512;
const ROUNDS: usize = 21;

enum Method {
    /// Into memory that is mapped already, which favours it.
    Copy(MmapMut, MmapMut),
    /// With the child that holds the last checkpoint.
    Fork(MmapMut, Option<i32>),
    Tracked(Box<Region>),
}

fn end(child: i32) {
    // SAFETY: it is our own child, not yet reaped.
    unsafe { (libc::kill(child, libc::SIGKILL), libc::waitpid(child, std::ptr::null_mut(), 0)) };
}

impl Method {
    fn all(len: usize) -> Vec<Self> {
        let memory = || {
            let mut memory = MmapMut::map_anon(len).unwrap();
            memory.fill(1);
            memory
        };
        let tracked = [Tracker::Userfaultfd, Tracker::Mprotect, Tracker::Marks].map(|tracker| {
            let mut region = Region::with(len, 256, tracker).unwrap();
            region.edit(0..len).fill(1);
            region.checkpoint().unwrap();
            Self::Tracked(region.into())
        });
        let plain = [Self::Copy(memory(), memory()), Self::Fork(memory(), None)];
        plain.into_iter().chain(tracked).collect()
    }

    /// Microseconds, and the bytes that this checkpoint added.
    fn round(&mut self, pages: &[usize], value: u8) -> (f64, usize) {
        let places = pages.iter().map(|page| page * PAGE..page * PAGE + WRITTEN);
        let began = Instant::now();
        let took = || began.elapsed().as_secs_f64() * 1e6;
        match self {
            Self::Copy(memory, copy) => {
                places.for_each(|bytes| memory[bytes].fill(value));
                black_box(copy).copy_from_slice(memory);
                (took(), memory.len())
            }
            Self::Fork(memory, child) => {
                places.for_each(|bytes| memory[bytes].fill(value));
                // SAFETY: the child only waits to be killed.
                let pid = unsafe {
                    match libc::fork() {
                        0 => libc::_exit(libc::pause()),
                        pid => pid,
                    }
                };
                assert!(pid > 0);
                let time = took();
                child.replace(pid).into_iter().for_each(end);
                (time, pages.len() * PAGE)
            }
            Self::Tracked(region) => {
                match region.tracker() {
                    Tracker::Marks => places.for_each(|bytes| region.edit(bytes).fill(value)),
                    _ => places.for_each(|bytes| region.bytes_mut()[bytes].fill(value)),
                }
                let id = region.checkpoint().unwrap();
                let (time, before) = (took(), region.stored_bytes());
                region.prune(id).unwrap();
                (time, before - region.stored_bytes())
            }
        }
    }
}

impl Drop for Method {
    fn drop(&mut self) {
        if let Self::Fork(_, Some(child)) = self {
            end(*child);
        }
    }
}

/// Keeps large anonymous mappings from children, lest `fork` pay for the other methods' memory.
fn hide_from_children() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    for line in maps.lines().filter(|line| line.split_whitespace().count() == 5) {
        let (start, end) = line.split_once(' ').unwrap().0.split_once('-').unwrap();
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).unwrap());
        if end - start >= 4 << 20 {
            // SAFETY: the pages are mapped, and no child of ours touches them.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DONTFORK) };
        }
    }
}

fn main() {
    println!("Microseconds: median (quartiles) of {ROUNDS} interleaved rounds.\n");
    println!(
        "| Region | Pages written | Full copy | `fork` | userfaultfd | `mprotect` | Marks | Size: `fork`, ours |"
    );
    println!("|---|---|---|---|---|---|---|---|");
    let mut random = Pcg64::seed_from_u64(1);
    for len in [16 << 10, 1 << 20, 16 << 20, 256 << 20] {
        let mut methods = Method::all(len);
        hide_from_children();
        if let Method::Fork(memory, _) = &methods[1] {
            memory.advise(Advice::DoFork).unwrap();
        }
        let mut counts = [1, 10, 50].map(|percent| (len / PAGE * percent / 100).max(1)).to_vec();
        counts.dedup();
        let mut value = 1;
        for count in counts {
            let mut results = vec![Vec::new(); methods.len()];
            // The first round warms up.
            for round in 0..=ROUNDS {
                let pages = sample(&mut random, len / PAGE, count).into_vec();
                value += 1;
                for at in
                    (0..methods.len()).map(|at| (at + round) % results.len()).collect::<Vec<_>>()
                {
                    let result = methods[at].round(&pages, value);
                    results[at].extend((round > 0).then_some(result));
                }
            }
            results.iter_mut().for_each(|rounds| rounds.sort_by(|a, b| a.0.total_cmp(&b.0)));
            let cell = |rounds: &Vec<(f64, usize)>| {
                let [low, median, high] = [1, 2, 3].map(|quarter| rounds[ROUNDS * quarter / 4].0);
                format!("{median:.0} ({low:.0}-{high:.0})")
            };
            let cells: Vec<String> = results.iter().map(cell).collect();
            let [theirs, ours] = [1, 2].map(|method| results[method][0].1 as f64 / 1024.0);
            let share = count as f64 / (len / PAGE) as f64 * 100.0;
            println!(
                "| {} KiB | {share:.1}% | {} | {theirs:.0} KiB, {ours:.1} KiB |",
                len >> 10,
                cells.join(" | ")
            );
        }
    }
}
