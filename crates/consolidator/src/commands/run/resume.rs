//! Decides which jobs' earlier results count for the work that is asked for now.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::jobs::{Job, Outcome};
use super::shell;
use crate::base::output::{tame_line, warn};
use crate::formats::results::{self, Folders, Success};

/// So many changed files are named.
const NAMED: usize = 5;
/// A job does not write a file with one of these endings, so a change while it ran was someone else's.
const SCRIPTS: [&str; 10] = ["py", "sh", "bash", "R", "r", "pl", "jl", "js", "rb", "lua"];

/// The words of a command that may name a file, other than those that it redirects output to.
fn words(command: &OsStr) -> Vec<PathBuf> {
    let whole =
        shlex::bytes::split(command.as_bytes()).unwrap_or_else(|| vec![command.as_bytes().into()]);
    let is_break = |byte: &u8| b";&|()<>= \t\n".contains(byte);
    let (mut words, mut is_output) = (Vec::new(), false);
    for word in &whole {
        // In quotes, a name can have any of those characters.
        let pieces = word.split_inclusive(is_break).filter(|_| word.iter().any(is_break));
        for piece in [&word[..]].into_iter().chain(pieces) {
            let name = piece
                .split_last()
                .filter(|(last, _)| is_break(last))
                .map_or(piece, |(_, name)| name);
            words.extend((!is_output && !name.is_empty()).then(|| OsStr::from_bytes(name).into()));
            is_output = piece.ends_with(b">");
        }
    }
    words
}

/// The files that a command names, and that have changed since it used them.
fn changed_files(command: &OsStr, earlier: &Success) -> Vec<PathBuf> {
    let has_changed = |(at, word): (usize, PathBuf)| {
        let path = (at == 0).then(|| shell::find(&word)).flatten().unwrap_or(word);
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        let changed = SystemTime::UNIX_EPOCH
            + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32);
        let is_program = at == 0
            || path.extension().is_some_and(|ending| SCRIPTS.iter().any(|known| ending == *known));
        let since =
            if is_program { earlier.started } else { earlier.started.checked_add(earlier.wall)? };
        (changed > since).then_some(path)
    };
    words(command).into_iter().enumerate().filter_map(has_changed).collect()
}

/// Gives each job its folder in `dir`. To `resume`, those that have succeeded there are marked as done.
pub fn place(jobs: &mut [Job], dir: &Path, resume: bool) -> anyhow::Result<()> {
    let (mut folders, here) = (Folders::of(dir), std::env::current_dir().ok());
    let (mut changed, mut stale, mut elsewhere) = (BTreeSet::new(), 0, Vec::new());
    for job in jobs {
        let folder = job.folder.insert(folders.next(&job.command));
        let Some(earlier) = results::success(folder)?.filter(|_| resume) else { continue };
        // A result that names no directory may be from any.
        if earlier.directory.is_some() && earlier.directory != here {
            elsewhere.extend(earlier.directory);
            continue;
        }
        let files = changed_files(&job.command, &earlier);
        stale += usize::from(!files.is_empty());
        changed.extend(files);
        job.outcome = Some(Outcome { code: 0, wall: earlier.wall, cut: None });
    }
    if let Some(other) = elsewhere.first() {
        warn(format!(
            "{} of the jobs had succeeded in another directory, {}, and will run again here",
            elsewhere.len(),
            other.display()
        ));
    }
    if stale > 0 {
        let mut names: Vec<String> =
            changed.iter().take(NAMED).map(|path| tame_line(&path.to_string_lossy())).collect();
        names.extend(
            (changed.len() > NAMED).then(|| format!("{} more files", changed.len() - NAMED)),
        );
        warn(format!(
            "{} changed after {stale} of the jobs that are skipped had run; to run them again, leave out --resume",
            names.join(", ")
        ));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_commands_words_leave_out_where_its_output_goes() {
        let words = words("./a --in=b 'c d' <e >>f 2> g;h".as_ref());
        let has = |name: &str| words.contains(&name.into());
        assert!(["./a", "b", "c d", "e", "h"].into_iter().all(has), "{words:?}");
        assert!(!has("f") && !has("g"), "{words:?}");
    }
}
