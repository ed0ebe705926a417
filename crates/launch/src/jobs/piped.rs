//! Tells whether commands that have no list of values are a template for those on standard input.

use std::ffi::OsString;
use std::io::stdin;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use api::base::bad;
use rustix::fs::{FileType, fstat};

use super::braces::{self, Values};
use super::{parallel, shell};

fn is_line(word: &OsString) -> bool {
    word.as_bytes().iter().any(u8::is_ascii_whitespace)
}

/// A placeholder can mean nothing else. Without one, only input that was given to us alone counts, and not that of
/// a `while read` loop around us.
pub fn is_template(commands: &[OsString]) -> anyhow::Result<bool> {
    let Ok(file) = fstat(stdin()) else { return Ok(false) };
    let kind = FileType::from_raw_mode(file.st_mode);
    if !(kind.is_fifo() || kind.is_file() || kind.is_socket()) {
        return Ok(false);
    }
    if commands
        .iter()
        .any(|command| braces::check_command(command.as_bytes(), Values::None).is_err())
    {
        return Ok(true);
    }
    let parents = rustix::fs::stat(format!("/proc/{}/fd/0", nix::unistd::getppid()));
    let is_shared =
        parents.ok().is_none_or(|it| (it.st_dev, it.st_ino) == (file.st_dev, file.st_ino));
    // dash opens a command's `<FILE` for itself too, so such a file counts for a bare program if it is unread.
    let is_for_program = || {
        kind.is_file()
            && !commands.iter().take(1).any(is_line)
            && parallel::has_values(Duration::ZERO)
    };
    if is_shared && !is_for_program() {
        return Ok(false);
    }
    let is_command = |word: &OsString| is_line(word) || shell::find(Path::new(word)).is_some();
    match commands {
        [first, _, ..] if is_line(first) => Ok(false),
        [_, rest @ ..] if !rest.iter().all(is_command) => Ok(true),
        _ if !parallel::has_values(Duration::ZERO) => Ok(false),
        [] | [_] => Ok(true),
        _ => Err(bad(
            "these could be several jobs, or one command for each line of standard input; give </dev/null for the first, or {} for the second",
        )),
    }
}
