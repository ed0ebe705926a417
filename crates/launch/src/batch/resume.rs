//! Decides which jobs' earlier results count for the work that is asked for now.

use std::collections::{BTreeSet, HashMap};
use std::ffi::OsStr;
use std::fs::Metadata;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use api::base::{tame_line, warn};
use api::formats::results::{self, Folders, Success};

use crate::jobs::{Job, Outcome, shell};

/// So many changed files are named.
const NAMED: usize = 5;
/// So many changed files are remembered, and so many words that were looked for as programs.
const MOST_KEPT: usize = 10_000;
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
        words.extend(
            (!is_output && word.iter().any(is_break)).then(|| OsStr::from_bytes(word).into()),
        );
        for piece in word.split_inclusive(is_break) {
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

/// A word with `~` or one variable at its start filled in, as in `~/x` and `$HOME/x`.
fn expanded(word: &Path) -> Option<PathBuf> {
    let mut parts = word.components();
    let first = parts.next()?.as_os_str().to_str()?;
    let variable =
        if first == "~" { "HOME" } else { first.strip_prefix('$')?.trim_matches(['{', '}']) };
    Some(Path::new(&std::env::var_os(variable)?).join(parts))
}

/// Each file that a command may name, and whether it is a program or a script.
fn files(
    command: &OsStr,
    programs: &mut HashMap<PathBuf, Option<PathBuf>>,
) -> Vec<(PathBuf, bool)> {
    let (mut files, mut dir, mut before) = (Vec::new(), PathBuf::new(), None::<PathBuf>);
    for word in words(command).into_iter().map(|word| expanded(&word).unwrap_or(word)) {
        let path = match before.as_deref().and_then(Path::to_str) {
            Some("-m") => dir.join(word.to_string_lossy().replace('.', "/") + ".py"),
            _ => dir.join(&word),
        };
        let is_script =
            path.extension().is_some_and(|ending| SCRIPTS.iter().any(|known| ending == *known));
        if before.as_deref() == Some("cd".as_ref()) && path.is_dir() {
            dir = path;
        } else if path.is_file() {
            files.push((path, is_script || before.is_none()));
        } else if word.components().count() == 1 {
            let found = programs.entry(word.clone()).or_insert_with(|| shell::find(&word));
            files.extend(found.clone().map(|program| (program, true)));
        }
        before = Some(word);
    }
    files
}

/// Whether a file, or the link that leads to it, has changed since a job used it.
fn has_changed(path: &Path, is_program: bool, earlier: &Success) -> bool {
    let time = |file: Metadata| {
        Some(UNIX_EPOCH + Duration::new(file.ctime().try_into().ok()?, file.ctime_nsec() as u32))
    };
    let changed =
        [path.metadata(), path.symlink_metadata()].into_iter().flatten().filter_map(time).max();
    let since = earlier.started.checked_add(if is_program { Duration::ZERO } else { earlier.wall });
    changed.zip(since).is_some_and(|(changed, since)| changed > since)
}

/// Gives each job its folder. To resume, it marks those that have succeeded there as done.
pub struct Placer {
    folders: Folders,
    resumes: bool,
    here: Option<PathBuf>,
    programs: HashMap<PathBuf, Option<PathBuf>>,
    /// Since the last warning: the files that have changed, how many skipped jobs name them, and the jobs that
    /// had succeeded in another directory, with one such.
    changed: BTreeSet<PathBuf>,
    stale: usize,
    elsewhere: Option<(usize, PathBuf)>,
}

impl Placer {
    pub fn new(dir: &Path, resumes: bool) -> Self {
        let (programs, changed, stale, elsewhere) = Default::default();
        let here = std::env::current_dir().ok();
        Self { folders: Folders::of(dir), resumes, here, programs, changed, stale, elsewhere }
    }

    pub fn place(&mut self, job: &mut Job) -> anyhow::Result<()> {
        let folder = job.folder.insert(self.folders.next(&job.command));
        let Some(earlier) = results::success(folder)?.filter(|_| self.resumes) else {
            return Ok(());
        };
        // A result that names no directory may be from any.
        if let Some(other) = earlier.directory.clone().filter(|_| earlier.directory != self.here) {
            self.elsewhere.get_or_insert((0, other)).0 += 1;
            return Ok(());
        }
        if self.programs.len() > MOST_KEPT {
            self.programs.clear();
        }
        let mut files = files(&job.command, &mut self.programs);
        files.retain(|(path, is_program)| has_changed(path, *is_program, &earlier));
        self.stale += usize::from(!files.is_empty());
        let room = MOST_KEPT.saturating_sub(self.changed.len());
        self.changed.extend(files.into_iter().map(|(path, _)| path).take(room));
        job.outcome = Some(Outcome { code: 0, wall: earlier.wall, cut: None });
        Ok(())
    }

    /// Tells the user what was odd about the jobs that have been placed.
    pub fn warn(&mut self) {
        if let Some((count, other)) = self.elsewhere.take() {
            warn(format!(
                "{count} of the jobs had succeeded in another directory, {}, and will run again here",
                other.display()
            ));
        }
        let (changed, stale) = (std::mem::take(&mut self.changed), std::mem::take(&mut self.stale));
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
    }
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
