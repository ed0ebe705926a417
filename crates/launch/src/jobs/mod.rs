//! The list of jobs, from the command line, a jobs file, or a template and its values.

pub mod args;
pub mod braces;
pub mod feed;
mod job;
pub mod list;
pub mod parallel;
mod piped;
pub mod quoting;
pub mod shell;
mod table;
pub mod template;
mod values;
pub mod words;

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use api::base::{bad, read_text, warn};
use api::protocol::MOST_JOBS;

use args::RunArgs;
use braces::Values;
use feed::Feed;
pub use job::{Job, Outcome};
use list::Jobs;
use template::{Filled, LONGEST_COMMAND, Template};
use values::{Row, Sources, Splitter};

/// The most that a template's commands and their values may take up together, unless they come through a pipe.
const LARGEST_BATCH: usize = 64 << 20;

/// The jobs that are still to come from standard input.
pub struct Piped {
    feed: Feed,
    template: Template,
}

impl Piped {
    pub fn is_done(&self) -> bool {
        self.feed.is_done()
    }

    /// The job for this place in the list. Unless it `waits`, it gives `None` if that has not come yet.
    pub fn next(
        &mut self,
        args: &RunArgs,
        place: usize,
        waits: bool,
    ) -> anyhow::Result<Option<Job>> {
        let job = |row: Row| Job::new(args, place, self.template.fill(&row, place + 1)?, true);
        self.feed.next(waits)?.map(job).transpose()
    }
}

/// One command a line. Blank lines and `#` comments are passed over.
fn read(path: &Path) -> anyhow::Result<Vec<OsString>> {
    if path
        .extension()
        .is_some_and(|ending| ["csv", "tsv"].iter().any(|table| ending.eq_ignore_ascii_case(table)))
    {
        return Err(bad(format!(
            "{} is a table, but --file runs each line as a command; give it as --csv, with a template",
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

fn check_halt(args: &RunArgs, is_template: bool) -> anyhow::Result<()> {
    let is_policy = |word: &&OsString| parallel::is_policy(&word.to_string_lossy());
    let mut words = args.commands.iter().take(if is_template { 1 } else { usize::MAX });
    match words.find(is_policy).filter(|_| args.halt.is_some()) {
        Some(word) => {
            Err(bad(format!("{word:?} would be run as a job; write --halt or --halt=now")))
        }
        None => Ok(()),
    }
}

/// Whether the commands are a template for values on standard input, though no list says so.
fn is_piped(args: &RunArgs) -> anyhow::Result<bool> {
    let has_flag = args.values.null || args.values.colsep.is_some() || args.values.header.is_some();
    Ok(has_flag
        || args.file.is_none() && args.values.csv.is_none() && piped::is_template(&args.commands)?)
}

fn of_commands(args: &RunArgs, jobs: &mut Jobs) -> anyhow::Result<()> {
    let values = if args.file.is_some() { Values::File } else { Values::None };
    args.commands
        .iter()
        .try_for_each(|command| braces::check_command(command.as_bytes(), values))?;
    if args.commands.len() == 1 && args.file.is_none() && parallel::has_values(Duration::ZERO) {
        warn(
            "standard input is not read, so the command runs once; for a job with each line, put {} in it",
        );
    }
    let listed = args.file.as_deref().map(read).transpose()?.into_iter().flatten();
    let given = args.commands.iter().map(|command| (command.clone(), false));
    let all = Vec::from_iter(given.chain(listed.map(|command| (command, true))));
    if !(1..=MOST_JOBS).contains(&all.len()) {
        return Err(bad(format!(
            "there are {} jobs; give from 1 to {MOST_JOBS} commands",
            all.len()
        )));
    }
    for (command, paced) in all {
        let filled = Filled { command, slot_offsets: Vec::new(), values: Vec::new() };
        jobs.push(Job::new(args, jobs.len(), filled, paced)?);
    }
    Ok(())
}

fn of_rows(
    args: &RunArgs,
    template: &Template,
    rows: impl Iterator<Item = Row>,
    jobs: &mut Jobs,
) -> anyhow::Result<()> {
    let mut size = 0;
    for row in rows {
        let filled = template.fill(&row, jobs.len() + 1)?;
        size += filled
            .command
            .len()
            .max(template.size())
            .max(row.iter().map(|value| value.len()).sum());
        if size > LARGEST_BATCH {
            return Err(bad(
                "the commands would take more than the limit of 64 MiB; move the long part to a script",
            ));
        }
        jobs.push(Job::new(args, jobs.len(), filled, true)?);
    }
    Ok(())
}

/// Of values on standard input, it waits for the first, so that a bad template is refused before anything runs.
pub fn list(args: &RunArgs, like_sh: bool) -> anyhow::Result<(Jobs, Option<Piped>)> {
    template::check_no_flag(&args.values.lists)?;
    let (sources, splitter) = (Sources::of(&args.values)?, Splitter::new(&args.values)?);
    let is_ragged = splitter.has_columns();
    let template = |names: &[OsString]| Template::new(&args.commands, names, is_ragged, like_sh);
    let is_piped = sources.is_only_stdin() || sources.is_empty() && is_piped(args)?;
    check_halt(args, is_piped || !sources.is_empty() || args.values.csv.is_some())?;
    let (mut jobs, mut piped) = (Jobs::default(), None);
    match &args.values.csv {
        _ if !sources.is_empty() && args.file.is_some() => {
            return Err(bad("give either --file or a template with :::"));
        }
        Some(_) if !sources.is_empty() => {
            return Err(bad("--csv takes a file, and gives all the values; leave the ::: out"));
        }
        Some(path) => {
            let text = args.commands.join(" ".as_ref()).to_string_lossy().into_owned();
            let (names, rows) = table::read(path, |name| template::uses(&text, name))?;
            if !(1..=MOST_JOBS).contains(&rows.len()) {
                return Err(bad(format!(
                    "{} has {} rows below its header; give from 1 to {MOST_JOBS}",
                    path.display(),
                    rows.len()
                )));
            }
            of_rows(args, &template(&names)?, rows.into_iter(), &mut jobs)?;
        }
        None if is_piped => {
            let mut feed = Feed::new(splitter);
            let names = if feed.splitter.has_header { feed.next(true)? } else { None };
            let mut rest = Piped { feed, template: template(&names.unwrap_or_default())? };
            piped = rest.next(args, 0, true)?.map(|first| jobs.push(first)).map(|_| rest);
        }
        None if sources.is_empty() => of_commands(args, &mut jobs)?,
        None => {
            let (names, rows) = sources.rows(&splitter, args.values.link)?;
            of_rows(args, &template(&names)?, rows, &mut jobs)?;
        }
    }
    for (flag, given) in
        [("--weight", args.weight.len()), ("--progress-file", args.progress_file.len())]
    {
        if given > jobs.len() && piped.is_none() {
            return Err(bad(format!("{flag} has {given} values, for {} jobs", jobs.len())));
        }
    }
    Ok((jobs, piped))
}
