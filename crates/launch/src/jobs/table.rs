//! The file of `--csv`: a header, and a row for each job, as a spreadsheet saves them.

use std::ffi::OsString;
use std::path::Path;

use api::base::{bad, read_text};
use csv::{ReaderBuilder, StringRecord};

use super::values::Row;

const SEPARATORS: [u8; 4] = *b",;\t|";

/// The file, as it is with one separator.
struct Reading {
    names: Vec<String>,
    /// The rows after the header that are not blank.
    rows: Vec<StringRecord>,
    /// The header has spaces after its separators, as people type them.
    is_spaced: bool,
}

fn filled(row: &StringRecord) -> usize {
    row.iter().filter(|cell| !cell.trim().is_empty()).count()
}

/// The reader leaves quotes that follow a space.
fn unquoted(cell: &str) -> &str {
    cell.strip_prefix('"').and_then(|cell| cell.strip_suffix('"')).unwrap_or(cell)
}

impl Reading {
    /// The header is the first row that has a column which the template `uses`. Any rows above it are a title.
    /// If no column is used by its name, nothing could tell a title, and the header is the first row.
    fn of(text: &str, separator: u8, uses: Option<&dyn Fn(&str) -> bool>) -> Option<Self> {
        let mut reader = ReaderBuilder::new()
            .delimiter(separator)
            .has_headers(false)
            .flexible(true)
            .from_reader(text.as_bytes());
        let mut rows = reader.records().flatten().filter(|row| filled(row) > 0);
        let header = rows.find(|row| {
            uses.is_none_or(|uses| row.iter().any(|name| uses(unquoted(name.trim()))))
        })?;
        let mut names = Vec::from_iter(header.iter().map(|name| unquoted(name.trim()).to_owned()));
        names.truncate(names.iter().rposition(|name| !name.is_empty())? + 1);
        let is_spaced = header.iter().skip(1).any(|name| name.starts_with(' '));
        // Files that were joined have a header each.
        Some(Self {
            names,
            is_spaced,
            rows: rows.filter(|row| row.iter().ne(header.iter())).collect(),
        })
    }

    fn fits(&self, row: &StringRecord) -> bool {
        row.len() >= self.names.len()
            && row.iter().skip(self.names.len()).all(|cell| cell.trim().is_empty())
    }

    fn misfit(&self) -> Option<&StringRecord> {
        self.rows.iter().find(|row| !self.fits(row))
    }
}

/// The names of the columns, and the rows. `uses` says whether the template has a placeholder for a name.
pub fn read(path: &Path, uses: impl Fn(&str) -> bool) -> anyhow::Result<(Row, Vec<Row>)> {
    let refused = |cause: String| bad(format!("cannot use {}: {cause}", path.display()));
    let whole = read_text(path)?;
    if whole.contains('\0') {
        return Err(refused("it has NULs; save it as CSV in UTF-8".into()));
    }
    // Excel takes such a first line to name the separator.
    let (text, separators) = match whole.as_bytes() {
        [b's', b'e', b'p', b'=', separator @ ..0x80, b'\r' | b'\n', ..] => {
            (&whole[5..], vec![*separator])
        }
        _ => (&*whole, SEPARATORS.into()),
    };
    let all =
        |uses| Vec::from_iter(separators.iter().filter_map(|it| Reading::of(text, *it, uses)));
    let mut readings =
        Some(all(Some(&uses))).filter(|named| !named.is_empty()).unwrap_or_else(|| all(None));
    // With one column, each separator gives the same header, and the usual one must hold.
    match readings.iter().any(|reading| reading.names.len() > 1) {
        true => readings.retain(|reading| reading.names.len() > 1),
        false => readings.truncate(1),
    }
    readings.sort_by_key(|reading| reading.misfit().is_some());
    let reading = match &readings[..] {
        [] => return Err(refused("it has no header".into())),
        [_, other, ..] if other.misfit().is_none() => {
            return Err(refused(
                "several separators would fit; make its first line sep=, or sep=;".into(),
            ));
        }
        [first, ..] => first,
    };
    let line = |row: &StringRecord| row.position().map_or(0, |at| at.line());
    if let Some(row) = reading.misfit() {
        let (at, cells, names) = (line(row), row.len(), reading.names.join(", "));
        return Err(refused(format!("line {at} has {cells} cells, but the columns are: {names}")));
    }
    // The reader takes all that follows such a quote for one cell, which the file then does not hold between quotes.
    let is_run_on = |cell: &str| {
        cell.contains(['\n', '\r']) && !text.contains(&format!("\"{}\"", cell.replace('"', "\"\"")))
    };
    let is_unclosed = |row: &&StringRecord| row.iter().any(is_run_on);
    if let Some(row) = reading.rows.iter().find(is_unclosed) {
        return Err(refused(format!("a quote on line {} is not closed", line(row))));
    }
    let row = |row: &StringRecord| -> Row {
        let cells = row.iter().take(reading.names.len());
        cells
            .map(|cell| if reading.is_spaced { unquoted(cell.trim()) } else { cell }.into())
            .collect()
    };
    Ok((reading.names.iter().map(OsString::from).collect(), reading.rows.iter().map(row).collect()))
}
