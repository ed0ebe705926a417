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

/// Programs that send their environment to other machines.
const SUBMITTERS: [&str; 4] = ["sbatch", "srun", "qsub", "bsub"];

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
    let program = file::name(Environment::arguments().entries().next()?);
    let is_sent = SUBMITTERS.iter().any(|name| name.as_bytes() == program);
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
