//! Switches `LD_PRELOAD` between the library's two names, as a program starts.
//!
//! The alias is for an environment that is kept or sent elsewhere, since the loader is silent about it
//! where the library is missing. The path is for all other uses: a setuid program's loader complains of
//! the alias, and a script that replaces `LD_LIBRARY_PATH` would lose it.

use core::ffi::c_char;

use fit::settings::{ALIAS, LIBRARY, PLATFORM, is_library, preloads};

use crate::os::environment::{Environment, variable};
use crate::os::libc::call_next;
use crate::os::{elf, file};
use crate::peers::budget;

/// Programs that send their environment to other machines.
const SUBMITTERS: [&str; 4] = ["sbatch", "srun", "qsub", "bsub"];
/// MPICH's launcher does so too, once it is given hosts: by one of these flags, or by a batch system.
const LAUNCHERS: [&str; 2] = ["mpiexec", "mpirun"];
const HOST_FLAGS: [&str; 5] = ["f", "host", "hosts", "hostfile", "machinefile"];
const HOST_VARIABLES: [&str; 5] =
    ["HYDRA_HOST_FILE", "SLURM_NODELIST", "PBS_NODEFILE", "LSB_MCPU_HOSTS", "PE_HOSTFILE"];

fn sends_its_environment() -> Option<bool> {
    let mut words = Environment::arguments().entries();
    let program = file::name(words.next()?);
    let names_hosts = |word: &[u8]| {
        let flag = word.strip_prefix(b"--").or(word.strip_prefix(b"-")).unwrap_or_default();
        HOST_FLAGS
            .iter()
            .any(|name| flag.split(|byte| *byte == b'=').next() == Some(name.as_bytes()))
    };
    let has_hosts =
        || words.any(names_hosts) || HOST_VARIABLES.iter().any(|name| variable(name).is_some());
    let is_launcher = LAUNCHERS.iter().any(|name| program.starts_with(name.as_bytes()));
    Some(
        SUBMITTERS.iter().any(|name| name.as_bytes() == program)
            || is_launcher.then(has_hosts) == Some(true),
    )
}

/// The C library keeps what `putenv` is given, so each variable is made here, once.
static mut TEXTS: [[u8; 32 * 1024]; 2] = [[0; _]; 2];

fn set<'a>(text: usize, parts: impl Iterator<Item = &'a [u8]>) -> Option<()> {
    // SAFETY: only the library's constructor comes here, and it writes each text once.
    let text = unsafe { &mut *(&raw mut TEXTS).cast::<[u8; 32 * 1024]>().add(text) };
    // The last byte stays a zero.
    let mut free = text.split_last_mut()?.1.iter_mut();
    parts.flatten().try_for_each(|byte| free.next().map(|place| *place = *byte))?;
    // SAFETY: the text ends in a zero, and lasts for ever.
    unsafe { call_next!(putenv(text.as_mut_ptr().cast() => *mut c_char) -> i32) }.map(drop)
}

pub fn choose_name() -> Option<()> {
    let list = variable("LD_PRELOAD")?;
    let entry = preloads(list).find(|entry| is_library(entry))?;
    let is_sent = sends_its_environment()?;
    if is_sent {
        budget::keep_from_children();
    }
    (is_sent != (entry == ALIAS.as_bytes())).then_some(())?;
    let (before, rest) = list.split_at_checked(entry.as_ptr() as usize - list.as_ptr() as usize)?;
    let (start, after) = ([b"LD_PRELOAD=", before].into_iter(), rest.get(entry.len()..)?);
    // Our own path has the platform's directory and the file's name at its end.
    let dir =
        [elf::us()?.path().rsplitn(3, |byte| *byte == b'/').nth(2)?, b"/", PLATFORM.as_bytes()];
    if !is_sent {
        return set(0, start.chain(dir).chain([b"/", LIBRARY.as_bytes(), after]));
    }
    let theirs = variable("LD_LIBRARY_PATH").into_iter().flat_map(|theirs| [b":", theirs]);
    set(1, [&b"LD_LIBRARY_PATH="[..]].into_iter().chain(dir).chain(theirs))?;
    set(0, start.chain([ALIAS.as_bytes(), after]))
}
