//! The list of jobs, from the command line, a template and a jobs file.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::args::RunArgs;
use super::template;
use crate::base::input::{bad, read_text};
use crate::base::output::tame_line;
use crate::formats::results::{self, Cut, Results};
use crate::protocol::messages::{MOST_JOBS, Registration, shown};

/// Linux refuses a longer argument.
const LONGEST_COMMAND: usize = 128 * 1024 - 1;

#[derive(Clone, Copy)]
pub struct Outcome {
    pub code: u8,
    pub wall: Duration,
    pub cut: Option<Cut>,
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
        self.outcome.is_some_and(|outcome| outcome.code != 0)
    }
}

/// One command a line. Blank lines and `#` comments are passed over.
fn read(path: &Path) -> anyhow::Result<Vec<OsString>> {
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
    let is_policy = |word: &&OsString| {
        ["now", "soon"].contains(&word.to_string_lossy().split(',').next().unwrap_or_default())
    };
    if let Some(word) = args.commands.iter().find(is_policy).filter(|_| args.halt.is_some()) {
        return Err(bad(format!("{word:?} would be run as a job; write --halt or --halt=now")));
    }
    if args.values.is_empty() {
        let listed = args.file.as_deref().map(read).transpose()?.into_iter().flatten();
        let given = args.commands.iter().map(|command| (command.clone(), None, false));
        return Ok(given.chain(listed.map(|command| (command, None, true))).collect());
    }
    if args.file.is_some() {
        return Err(bad("give either --file or a template with :::"));
    }
    let labelled = |(command, values): template::Filled| match command.len() > LONGEST_COMMAND {
        true => Err(bad("a value makes its command longer than the limit of 128 KiB")),
        false => Ok((command, Some(tame_line(&values.join(" ".as_ref()).to_string_lossy())), true)),
    };
    template::expand(&args.commands, &args.values, like_sh)?.into_iter().map(labelled).collect()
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
        registration.onto(engine::GroupSpec::default())?;
        Ok(Job { command, label, paced, registration, folder: None, attempts: 0, outcome: None })
    };
    commands.into_iter().enumerate().map(job).collect()
}

/// Gives each job its folder. To `resume`, those that have succeeded there are marked as done.
pub fn place(jobs: &mut [Job], results: &mut Results, resume: bool) -> anyhow::Result<()> {
    for job in jobs {
        let folder = job.folder.insert(results.folder(&job.command));
        let earlier = results::success(folder)?.filter(|_| resume);
        job.outcome = earlier.map(|wall| Outcome { code: 0, wall, cut: None });
    }
    Ok(())
}
