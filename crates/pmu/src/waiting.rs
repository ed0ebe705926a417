//! Tells which places are code that only waits: a parallel runtime, known by its file's name, or a loop
//! that only polls or holds the CPU's hint for spinning, found by reading the code.
//!
//! A mistake costs little. Work that is taken for waiting leaves fewer samples to measure by, and waiting
//! that is missed still grows in a crowd.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use types::Place;

use crate::background::Background;

/// How the names of OpenMP's and MPI's libraries begin.
const RUNTIMES: [&str; 13] = [
    "libgomp",
    "libomp",
    "libiomp",
    "libmpi",
    "libopen-pal",
    "mca_",
    "libucp",
    "libuct",
    "libfabric",
    "libpsm",
    "libevent_core",
    "libtbb.",
    "libtbb-",
];
/// A part of the name of each library whose threads spin for long while they wait, and its name for users.
const SPINNING: [(&str, &str); 7] = [
    ("libmpi", "MPI"),
    ("onnxruntime", "ONNX Runtime"),
    ("libggml", "llama.cpp"),
    ("libgomp", "OpenMP"),
    ("libomp", "OpenMP"),
    ("libiomp", "OpenMP"),
    ("openblas", "OpenBLAS"),
];
/// `pause`, and a call of `sched_yield`.
#[cfg(not(target_arch = "aarch64"))]
const HINTS: &[&[u8]] = &[&[0xf3, 0x90], &[0xb8, 0x18, 0, 0, 0, 0x0f, 0x05]];
/// `yield`, `wfe` and `isb`, and a call of `sched_yield`.
#[cfg(target_arch = "aarch64")]
const HINTS: &[&[u8]] = &[
    &[0x3f, 0x20, 0x03, 0xd5],
    &[0x5f, 0x20, 0x03, 0xd5],
    &[0xdf, 0x3f, 0x03, 0xd5],
    &[0x88, 0x0f, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
];
/// OpenBLAS waits on eight of these instead.
const NOP: &[u8] = if cfg!(target_arch = "aarch64") { &[0x1f, 0x20, 0x03, 0xd5] } else { &[0x90] };
/// A loop may reach this far beyond a place.
const MARGIN: usize = 48;
/// A place's code is read once it has had this many samples in a window.
const HOT: u32 = 2;
/// How long the files are waited for.
const PATIENCE: Duration = Duration::from_millis(10);
const MOST_KNOWN: usize = 1 << 16;

/// A place that has yet to be judged.
struct Unknown {
    samples: u32,
    pid: u32,
    file: Arc<[u8]>,
}

pub(crate) struct Waiting {
    proc_root: PathBuf,
    known: HashMap<Place, bool>,
    unknown: HashMap<Place, Unknown>,
    reading: Background<(Place, bool)>,
}

fn name(file: &[u8]) -> &[u8] {
    file.rsplit(|byte| *byte == b'/').next().unwrap_or_default()
}

fn has(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window == part)
}

/// A runtime that this process has loaded, and whose threads spin while they wait.
pub fn spinning_runtime(proc_root: &Path, pid: u32) -> Option<&'static str> {
    let maps = std::fs::read(proc_root.join(format!("{pid}/maps"))).ok()?;
    let is_loaded =
        |part: &str| maps.split(|byte| *byte == b'\n').any(|line| has(name(line), part.as_bytes()));
    SPINNING.into_iter().find(|(part, _)| is_loaded(part)).map(|(_, runtime)| runtime)
}

fn waits(proc_root: &Path, place: Place, Unknown { pid, file, .. }: &Unknown) -> Option<bool> {
    let inside = OsStr::from_bytes(file.strip_prefix(b"/")?);
    let path = proc_root.join(format!("{pid}/root")).join(inside);
    // The path may lead to anything by now. It is opened for reading only if that is a plain file.
    let found = File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()?;
    found.metadata().ok().filter(|found| found.is_file())?;
    let same = proc_root.join(format!("self/fd/{}", std::os::fd::AsRawFd::as_raw_fd(&found)));
    let mut code = [0; Place::BYTES + 2 * MARGIN];
    let before = place.offset().min(MARGIN as u64);
    File::open(same).ok()?.read_at(&mut code, place.offset() - before).ok()?;
    #[cfg(target_arch = "x86_64")]
    if crate::polling::is_polling(&code, before as usize..before as usize + Place::BYTES) {
        return Some(true);
    }
    let has_nops = || has(name(file), b"openblas") && has(&code, &NOP.repeat(8));
    Some(HINTS.iter().any(|hint| has(&code, hint)) || has_nops())
}

impl Waiting {
    pub fn new(proc_root: &Path) -> Self {
        let (known, unknown) = Default::default();
        Self { proc_root: proc_root.into(), known, unknown, reading: Background::NEW }
    }

    /// Takes in a sample. `file` gives the path of its mapping.
    pub fn note(&mut self, place: Place, pid: u32, file: impl FnOnce() -> Option<Arc<[u8]>>) {
        if let Some(unknown) = self.unknown.get_mut(&place) {
            unknown.samples += 1;
        } else if !self.known.contains_key(&place)
            && let Some(file) = file()
        {
            if RUNTIMES.iter().any(|start| name(&file).starts_with(start.as_bytes())) {
                self.known.insert(place, true);
            } else {
                self.unknown.insert(place, Unknown { samples: 1, pid, file });
            }
        }
    }

    /// Judges the places that were hot in this window.
    pub fn look(&mut self) {
        let mut hot = std::mem::take(&mut self.unknown);
        self.known.extend(self.reading.late());
        hot.retain(|place, unknown| unknown.samples >= HOT && !self.known.contains_key(place));
        if hot.is_empty() {
            return;
        }
        if self.known.len() > MOST_KNOWN {
            self.known.retain(|_, waits| *waits);
        }
        let proc_root = self.proc_root.clone();
        let judge =
            move |(at, it): (Place, Unknown)| (at, waits(&proc_root, at, &it) == Some(true));
        // A place that gets no answer is asked about again.
        self.known.extend(self.reading.ask(PATIENCE, hot.into_iter().map(judge)));
    }

    pub fn has(&self, place: Place) -> bool {
        self.known.get(&place) == Some(&true)
    }
}
