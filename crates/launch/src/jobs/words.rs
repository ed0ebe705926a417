//! Tells which words of the command line are `run`'s own. A flag that follows a program is the program's.

use std::ffi::OsString;

use api::base::bad;
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};

use super::values::is_separator;
use super::{parallel, piped};

/// Whether a word reads as one of `run`'s flags.
pub fn is_flag(run: &Command, word: &OsString) -> bool {
    let word = word.to_str().unwrap_or_default().split('=').next().unwrap_or_default();
    word.strip_prefix("-j")
        .is_some_and(|count| count.trim_end_matches('%').bytes().all(|byte| byte.is_ascii_digit()))
        || run
            .get_arguments()
            .filter_map(|flag| flag.get_long())
            .any(|long| word.strip_prefix("--") == Some(long))
}

/// Ends the process as clap does, unless the flag is GNU parallel's.
fn parse(all: Command, words: &[OsString]) -> anyhow::Result<ArgMatches> {
    all.try_get_matches_from(words).map_err(|error| {
        let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
        let value = error.get(ContextKind::InvalidValue).map(ToString::to_string);
        let refusal = match error.kind() {
            ErrorKind::UnknownArgument => parallel::refuse_flag(&flag),
            _ => value.and_then(|value| parallel::refuse_value(&flag, &value)),
        };
        refusal.unwrap_or_else(|| error.exit())
    })
}

/// Parses a command line whose subcommand is `run`. Also returns the first `:::` and all that follows it,
/// which is values, whatever they look like.
pub fn read(all: Command, mut words: Vec<OsString>) -> anyhow::Result<(ArgMatches, Vec<OsString>)> {
    let values = words.split_off(words.iter().position(is_separator).unwrap_or(words.len()));
    let to_the_end =
        |run: Command| run.mut_arg("commands", |commands| commands.trailing_var_arg(true));
    let matches = parse(all.clone().mut_subcommand("run", to_the_end), &words)?;
    let run = all.find_subcommand("run").zip(matches.subcommand_matches("run"));
    let commands: Vec<&OsString> =
        run.and_then(|(_, given)| given.get_many("commands")).into_iter().flatten().collect();
    let (Some((run, given)), [first, rest @ ..]) = (run, &commands[..]) else {
        return Ok((matches, values));
    };
    if words[..words.len() - commands.len()].last().is_some_and(|word| word == "--") {
        return Ok((matches, values));
    }
    // One word that holds a whole command line takes no more arguments.
    let is_line = first.as_encoded_bytes().iter().any(u8::is_ascii_whitespace);
    let has_flag = |name: &&str| given.value_source(name) == Some(ValueSource::CommandLine);
    let is_piped = || piped::is_template(&Vec::from_iter(commands.iter().copied().cloned()));
    let is_template = !values.is_empty()
        || ["arg_file", "null", "colsep", "header", "csv"].iter().any(has_flag)
        || !has_flag(&"file") && is_piped()?;
    let flag = rest.iter().find(|word| match is_template {
        false => word.as_encoded_bytes().starts_with(b"-"),
        true => is_line && is_flag(run, word),
    });
    match flag {
        None => Ok((matches, values)),
        Some(_) if is_line && values.is_empty() => Ok((parse(all, &words)?, values)),
        Some(flag) => Err(bad(format!(
            "{} follows {first:?}, so it could be that command's flag or ours; put ours before the commands, \
             and quote each command together with its own",
            flag.display()
        ))),
    }
}
