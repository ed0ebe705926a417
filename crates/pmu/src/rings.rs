//! Divides the memory that rings may lock. The kernel charges all of a user's rings to one allowance, and
//! the rest to the process's limit on locked memory. Each ring takes a page more than its data.

use std::io;

use rustix::process::{Resource, getrlimit};

/// The kernel's default for each CPU, apart from one page.
const USUAL_BYTES: u64 = 512 << 10;

/// The part of the pages that each kind of ring may have. What is left is for other processes of this user.
pub(crate) const FOR_SAMPLES: f64 = 0.5;
pub(crate) const FOR_SWITCHES: f64 = 0.15;
pub(crate) const FOR_CACHES: f64 = 0.15;

/// The pages that this process may lock for rings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Allowance {
    pub pages: u64,
    pub page_size: u64,
}

impl Allowance {
    pub fn ours() -> Self {
        let page_size = procfs::page_size();
        let setting = std::fs::read_to_string("/proc/sys/kernel/perf_event_mlock_kb").ok();
        let each = setting
            .and_then(|kib| kib.trim().parse::<u64>().ok())
            .map_or(USUAL_BYTES, |kib| kib << 10);
        let cpus = <procfs::KernelStats as procfs::CurrentSI>::current()
            .map_or(1, |stats| stats.cpu_time.len() as u64);
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX / 2);
        Self { pages: each / page_size * cpus + limit / page_size, page_size }
    }

    /// The size of each of `count` rings that together take this `part`: `wanted`, or a smaller power of two.
    pub fn ring(self, part: f64, count: usize, wanted: u64) -> u64 {
        let each = (self.pages as f64 * part / count.max(1) as f64) as u64;
        let pages = each.saturating_sub(1).clamp(1, wanted.div_ceil(self.page_size));
        self.page_size << pages.ilog2()
    }
}

/// A ring of this size has two to this power of pages.
pub(crate) fn order(bytes: u64) -> u8 {
    bytes.div_ceil(procfs::page_size()).next_power_of_two().ilog2() as u8
}

/// The kernel's answer is EPERM, which would pass for something that we may not observe.
pub(crate) fn no_room(error: io::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::OutOfMemory,
        format!("cannot map a ring in locked memory: {error}"),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_rings_together_fit_with_any_page_size_and_number_of_cpus() {
        for (page_size, limit) in [(4096, 0), (4096, 8 << 20), (4096, 64 << 20), (65536, 64 << 20)]
        {
            for cpus in [2, 12, 122, 384] {
                let allowance = Allowance {
                    pages: (USUAL_BYTES / page_size + 1) * cpus as u64 + limit / page_size,
                    page_size,
                };
                let kinds = [
                    (FOR_SAMPLES, cpus, 512 << 10),
                    (FOR_SWITCHES, cpus, 256 << 10),
                    (FOR_CACHES, 2 * cpus, 128 << 10),
                ];
                let pages = kinds.map(|(part, count, wanted)| {
                    (allowance.ring(part, count, wanted) / page_size + 1) * count as u64
                });
                assert!(
                    pages.iter().sum::<u64>() <= allowance.pages,
                    "{allowance:?} on {cpus}: {pages:?}"
                );
            }
        }
        assert_eq!(
            Allowance { pages: 1 << 20, page_size: 4096 }.ring(0.5, 2, 512 << 10),
            512 << 10
        );
    }
}
