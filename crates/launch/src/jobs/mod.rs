//! The list of jobs, from the command line, a template and a jobs file.

pub mod args;
pub mod braces;
pub mod parallel;
pub mod quoting;
pub mod shell;
pub mod template;
pub mod words;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use api::base::{bad, read_text, tame_line, warn};
use api::formats::results::Cut;
use api::protocol::{MOST_JOBS, Registration, shown};

use args::RunArgs;
use braces::Values;
use template::LONGEST_COMMAND;

#[derive(Clone, Copy)]
pub struct Outcome {
    pub code: u8,
    pub wall: Duration,
    pub cut: Option<Cut>,
}

impl Outcome {
    /// A job that the user ended, or that was ended for another's failure, has not failed itself.
    pub fn has_failed(&self) -> bool {
        self.code != 0 && !matches!(self.cut, Some(Cut::Signal | Cut::Halt))
    }
}

pub struct Job {
    pub command: OsString,
    /// A template's values for it, as `--tag` shows them.
    pub label: Option<String>,
    /// It waits until there is CPU for it.
    pub paced: bool,
    pub registration: Registration,
    /// Where its results go.
    pub folder: Option<PathBuf>,
    pub attempts: u32,
    /// That of its last attempt. With no attempts, it succeeded in an earlier run.
    pub outcome: Option<Outcome>,
}

impl Job {
    pub fn name(&self) -> &str {
        &self.registration.name
    }

    pub fn text(&self) -> String {
        self.command.to_string_lossy().into_owned()
    }

    pub fn has_failed(&self) -> bool {
        self.outcome.as_ref().is_some_and(Outcome::has_failed)
    }

    pub fn was_interrupted(&self) -> bool {
        self.outcome.is_some_and(|outcome| outcome.code != 0 && !outcome.has_failed())
    }
}

/// One command a line. Blank lines and `#` comments are passed over.
fn read(path: &Path) -> anyhow::Result<Vec<OsString>> {
    if path
        .extension()
        .is_some_and(|ending| ["csv", "tsv"].iter().any(|table| ending.eq_ignore_ascii_case(table)))
    {
        return Err(bad(format!(
            "{} is a table, but --file runs each line as a command; write the commands, or give values after :::",
            path.display()
        )));
    }
    let mut commands = Vec::new();
    for (index, line) in read_text(path)?.lines().map(str::trim).enumerate() {
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        let fault = match line {
            _ if line.contains(['\r', '\0']) => {
                "has a stray CR or NUL; save it as UTF-8 with LF or CRLF line ends"
            }
            _ if line.contains('\u{feff}') => {
                "has a byte order mark in its middle, as if two files were joined there; break the line"
            }
            _ if line.is_empty() || line.starts_with('#') => continue,
            _ if backslashes % 2 == 1 => {
                "ends in a backslash, but each line is a job; join the lines"
            }
            _ if line.len() > LONGEST_COMMAND => {
                "is longer than the limit of 128 KiB; move it to a script"
            }
            _ => {
                commands.push(line.into());
                continue;
            }
        };
        return Err(bad(format!("line {} of {} {fault}", index + 1, path.display())));
    }
    Ok(commands)
}

/// Each command, its label, and whether it is paced.
fn commands(
    args: &RunArgs,
    like_sh: bool,
) -> anyhow::Result<Vec<(OsString, Option<String>, bool)>> {
    let is_policy = |word: &&OsString| parallel::is_policy(&word.to_string_lossy());
    if let Some(word) = args
        .commands
        .iter()
        .take(if args.values.is_empty() { usize::MAX } else { 1 })
        .find(is_policy)
        .filter(|_| args.halt.is_some())
    {
        return Err(bad(format!("{word:?} would be run as a job; write --halt or --halt=now")));
    }
    if args.values.is_empty() {
        let values = if args.file.is_some() { Values::File } else { Values::None };
        args.commands
            .iter()
            .try_for_each(|command| braces::check_command(command.as_bytes(), values))?;
        if args.commands.len() == 1 && args.file.is_none() && parallel::has_values(Duration::ZERO) {
            warn(
                "standard input is not read, so the command runs once; give values after :::, or commands by --file -",
            );
        }
        let listed = args.file.as_deref().map(read).transpose()?.into_iter().flatten();
        let given = args.commands.iter().map(|command| (command.clone(), None, false));
        return Ok(given.chain(listed.map(|command| (command, None, true))).collect());
    }
    if args.file.is_some() {
        return Err(bad("give either --file or a template with :::"));
    }
    let labelled = |(command, values): template::Filled| {
        (command, Some(tame_line(&values.join(" ".as_ref()).to_string_lossy())), true)
    };
    Ok(template::expand(&args.commands, &args.values, like_sh)?.into_iter().map(labelled).collect())
}

pub fn list(args: &RunArgs, like_sh: bool) -> anyhow::Result<Vec<Job>> {
    let commands = commands(args, like_sh)?;
    let count = commands.len();
    if !(1..=MOST_JOBS).contains(&count) {
        return Err(bad(format!("there are {count} jobs; give from 1 to {MOST_JOBS} commands")));
    }
    for (flag, given) in
        [("--weight", args.weight.len()), ("--progress-file", args.progress_file.len())]
    {
        if given > count {
            return Err(bad(format!("{flag} has {given} values, for {count} jobs")));
        }
    }
    let job = |(index, (command, label, paced)): (usize, (OsString, _, _))| {
        let progress = args.progress_file.get(index).filter(|path| path.as_os_str() != "-");
        let registration = Registration {
            name: format!("job{}", index + 1),
            keepers: true,
            gangs: !args.whole,
            urgent: args.urgent,
            command: Some(shown(&command.to_string_lossy())),
            weight: args.weight.get(index).copied(),
            progress_file: progress.map(std::path::absolute).transpose().map_err(bad)?,
            ..Registration::default()
        };
        registration.onto(scheduler::GroupSpec::default())?;
        Ok(Job { command, label, paced, registration, folder: None, attempts: 0, outcome: None })
    };
    commands.into_iter().enumerate().map(job).collect()
}
