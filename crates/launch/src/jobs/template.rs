//! Makes one command of a template for each combination of the values after `:::`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use api::base::bad;
use api::protocol::MOST_JOBS;
use clap::Args;

use super::args::{RunArgs, SEPARATOR};
use super::braces::{self, Values};
use super::quoting::{Line, is_plain};
use super::words::is_flag;

/// Linux refuses a longer argument.
pub const LONGEST_COMMAND: usize = 128 * 1024 - 1;
/// The most that a template's commands and their values may take up together.
const LARGEST_BATCH: usize = 64 << 20;
/// No placeholder is longer.
const LONGEST_PLACEHOLDER: usize = 8;

/// A command, and the values that it was made with.
pub type Filled<'a> = (OsString, Vec<&'a OsStr>);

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

/// The length of the placeholder that `rest` begins with, if it does, and the words that it stands for.
fn placeholder<'a>(rest: &[u8], values: &[&'a OsStr]) -> Option<(usize, Vec<&'a [u8]>)> {
    let end = rest.iter().take(LONGEST_PLACEHOLDER).position(|&byte| byte == b'}')?;
    let inside = str::from_utf8(rest[..end].strip_prefix(b"{")?).ok()?;
    let ending = inside.trim_start_matches(|c: char| c.is_ascii_digit());
    let chosen = match &inside[..inside.len() - ending.len()] {
        "" => values,
        number => std::slice::from_ref(values.get(number.parse::<usize>().ok()?.checked_sub(1)?)?),
    };
    Some((end + 1, chosen.iter().map(|value| part(value, ending)).collect::<Option<_>>()?))
}

fn fill(template: &[u8], values: &[&OsStr], number: usize) -> anyhow::Result<OsString> {
    let (mut line, mut rest, mut is_used) = (Line::default(), template, false);
    while let Some(&byte) = rest.first() {
        let may_begin = byte == b'{' && !line.claims_brace();
        if let Some(after) = rest.strip_prefix(b"{#}").filter(|_| may_begin) {
            add(&mut line, &[number.to_string().as_bytes()])?;
            rest = after;
        } else if let Some((length, words)) = may_begin.then(|| placeholder(rest, values)).flatten()
        {
            add(&mut line, &words)?;
            (rest, is_used) = (&rest[length..], true);
        } else {
            // What is wrong with the template is so for every job.
            if may_begin && number == 1 {
                braces::check(&line, rest, Values::Lists(values.len()))?;
            }
            line.push(byte);
            rest = &rest[1..];
        }
    }
    if !is_used {
        template.first().into_iter().for_each(|_| line.push(b' '));
        add(&mut line, &values.iter().map(|value| value.as_bytes()).collect::<Vec<_>>())?;
    }
    check_length(&line)?;
    Ok(OsString::from_vec(line.text))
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
fn check_no_flag(values: &[OsString]) -> anyhow::Result<()> {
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

/// The template's words are joined by spaces. `lists` begins with a separator. The last list varies
/// fastest. Values are quoted as `sh` reads them, so another shell is given only plain ones.
pub fn expand<'a>(
    words: &[OsString],
    lists: &'a [OsString],
    like_sh: bool,
) -> anyhow::Result<Vec<Filled<'a>>> {
    check_no_flag(lists)?;
    let odd = |value: &&OsString| !like_sh && !is_plain(value.as_bytes());
    if let Some(value) = lists.iter().find(odd) {
        return Err(bad(format!("the value {value:?} needs quotes, which differ in that --shell")));
    }
    let mut combinations: Vec<Vec<&OsStr>> = vec![Vec::new()];
    for list in lists[1..].split(|word| word == SEPARATOR) {
        match combinations.len() * list.len() {
            0 => return Err(bad("a ::: has no values after it")),
            count if count > MOST_JOBS => {
                return Err(bad(format!("the values make more than {MOST_JOBS} jobs")));
            }
            _ => {}
        }
        let longer = |before: &Vec<&'a OsStr>| -> Vec<Vec<&OsStr>> {
            list.iter().map(|value| [&before[..], &[value.as_os_str()]].concat()).collect()
        };
        combinations = combinations.iter().flat_map(longer).collect();
    }
    let template = words.join(" ".as_ref());
    let mut size = 0;
    let filled = |(number, values): (usize, Vec<&'a OsStr>)| {
        let command = fill(template.as_bytes(), &values, number)?;
        size += command.len().max(template.len()).max(values.iter().map(|value| value.len()).sum());
        match size > LARGEST_BATCH {
            true => Err(bad(
                "the commands would take more than the limit of 64 MiB; move the long part to a script",
            )),
            false => Ok((command, values)),
        }
    };
    (1..).zip(combinations).map(filled).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(template: &str, values: &[&str]) -> Result<String, String> {
        let values: Vec<&OsStr> = values.iter().map(OsStr::new).collect();
        fill(template.as_bytes(), &values, 7)
            .map(|line| line.display().to_string())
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
