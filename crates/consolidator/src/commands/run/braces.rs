//! Tells a placeholder that has no value from braces that belong to the shell or to a program. A job
//! that ran with the first kind in it would not be what the user meant.

use std::io::IsTerminal;
use std::sync::LazyLock;
use std::time::Duration;

use regex_lite::Regex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::parallel;
use super::quoting::Line;
use crate::base::input::bad;

/// A placeholder is no longer than this.
const LONGEST: usize = 256;
/// Values that are piped in are waited for this long, where nothing else tells what is meant.
const PIPE_PATIENCE: Duration = Duration::from_millis(200);

/// Programs that have placeholders of their own.
const FILL_BRACES: &str = "find xargs parallel fd fdfind fzf rush watchexec consolidator";
/// Programs that are given code or patterns, in quotes.
const READ_CODE: &str = "awk gawk mawk nawk bioawk sed grep egrep zgrep rg jq yq perl python pypy ruby node php lua \
    julia Rscript R tclsh git curl sqlite psql mlr pdflatex latex gnuplot docker podman kubectl";

/// GNU parallel's placeholders, with those of its `--plus` and `--header`, and its Perl expressions.
/// The shell's own `{a,b}`, `{1..3}` and `{ list; }` are not among them.
static PLACEHOLDER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let name = r"(?:-?\d+|[A-Za-z_][\w-]*)?";
    let ending = r"(?:\+?/{0,2}\.{0,3}|0?[#%]|##|\^\^?|[#%]{1,2}[^\s{}]+|:-[^\s{}]*|:\d+(?::\d+)?|/[^\s{},]*/[^\s{},]*)";
    Regex::new(&format!(r"^\{{(?:{name}{ending}|-?\d*=(?s:.*?)=)\}}")).ok()
});

fn has_piped_values() -> bool {
    let stdin = std::io::stdin();
    let _ = poll(
        &mut [PollFd::new(&stdin, PollFlags::IN)],
        Timespec::try_from(PIPE_PATIENCE).ok().as_ref(),
    );
    !stdin.is_terminal() && rustix::io::ioctl_fionread(&stdin).is_ok_and(|waiting| waiting > 0)
}

/// Whether one of these programs is named in a text, with or without its path and its version.
fn names(text: &[u8], programs: &str) -> bool {
    let words = text.split(|byte| byte.is_ascii_whitespace() || b";&|()`'\"/".contains(byte));
    let mut words = words.filter_map(|word| str::from_utf8(word).ok());
    words.any(|word| {
        let word = word.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
        programs.split(' ').any(|program| program == word)
    })
}

/// Whether a script's name is the last word before any quote, so that what follows is its arguments.
fn is_scripts_argument(text: &[u8]) -> bool {
    let last = text.rsplit(|byte| b";&|".contains(byte)).next().unwrap_or_default();
    let is_script = |word: &[u8]| {
        [".py", ".R", ".jl", ".js", ".rb", ".pl"].iter().any(|end| word.ends_with(end.as_bytes()))
    };
    last.split(u8::is_ascii_whitespace)
        .nth(1 + usize::from(last.starts_with(b" ")))
        .is_some_and(is_script)
}

/// What the command that holds the braces is given.
#[derive(Clone, Copy, PartialEq)]
pub enum Values {
    /// So many lists after `:::`.
    Lists(usize),
    /// None, but a jobs file stands beside it.
    File,
    None,
}

/// `rest` follows `line`, and begins with a brace that is no placeholder with a value.
pub fn check(line: &Line, rest: &[u8], values: Values) -> anyhow::Result<()> {
    let text = String::from_utf8_lossy(&rest[..rest.len().min(LONGEST)]);
    let Some(found) = PLACEHOLDER.as_ref().and_then(|pattern| pattern.find(&text)) else {
        return Ok(());
    };
    let (before, after) = (line.text.last(), text.as_bytes().get(found.end()));
    let is_word = found.as_str()[1..].starts_with(char::is_alphabetic);
    // As in git's `HEAD^{}` and `@{u}`, curl's `%{url}`, `{{name}}`, `[0-9]{3}`, and bash's `{fd}>file`.
    let is_syntax = before.is_some_and(|byte| b"@^%{".contains(byte))
        || line.is_quoted() && before.is_some_and(|byte| b"])".contains(byte))
        || is_word && after.is_some_and(|byte| b"<>".contains(byte));
    let is_code =
        || line.is_quoted() && names(&line.text, READ_CODE) && !is_scripts_argument(&line.text);
    // With no values in sight, braces in quotes are most likely JSON.
    let is_text = || values == Values::None && line.is_quoted() && !has_piped_values();
    if is_syntax || names(&line.text, FILL_BRACES) || is_code() || is_text() {
        return Ok(());
    }
    let lists = if let Values::Lists(count) = values { count } else { 0 };
    Err(bad(format!(
        "there is no value for {0}; {1}. If the braces are the program's own, write \\{0} outside any quotes",
        found.as_str(),
        parallel::instead_of(found.as_str(), lists)
    )))
}

/// For a command that is no template.
pub fn check_command(command: &[u8], values: Values) -> anyhow::Result<()> {
    let mut line = Line::default();
    for (at, byte) in command.iter().enumerate() {
        if *byte == b'{' && !line.claims_brace() {
            check(&line, &command[at..], values)?;
        }
        line.push(*byte);
    }
    Ok(())
}
