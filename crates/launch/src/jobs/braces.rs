//! Tells a placeholder that has no value from braces that belong to the shell or to a program. A job
//! that ran with the first kind in it would not be what the user meant.

use std::sync::LazyLock;
use std::time::Duration;

use api::base::bad;
use regex_lite::Regex;

use super::parallel;
use super::quoting::Line;

/// A placeholder is no longer than this, unless it is Perl. A program is named in so much of its command.
const LONGEST: usize = 256;

/// Programs that have GNU parallel's placeholders, or ones like them.
const FILL_BRACES: &str = "parallel fd fdfind fzf rush consolidator";
/// Programs that are given code or patterns, in quotes.
const READ_CODE: &str = "awk gawk mawk nawk bioawk sed grep egrep zgrep rg jq yq git sqlite psql mlr \
    pdflatex latex gnuplot kubectl";
/// Programs that are given code after a flag such as `-c` or `-e`.
const INTERPRETERS: &str = "perl python pypy ruby node php lua julia Rscript R";

/// GNU parallel's placeholders, with those of its `--plus` and `--header`, and the start of its Perl.
/// The shell's own `{a,b}`, `{1..3}` and `{ list; }` are not among them.
static PLACEHOLDER: LazyLock<Option<Regex>> = LazyLock::new(|| {
    let name = r"(?:-?\d+|[A-Za-z_][\w-]*)?";
    let ending = r"(?:\+?/{0,2}\.{0,3}|0?[#%]|##|\^\^?|[#%]{1,2}[^\s{}]+|:-[^\s{}]*|:\d+(?::\d+)?|/[^\s{},]*/[^\s{},]*)";
    Regex::new(&format!(r"^\{{(?:{name}{ending}\}}|-?\d*=)")).ok()
});

/// A slow producer is waited for a moment, and only once.
static IS_PIPED: LazyLock<bool> =
    LazyLock::new(|| parallel::has_values(Duration::from_millis(200)));

/// The words at the start of the simple command that a line ends in.
struct Words<'a>(Vec<&'a str>);

impl<'a> Words<'a> {
    fn of(line: &'a Line) -> Self {
        let command = line.last_command();
        let words =
            command[..command.len().min(LONGEST)].split(|byte| b" \t\n;&|(`'\"".contains(byte));
        Self(
            words
                .filter(|word| !word.is_empty())
                .filter_map(|word| str::from_utf8(word).ok())
                .collect(),
        )
    }

    /// Those after one of these programs, which may have its path and its version.
    fn after(&self, programs: &str) -> Option<&[&'a str]> {
        let is_one = |word: &&str| {
            let file = word.rsplit('/').next().unwrap_or_default();
            let name = file.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.');
            programs.split(' ').any(|program| program == name)
        };
        self.0.iter().position(is_one).map(|at| &self.0[at + 1..])
    }

    fn give_code(&self) -> bool {
        let takes_code = |flag: &str| flag.ends_with(['c', 'e', 'E', 'r']) || flag == "--eval";
        let has_flag = |rest: &[&str]| {
            rest.iter().copied().take_while(|word| word.starts_with('-')).any(takes_code)
        };
        self.after(READ_CODE).is_some() || self.after(INTERPRETERS).is_some_and(has_flag)
    }

    fn fill(&self, placeholder: &str) -> bool {
        let chooses_it = |rest: &[&str]| rest.iter().any(|word| word.starts_with("-I"));
        self.after(FILL_BRACES).is_some()
            || self.after("xargs").is_some_and(chooses_it)
            || placeholder == "{}" && self.after("find xargs").is_some()
    }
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
    let end = rest
        .iter()
        .take(LONGEST)
        .position(|byte| *byte == b'}')
        .map_or(LONGEST.min(rest.len()), |at| at + 1);
    let text = String::from_utf8_lossy(&rest[..end]);
    let Some(found) = PLACEHOLDER.as_ref().and_then(|pattern| pattern.find(&text)) else {
        return Ok(());
    };
    let is_perl = found.as_str().ends_with('=');
    if is_perl && !rest.windows(2).any(|pair| pair == b"=}") {
        return Ok(());
    }
    let (placeholder, words) = (if is_perl { "{= =}" } else { found.as_str() }, Words::of(line));
    let follows = |bytes: &[u8]| line.text.last().is_some_and(|byte| bytes.contains(byte));
    // As in curl's `%{url}`, `{{name}}`, git's `HEAD^{}` and `@{u}`, `[0-9]{3}`, and bash's `{fd}>file`.
    let is_syntax = follows(b"%{")
        || follows(b"@^") && words.after("git").is_some()
        || follows(b"])") && line.is_quoted()
        || placeholder[1..].starts_with(char::is_alphabetic)
            && rest.get(end).is_some_and(|byte| b"<>".contains(byte));
    let is_argument = !line.is_in_redirection();
    let could_be_text = line.is_quoted() && !is_perl;
    let is_text = || match values {
        Values::None if placeholder == "{}" => !*IS_PIPED,
        _ if is_argument && (words.give_code() || line.is_in_here_document()) => true,
        // With no values in sight, braces in quotes are most likely JSON.
        Values::None => !*IS_PIPED,
        Values::File | Values::Lists(_) => false,
    };
    if is_syntax || is_argument && words.fill(placeholder) || could_be_text && is_text() {
        return Ok(());
    }
    let lists = if let Values::Lists(count) = values { count } else { 0 };
    Err(no_value(placeholder, &parallel::instead_of(placeholder, lists)))
}

pub fn no_value(placeholder: &str, instead: &str) -> anyhow::Error {
    bad(format!(
        "there is no value for {placeholder}; {instead}. If the braces are the program's own, write \\{{ outside any quotes"
    ))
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
