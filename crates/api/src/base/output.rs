//! Data goes to stdout and messages to stderr. Neither a closed terminal nor a closed pipe may end
//! the process, which could be looking after jobs.

use std::fmt::Display;
use std::io::{self, Write};

use serde::Serialize;

#[derive(clap::Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

/// Spells out control characters, so that users' text cannot drive the terminal.
pub fn tame(text: &str) -> String {
    let tamed = |c: char| match c {
        '\n' => c.to_string(),
        _ if c.is_control() => c.escape_default().to_string(),
        _ => c.to_string(),
    };
    text.chars().map(tamed).collect()
}

/// As [`tame`], on one line.
pub fn tame_line(text: &str) -> String {
    tame(text).replace('\n', "\\n")
}

/// A cell of a CSV file. A spreadsheet would take some text for a formula, and that gets a quote before it.
pub fn sheet_text(cell: &str) -> String {
    let is_number = cell.parse::<f64>().is_ok_and(f64::is_finite);
    let formula = cell.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']);
    format!("{}{cell}", if formula && !is_number { "'" } else { "" })
}

pub fn say(text: impl Display) {
    let _ = io::stderr().write_all(format!("{text}\n").as_bytes());
}

pub fn warn(message: impl Display) {
    say(format!("consolidator: {}", tame(&message.to_string())));
}

pub fn print(text: impl Display) -> anyhow::Result<()> {
    match io::stdout().write_all(format!("{text}\n").as_bytes()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => Ok(written?),
    }
}

/// Prints a report as JSON, or as `text` renders it.
pub fn print_report<T: Serialize>(
    format: Format,
    value: &T,
    text: impl FnOnce(&T) -> String,
) -> anyhow::Result<()> {
    print(if format.json { serde_json::to_string_pretty(value)? } else { text(value) })
}

/// Lines up rows in columns. The first row is the heading.
pub fn table(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let rows: Vec<Vec<String>> = rows.into_iter().collect();
    let widest = |column| {
        let cells = rows.iter().filter_map(|row: &Vec<String>| row.get::<usize>(column));
        cells.map(|cell| console::measure_text_width(cell)).max().unwrap_or(0)
    };
    let widths: Vec<usize> =
        (0..rows.iter().map(Vec::len).max().unwrap_or(0)).map(widest).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths);
        let cells = cells
            .map(|(cell, &width)| console::pad_str(cell, width, console::Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

/// A row of a [`table`] from things that can be displayed.
#[macro_export]
macro_rules! row {
    ($($cell:expr),+ $(,)?) => { vec![$($cell.to_string()),+] };
}
pub use row;
