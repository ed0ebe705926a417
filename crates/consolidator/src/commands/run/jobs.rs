//! The list of jobs, from the command line and a jobs file.

use std::path::Path;
use std::time::{Duration, Instant};

use crate::base::input::{bad, read_text};
use crate::commands::args::RunArgs;
use crate::helpers::keeper::Keeper;
use crate::protocol::messages::{MOST_JOBS, Registration};

/// Linux refuses a longer argument.
const LONGEST_COMMAND: usize = 128 * 1024 - 1;

pub enum State {
    Waiting,
    Running(Keeper, Instant),
    Ended(u8, Duration),
}

pub struct Job {
    pub command: String,
    pub registration: Registration,
    pub state: State,
}

/// One command a line. Blank lines and `#` comments are passed over.
fn read(path: &Path) -> anyhow::Result<Vec<String>> {
    let mut commands = Vec::new();
    for (index, line) in read_text(path)?.lines().map(str::trim).enumerate() {
        let backslashes = line.len() - line.trim_end_matches('\\').len();
        let fault = match line {
            _ if line.contains(['\r', '\0']) => {
                "has a stray CR or NUL; save it as UTF-8 with LF or CRLF line ends"
            }
            _ if line.is_empty() || line.starts_with('#') => continue,
            _ if backslashes % 2 == 1 => {
                "ends in a backslash, but each line is a job; join the lines"
            }
            _ if line.len() > LONGEST_COMMAND => {
                "is longer than the limit of 128 KiB; move it to a script"
            }
            _ => {
                commands.push(line.to_owned());
                continue;
            }
        };
        return Err(bad(format!("line {} of {} {fault}", index + 1, path.display())));
    }
    Ok(commands)
}

pub fn list(args: &RunArgs) -> anyhow::Result<Vec<Job>> {
    let mut commands = args.commands.clone();
    commands.extend(args.file.as_deref().map(read).transpose()?.into_iter().flatten());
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
    let job = |(index, command): (usize, String)| {
        let progress = args.progress_file.get(index).filter(|path| path.as_os_str() != "-");
        let registration = Registration {
            name: format!("job{}", index + 1),
            keepers: true,
            weight: args.weight.get(index).copied(),
            progress_file: progress.map(std::path::absolute).transpose().map_err(bad)?,
            ..Registration::default()
        };
        registration.onto(engine::GroupSpec::default())?;
        Ok(Job { command, registration, state: State::Waiting })
    };
    commands.into_iter().enumerate().map(job).collect()
}
