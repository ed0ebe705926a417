//! Chooses the shell that runs each job: the user's own, if it understands the syntax of `sh`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use api::base::{bad, proc_root, warn};
use rustix::fs::{Access, access};

const FALLBACK: &str = "/bin/sh";
const LIKE_SH: [&str; 9] = ["sh", "bash", "dash", "ash", "zsh", "ksh", "ksh93", "mksh", "yash"];
/// Their users are told that their lines are not run by them.
const UNLIKE_SH: [&str; 7] = ["fish", "csh", "tcsh", "nu", "xonsh", "elvish", "pwsh"];

pub struct Shell(PathBuf);

fn is_among(program: &Path, names: &[&str]) -> bool {
    program.file_name().is_some_and(|name| names.iter().any(|known| name == *known))
}

/// Looks a bare name up as a shell would.
pub fn find(program: &Path) -> Option<PathBuf> {
    let runs = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    match program.components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH")?)
            .map(|dir| dir.join(program))
            .find(runs),
        _ => Some(program.to_owned()).filter(runs),
    }
}

/// A container's shell is often in no variable, and is then the one that started us.
fn users_own() -> Option<PathBuf> {
    let parent =
        || std::fs::read_link(proc_root().join(format!("{}/exe", nix::unistd::getppid()))).ok();
    std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).map(PathBuf::from).or_else(parent)
}

impl Shell {
    pub fn choose(given: Option<&Path>) -> anyhow::Result<Self> {
        if let Some(given) = given {
            let missing = || bad(format!("--shell: {} is not a program", given.display()));
            return find(given).map(Self).ok_or_else(missing);
        }
        let own = users_own();
        if let Some(own) = own.as_deref().filter(|own| is_among(own, &UNLIKE_SH)) {
            warn(format!(
                "the jobs run under {FALLBACK}; for your own shell's syntax, give --shell {}",
                own.display()
            ));
        }
        let usable = own.filter(|own| is_among(own, &LIKE_SH)).and_then(|own| find(&own));
        Ok(Self(usable.unwrap_or(FALLBACK.into())))
    }

    pub fn is_like_sh(&self) -> bool {
        is_among(&self.0, &LIKE_SH)
    }

    /// The program and the arguments that run a line.
    pub fn command(&self, line: &OsStr) -> Vec<OsString> {
        let flags: &[&str] = match self.is_like_sh() {
            // A pattern that matches no file stays as it is in `sh`, and would be an error here.
            true if is_among(&self.0, &["zsh"]) => &["+o", "nomatch", "-c", "--"],
            true => &["-c", "--"],
            false => &["-c"],
        };
        let flags = flags.iter().map(OsString::from);
        [self.0.clone().into()].into_iter().chain(flags).chain([line.into()]).collect()
    }
}
