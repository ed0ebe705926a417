//! Makes a command of a template and one job's values.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use api::base::bad;
use api::formats::results;
use clap::Args;

use super::args::RunArgs;
use super::braces::{self, Values};
use super::quoting::{Line, is_plain};
use super::words::is_flag;

/// Linux refuses a longer argument.
pub const LONGEST_COMMAND: usize = 128 * 1024 - 1;
/// No placeholder is longer.
const LONGEST_PLACEHOLDER: usize = 256;
const ENDINGS: [&str; 5] = ["", "/.", "//", ".", "/"];

/// A command, and what it was made with.
pub struct Filled {
    pub command: OsString,
    /// Where it has a 1 for `{%}`, which is known only as it starts.
    pub slot_offsets: Vec<usize>,
    pub values: results::Values,
}

pub struct Template {
    text: Vec<u8>,
    /// Those of the columns, if they have any.
    names: Vec<String>,
    /// A row may have fewer columns than the template uses.
    is_ragged: bool,
    /// Values are quoted as `sh` reads them, so another shell is given only plain ones.
    like_sh: bool,
}

/// Whether this text has a placeholder for the column of this name.
pub fn uses(text: &str, name: &str) -> bool {
    let is_builtin = ENDINGS.contains(&name)
        || ["#", "%"].contains(&name)
        || name.parse::<f64>().is_ok_and(f64::is_finite);
    !is_builtin && ENDINGS.iter().any(|ending| text.contains(&format!("{{{name}{ending}}}")))
}

/// The part of a value that a placeholder's ending asks for, as in GNU parallel.
fn part<'a>(value: &'a OsStr, ending: &str) -> Option<&'a [u8]> {
    let (path, whole) = (Path::new(value), value.as_bytes());
    let dot_and_extension = path.extension().map_or(0, |extension| extension.len() + 1);
    Some(match ending {
        "" => whole,
        "." if whole.ends_with(b"/") => whole,
        "." => &whole[..whole.len() - dot_and_extension],
        "/" => path.file_name().unwrap_or(value).as_bytes(),
        "/." => path.file_stem().unwrap_or(value).as_bytes(),
        "//" => path.parent().map_or(whole, |dir| {
            if dir == Path::new("") { b"." } else { dir.as_os_str().as_bytes() }
        }),
        _ => return None,
    })
}

/// What is between the braces that `rest` begins with.
fn inside(rest: &[u8]) -> Option<&str> {
    let end = rest.iter().take(LONGEST_PLACEHOLDER).position(|&byte| byte == b'}')?;
    str::from_utf8(rest[..end].strip_prefix(b"{")?).ok()
}

impl Template {
    /// Its words are joined by spaces.
    pub fn new(
        words: &[OsString],
        names: &[OsString],
        is_ragged: bool,
        like_sh: bool,
    ) -> anyhow::Result<Self> {
        let text = words.join(" ".as_ref());
        let names = Vec::from_iter(names.iter().map(|name| name.to_string_lossy().into_owned()));
        let is_unclear = |name: &&String| {
            uses(&text.to_string_lossy(), name)
                && names.iter().filter(|other| other == name).count() > 1
        };
        match names.iter().find(is_unclear) {
            Some(name) => Err(bad(format!("several columns are called {name:?}; rename one"))),
            None => Ok(Self { text: text.into_vec(), names, is_ragged, like_sh }),
        }
    }

    pub fn size(&self) -> usize {
        self.text.len()
    }

