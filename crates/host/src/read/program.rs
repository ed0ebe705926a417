//! Names the program that a process runs, so that what is learnt about it can serve its next run.

use std::fs::{self, File};
use std::hash::Hasher;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use super::procs::Procs;

/// No more of a command line is read.
const LONGEST: u64 = 4096;

/// A hash of its executable, and of the file name of its first argument that is a word. That tells
/// `python a.py` from `python b.py`, and `gmx mdrun` from `gmx grompp`, but not one value of a sweep
/// from the next.
pub(crate) fn of(procs: &Procs, pid: i32) -> Option<u64> {
    let (dir, mut command) = (procs.root().join(pid.to_string()), Vec::new());
    let mut hash = fnv::FnvHasher::default();
    hash.write(fs::read_link(dir.join("exe")).ok()?.as_os_str().as_bytes());
    File::open(dir.join("cmdline")).ok()?.take(LONGEST).read_to_end(&mut command).ok()?;
    let plain = command.split(|byte| *byte == 0).skip(1).filter(|word| !word.starts_with(b"-"));
    let mut names = plain.filter_map(|word| word.rsplit(|byte| *byte == b'/').next());
    hash.write(
        names.find(|name| name.first().is_some_and(u8::is_ascii_alphabetic)).unwrap_or_default(),
    );
    Some(hash.finish())
}
