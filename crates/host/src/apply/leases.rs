//! Writes the file from which the preloaded library learns how to wait. `fit::lease` has its layout.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fit::lease::{self, HEAD_WORDS, SET_WORDS};
use nix::time::{ClockId, clock_gettime};
use types::{CpuSet, Lease};

/// Leases last this long, so that no job is left placed by a daemon that has hung.
const TERM: Duration = Duration::from_secs(5);
const RENEW_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) struct Leases {
    path: PathBuf,
    file: Option<File>,
    /// What the file has, by process, and when that was renewed.
    written: Vec<(i32, Lease)>,
    renewed: Duration,
}

fn words(leases: &[(i32, Lease)]) -> Vec<u64> {
    let (mut words, mut sets) = (vec![0; HEAD_WORDS], Vec::<&CpuSet>::new());
    for (pid, Lease { calm, cpus }) in leases {
        let set = cpus.as_ref().map(|cpus| {
            sets.extend(Some(cpus).filter(|cpus| !sets.contains(cpus)));
            sets.iter().position(|set| *set == cpus).unwrap_or_default() as u16
        });
        lease::Lease { is_calm: *calm, set }.write(*pid as u32, &mut words);
    }
    for cpus in sets {
        let mut set = [0; SET_WORDS];
        for cpu in cpus.iter().filter(|cpu| (*cpu as usize) < 64 * SET_WORDS) {
            set[cpu as usize / 64] |= 1 << (cpu % 64);
        }
        words.extend(set);
    }
    words
}

impl Leases {
    /// For a runtime directory.
    pub fn new(dir: &Path) -> Self {
        let (file, written, renewed) = Default::default();
        Self { path: dir.join(lease::FILE), file, written, renewed }
    }

    /// Makes these the leases in force. Call it at least every few seconds.
    pub fn grant<'a>(
        &mut self,
        leases: impl Iterator<Item = (i32, &'a Lease)> + Clone,
    ) -> io::Result<()> {
        let mut written = self.written.iter();
        let is_next = |(pid, new)| written.next().is_some_and(|old| (old.0, &old.1) == (pid, new));
        let is_same = leases.clone().all(is_next) && written.next().is_none();
        let now = Duration::from(clock_gettime(ClockId::CLOCK_BOOTTIME)?);
        if is_same && (self.written.is_empty() || now < self.renewed + RENEW_EVERY) {
            return Ok(());
        }
        let wanted: Vec<_> = leases.map(|(pid, lease)| (pid, lease.clone())).collect();
        let mut words = if is_same { vec![0] } else { words(&wanted) };
        words[0] = (now + TERM).as_micros() as u64;
        let open =
            || File::options().write(true).create(true).truncate(true).mode(0o644).open(&self.path);
        let file = self.file.take().map_or_else(open, Ok)?;
        let bytes: Vec<u8> = words.into_iter().flat_map(u64::to_ne_bytes).collect();
        self.file.insert(file).write_all_at(&bytes, 0)?;
        (self.written, self.renewed) = (wanted, now);
        Ok(())
    }
}