    /// The values that a placeholder's name or number chooses.
    fn chosen<'a>(&self, name: &str, values: &'a [OsString]) -> Option<&'a [OsString]> {
        let at = match (self.names.iter().position(|it| it == name), name.parse::<isize>()) {
            _ if name.is_empty() => return Some(values),
            (Some(at), Err(_)) => at,
            (_, Ok(number @ 1..)) if !name.starts_with('+') => number as usize - 1,
            (_, Ok(number @ ..=-1)) => values.len().checked_add_signed(number)?,
            _ => return None,
        };
        values.get(at..=at).or(self.is_ragged.then_some(&[]))
    }

    /// The words that a placeholder stands for.
    fn words<'a>(&self, inside: &str, values: &'a [OsString]) -> Option<Vec<&'a [u8]>> {
        ENDINGS.into_iter().find_map(|ending| {
            self.chosen(inside.strip_suffix(ending)?, values)?
                .iter()
                .map(|value| part(value, ending))
                .collect()
        })
    }

    /// Refuses braces that look like a placeholder, and have no value.
    fn check_braces(&self, line: &Line, rest: &[u8], count: usize) -> anyhow::Result<()> {
        let checked = braces::check(line, rest, Values::Lists(count));
        let is_name = |text: &&str| {
            text.starts_with(char::is_alphabetic)
                && !text.contains([',', ';', '$', '{'])
                && !text.contains("..")
        };
        let as_word = |name: &str| {
            format!("{{{}}}", name.replace(|it: char| it == ' ' || it.is_alphabetic(), "x"))
        };
        let is_placeholder =
            |name| braces::check(line, as_word(name).as_bytes(), Values::Lists(count)).is_err();
        match inside(rest).filter(is_name).filter(|_| !self.names.is_empty()) {
            Some(name) if checked.is_err() || !line.is_quoted() || is_placeholder(name) => {
                Err(braces::no_value(
                    &format!("{{{name}}}"),
                    &format!("the columns are: {}", self.names.join(", ")),
                ))
            }
            _ => checked,
        }
    }

    /// For the job of this number, from 1.
    pub fn fill(&self, values: &[OsString], number: usize) -> anyhow::Result<Filled> {
        if let Some(value) =
            values.iter().find(|value| !self.like_sh && !is_plain(value.as_bytes()))
        {
            return Err(bad(format!(
                "the value {value:?} needs quotes, which differ in that --shell"
            )));
        }
        let (mut line, mut rest, mut is_used) = (Line::default(), &self.text[..], false);
        let (mut slot_offsets, mut is_numbered) = (Vec::new(), false);
        while let Some(&byte) = rest.first() {
            let may_begin = byte == b'{' && !line.claims_brace();
            let inside = may_begin.then(|| inside(rest)).flatten();
            match inside {
                Some("#") => {
                    add(&mut line, &[number.to_string().as_bytes()])?;
                    is_numbered = true;
                }
                Some("%") => {
                    add(&mut line, &[b"1"])?;
                    slot_offsets.extend(line.text.iter().rposition(|byte| *byte == b'1'));
                }
                Some(inside) if let Some(words) = self.words(inside, values) => {
                    add(&mut line, &words)?;
                    is_used = true;
                }
                _ => {
                    // What is wrong with the template is so for every job.
                    if may_begin && number == 1 {
                        self.check_braces(&line, rest, values.len())?;
                    }
                    line.push(byte);
                    rest = &rest[1..];
                    continue;
                }
            }
            rest = &rest[inside.map_or(0, str::len) + 2..];
        }
        if !is_used && slot_offsets.is_empty() {
            // GNU parallel would leave the values out, and an earlier release added them.
            if is_numbered {
                return Err(bad(
                    "the template has {#} and no place for the values; add {}, or to leave them out, begin it with `: {};`",
                ));
            }
            self.text.first().into_iter().for_each(|_| line.push(b' '));
            add(&mut line, &values.iter().map(|value| value.as_bytes()).collect::<Vec<_>>())?;
        }
        check_length(&line)?;
        let named = values.iter().enumerate().map(|(at, value)| {
            let is_own = |name: &&String| !name.is_empty() && !self.names[..at].contains(name);
            let name = self.names.get(at).filter(is_own).cloned().unwrap_or((at + 1).to_string());
            (name, value.to_string_lossy().into_owned())
        });
        Ok(Filled { command: OsString::from_vec(line.text), slot_offsets, values: named.collect() })
    }
}

fn check_length(line: &Line) -> anyhow::Result<()> {
    match line.text.len() > LONGEST_COMMAND {
        true => Err(bad("a value makes its command longer than the limit of 128 KiB")),
        false => Ok(()),
    }
}

fn add(line: &mut Line, words: &[&[u8]]) -> anyhow::Result<()> {
    for (at, word) in words.iter().enumerate() {
        if at > 0 {
            line.push(b' ');
        }
        line.push_value(word).map_err(|syntax| {
            bad(format!(
                "the value {:?} cannot be quoted safely after {syntax} in the template; begin it with v={{}}; and use \"$v\"",
                OsStr::from_bytes(word)
            ))
        })?;
        check_length(line)?;
    }
    Ok(())
}

/// A flag that was meant for us would otherwise become a job.
pub fn check_no_flag(values: &[OsString]) -> anyhow::Result<()> {
    let flags = RunArgs::augment_args(clap::Command::new("run"));
    match values
        .iter()
        .find(|value| is_flag(&flags, value))
        .filter(|_| !std::env::args_os().any(|word| word == "--"))
    {
        Some(flag) => Err(bad(format!(
            "{} comes after :::, where all is values; move it forward, or if it is a value, put -- before the template",
            flag.display()
        ))),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(template: &str, values: &[&str]) -> Result<String, String> {
        let values = Vec::from_iter(values.iter().map(OsString::from));
        let template = Template::new(&[template.into()], &[], false, true).unwrap();
        (template.fill(&values, 7))
            .map(|filled| filled.command.display().to_string())
            .map_err(|e| e.to_string())
    }

    #[test]
    fn placeholders_are_those_of_gnu_parallel_and_other_braces_stay() {
        for (template, line) in [
            ("x {1} {1.} {1/} {1//} {1/.} {2//} {#}", "x a/b.tar.gz a/b.tar b.tar.gz a b.tar . 7"),
            ("x \"\\${2}\"", "x \"\\$\"'c'\"\""),
            ("x", "x a/b.tar.gz c"),
            ("x ${1} \\{} {3} {a,b} {2}", "x ${1} \\{} {3} {a,b} c"),
            ("x $v{2} $(({2}+1))", "x $v'c' $((c+1))"),
        ] {
            assert_eq!(filled(template, &["a/b.tar.gz", "c"]).unwrap(), line);
        }
    }

    #[test]
    fn syntax_that_only_looks_hard_is_followed() {
        assert_eq!(filled("x --case {}", &["a b"]).unwrap(), "x --case 'a b'");
        assert_eq!(filled(r#"x "\$(y {})""#, &["a b"]).unwrap(), r#"x "\$(y "'a b'")""#);
        assert!(filled("n=$((1)); x $n{}", &["a"]).is_err());
    }

    #[test]
    fn a_value_is_refused_where_its_quotes_might_not_hold() {
        for template in
            ["x `y {}`", "x $(({}))", "x ${v:-{}}", "x # {}", "cat <<E\n{}\nE", "x $'{}'"]
        {
            assert!(
                filled(template, &["a b"]).unwrap_err().contains("quoted safely"),
                "{template}"
            );
        }
    }
}
