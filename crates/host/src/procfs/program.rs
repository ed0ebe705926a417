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

/// The variables in which launchers give the number of ranks, and how many of them are on this machine.
/// The first that is set counts, since `mpirun` may run inside a step of Slurm's.
pub(crate) const LAUNCHERS: [(&str, &str); 4] = [
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "MPI_LOCALNRANKS"),
    ("WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("SLURM_STEP_NUM_TASKS", ""),
];

/// Whether a launcher of parallel jobs has started it, as one of several.
pub(crate) fn is_rank(procs: &Procs, pid: i32) -> bool {
    let environment = procs.environment(pid);
    LAUNCHERS.iter().find_map(|(all, _)| environment.get(*all)?.parse::<usize>().ok()) > Some(1)
}
