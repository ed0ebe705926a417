//! The values of a template, as GNU parallel's users give them: after `:::`, in files, and on standard input.

use std::ffi::{OsStr, OsString};
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use api::base::{bad, open_input};
use api::protocol::MOST_JOBS;
use regex_lite::Regex;

use super::args::ValueArgs;

/// Each begins a list. One with a fourth colon names files, and one with a plus is paired with the list before it.
pub const SEPARATORS: [&str; 4] = [":::", ":::+", "::::", "::::+"];
const LARGEST_FILE: u64 = 64 << 20;

/// One job's values.
pub type Row = Vec<OsString>;

/// How a file is cut into values, and a value into columns.
pub struct Splitter {
    pub end: u8,
    columns: Option<Regex>,
    pub has_header: bool,
}

impl Splitter {
    pub fn new(args: &ValueArgs) -> anyhow::Result<Self> {
        let pattern = args.colsep.as_deref().or(args.header.as_ref().map(|_| "\t"));
        let columns = pattern
            .map(Regex::new)
            .transpose()
            .map_err(|error| bad(format!("--colsep: {error}")))?;
        if columns.as_ref().is_some_and(|pattern| pattern.is_match("")) {
            return Err(bad(
                "--colsep is a regular expression, and this one matches everywhere; write | as '\\|'",
            ));
        }
        Ok(Self {
            end: if args.null { 0 } else { b'\n' },
            columns,
            has_header: args.header.is_some(),
        })
    }

    pub fn has_columns(&self) -> bool {
        self.columns.is_some()
    }

    /// The value in a record of a file, which may have its end.
    pub fn value(&self, record: &[u8]) -> anyhow::Result<OsString> {
        let mut value = record.strip_suffix(&[self.end]).unwrap_or(record);
        if self.end == b'\n' {
            value = value.strip_suffix(b"\r").unwrap_or(value);
            value = value.strip_prefix("\u{feff}".as_bytes()).unwrap_or(value);
        }
        match value.contains(&0) {
            true => Err(bad(
                "a value has a NUL in it; give -0 if those end the values, or else save them as UTF-8",
            )),
            false => Ok(OsString::from_vec(value.into())),
        }
    }

    pub fn columns(&self, value: &OsStr) -> anyhow::Result<Row> {
        let Some(pattern) = &self.columns else { return Ok(vec![value.into()]) };
        let text = value
            .to_str()
            .ok_or_else(|| bad(format!("{value:?} has columns, so it must be UTF-8")))?;
        Ok(pattern.split(text).map(|cell| cell.trim_ascii().into()).collect())
    }

    fn read(&self, path: &Path) -> anyhow::Result<Vec<OsString>> {
        let unreadable =
            |cause: &dyn std::fmt::Display| bad(format!("cannot read {}: {cause}", path.display()));
        let mut bytes = Vec::new();
        open_input(path)
            .and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| unreadable(&error))?;
        let records = bytes.split_inclusive(|byte| *byte == self.end);
        if bytes.len() as u64 > LARGEST_FILE || records.clone().count() > MOST_JOBS + 1 {
            return Err(unreadable(&format!(
                "it has over {MOST_JOBS} values or 64 MiB; pipe it in, which has no limit"
            )));
        }
        records.map(|record| self.value(record).map_err(|error| unreadable(&error))).collect()
    }
}

enum Source<'a> {
    Words(&'a [OsString]),
    File(PathBuf),
}

/// The lists of a command line, each with whether it is paired with the one before.
pub struct Sources<'a>(Vec<(Source<'a>, bool)>);

impl<'a> Sources<'a> {
    pub fn of(args: &'a ValueArgs) -> anyhow::Result<Self> {
        let mut all =
            Vec::from_iter(args.arg_file.iter().map(|path| (Source::File(path.clone()), false)));
        for list in args.lists.chunk_by(|_, next| !is_separator(next)) {
            let (separator, words) = (list[0].as_bytes(), &list[1..]);
            let is_paired = separator.ends_with(b"+");
            if words.is_empty() {
                return Err(bad(format!("a {} has no values after it", list[0].display())));
            } else if is_paired && all.is_empty() {
                return Err(bad(format!(
                    "{} has no list before it to be paired with",
                    list[0].display()
                )));
            }
            match separator.starts_with(b"::::") {
                true => all.extend(words.iter().map(|path| (Source::File(path.into()), is_paired))),
                false => all.push((Source::Words(words), is_paired)),
            }
        }
        Ok(Self(all))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn is_only_stdin(&self) -> bool {
        matches!(&self.0[..], [(Source::File(path), _)] if path.as_os_str() == "-")
    }

    /// The names of the columns, if there is a header, and every combination of values. The last list varies
    /// fastest. To `link` them is to take the first of each, then the second, with shorter lists repeated.
    pub fn rows(&self, splitter: &Splitter, link: bool) -> anyhow::Result<(Row, Combinations)> {
        let (mut names, mut groups) = (Row::new(), Vec::<Vec<Vec<Row>>>::new());
        for (source, is_paired) in &self.0 {
            let values = match source {
                Source::Words(words) => words.to_vec(),
                Source::File(path) => splitter.read(path)?,
            };
            let mut list: Vec<Row> = values
                .iter()
                .map(|value| splitter.columns(value))
                .collect::<anyhow::Result<_>>()?;
            if splitter.has_header && !list.is_empty() {
                names.extend(list.remove(0));
            }
            match groups.last_mut().filter(|_| *is_paired || link) {
                Some(group) => group.push(list),
                None => groups.push(vec![list]),
            }
        }
        let sized = |group: Vec<Vec<Row>>| {
            let (least, most) =
                (group.iter().map(Vec::len).min(), group.iter().map(Vec::len).max());
            (if link && least > Some(0) { most } else { least }.unwrap_or(0), group)
        };
        let groups = Vec::from_iter(groups.into_iter().map(sized));
        match groups.iter().try_fold(1_usize, |count, (length, _)| count.checked_mul(*length)) {
            Some(0) if self.0.len() > 1 => Err(bad("one of the lists has no values")),
            Some(count @ ..=MOST_JOBS) => Ok((names, Combinations { groups, left: 0..count })),
            _ => {
                Err(bad(format!("the values make more than {MOST_JOBS} jobs; a pipe has no limit")))
            }
        }
    }
}

pub fn is_separator(word: &OsString) -> bool {
    SEPARATORS.iter().any(|separator| word == separator)
}

/// Makes each row as it is asked for, since all together may be too large.
pub struct Combinations {
    /// The lists that go in step, with the number of their steps.
    groups: Vec<(usize, Vec<Vec<Row>>)>,
    left: std::ops::Range<usize>,
}

impl Iterator for Combinations {
    type Item = Row;

    fn next(&mut self) -> Option<Row> {
        let (number, mut stride, mut row) = (self.left.next()?, self.left.end, Row::new());
        for (length, lists) in &self.groups {
            stride /= length;
            row.extend(
                lists.iter().flat_map(|list| list[number / stride % length % list.len()].clone()),
            );
        }
        Some(row)
    }
}
