//! Finds the script that an interpreter runs. After `#!/usr/bin/env`, the kernel knows the process
//! only by the interpreter's name.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::procs::Procs;

/// The kernel reads no more of a script's first line.
const FIRST_LINE: usize = 256;

/// Whether this is a script whose first line names that interpreter, whatever its version.
fn is_run_by(procs: &Procs, script: &Path, interpreter: &[u8]) -> Option<bool> {
    // It is looked at before it is opened: opening a FIFO blocks, and opening a device acts.
    let place = File::options().read(true).custom_flags(libc::O_PATH).open(script).ok()?;
    place.metadata().ok().filter(|file| file.is_file())?;
    let same = procs.root().join(format!("self/fd/{}", place.as_raw_fd()));
    let mut start = [0; FIRST_LINE];
    let mut file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(same).ok()?;
    let read = file.read(&mut start).ok()?;
    let line = start[..read].strip_prefix(b"#!")?.split(|&byte| byte == b'\n').next()?;
    let family = |word: &[u8]| {
        let name = word.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        name.iter().copied().take_while(u8::is_ascii_alphabetic).collect::<Vec<u8>>()
    };
    let mut words = line.split(u8::is_ascii_whitespace).map(family);
    Some(words.any(|word| !word.is_empty() && word == family(interpreter)))
}

/// The script that a process runs, if its file name is `wanted`. An editor that has the script open
/// is not taken to run it. No file is looked at unless its name is wanted.
pub(crate) fn script(procs: &Procs, pid: i32, wanted: impl Fn(&str) -> bool) -> Option<PathBuf> {
    let dir = procs.root().join(pid.to_string());
    let command = fs::read(dir.join("cmdline")).ok()?;
    let mut arguments = command.split(|&byte| byte == 0);
    let interpreter = arguments.next()?;
    let given = Path::new(OsStr::from_bytes(arguments.find(|word| !word.starts_with(b"-"))?));
    wanted(&given.file_name()?.to_string_lossy()).then_some(())?;
    // It may have changed its directory since it began, and then its shell's `PWD` says where.
    let environment = fs::read(dir.join("environ")).unwrap_or_default();
    let first = environment.split(|&byte| byte == 0).find_map(|entry| entry.strip_prefix(b"PWD="));
    let bases =
        [fs::read_link(dir.join("cwd")).ok(), first.map(|dir| OsStr::from_bytes(dir).into())];
    let places = bases.into_iter().flatten().map(|base| base.join(given));
    let mut places = places.filter_map(|path| std::path::absolute(path).ok());
    places.find(|path| {
        let inside = dir.join("root").join(path.strip_prefix("/").unwrap_or(path));
        is_run_by(procs, &inside, interpreter) == Some(true)
    })
}
