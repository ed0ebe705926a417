//! Tells from a profile how much of a process's time went on spinning, with no run alone to compare it with.
//!
//! Most runtimes wait in a loop that holds the CPU's hint for spinning, or that yields. So the code at
//! each hot place is read from its file, and searched for those instructions.

use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;

use engine::{Place, Profile};
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Process};

use crate::base::paths::proc_root;

/// `pause`, and a call of `sched_yield`.
#[cfg(not(target_arch = "aarch64"))]
const WAITING: (&[&[u8]], &[u8]) = (&[&[0xf3, 0x90]], &[0xb8, 0x18, 0, 0, 0, 0x0f, 0x05]);
/// `yield`, `wfe` and `isb`, and a call of `sched_yield`.
#[cfg(target_arch = "aarch64")]
const WAITING: (&[&[u8]], &[u8]) = (
    &[&[0x3f, 0x20, 0x03, 0xd5], &[0x5f, 0x20, 0x03, 0xd5], &[0xdf, 0x3f, 0x03, 0xd5]],
    &[0x88, 0x0f, 0x80, 0xd2, 0x01, 0, 0, 0xd4],
);
/// A place with less than this part of the samples is passed over.
const HOT: f64 = 0.005;
/// Fewer samples than this say nothing.
const LEAST_SAMPLES: f64 = 50.0;

/// The code at a place, if it is in this mapping.
fn code(pid: i32, map: &MemoryMap, place: Place) -> Option<[u8; Place::BYTES]> {
    let MMapPath::Path(path) = &map.pathname else { return None };
    let is_here = map.perms.contains(MMPermissions::EXECUTE)
        && Place::new(path.as_os_str().as_bytes(), place.offset()) == place;
    let inside = proc_root()
        .join(format!("{pid}/root"))
        .join(path.strip_prefix("/").ok().filter(|_| is_here)?);
    let mut bytes = [0; Place::BYTES];
    // The path may lead to something else by now, and opening a FIFO would block.
    inside
        .is_file()
        .then(|| File::open(inside).ok()?.read_at(&mut bytes, place.offset()).ok())??;
    Some(bytes)
}

/// The part of a profile that is such waiting. `None` if there are too few samples, or the process has ended.
pub fn share(pid: i32, profile: &Profile) -> Option<f64> {
    let all = Some(profile.samples()).filter(|all| *all >= LEAST_SAMPLES)?;
    let maps = Process::new(pid).ok()?.maps().ok()?;
    let (mut hinting, mut yielding) = (0.0, 0.0);
    for (place, samples) in profile.places().filter(|(_, samples)| *samples >= HOT * all) {
        let Some(code) = maps.iter().find_map(|map| code(pid, map, place)) else { continue };
        let has = |wanted: &[u8]| code.windows(wanted.len()).any(|bytes| bytes == wanted);
        match WAITING {
            (_, call) if has(call) => yielding += samples,
            (hints, _) if hints.iter().any(|hint| has(hint)) => hinting += samples,
            _ => {}
        }
    }
    // Yielding is done mostly in the kernel.
    let in_kernel = if yielding > 0.0 { profile.in_kernel() } else { 0.0 };
    Some((hinting + yielding + in_kernel) / all)
}
