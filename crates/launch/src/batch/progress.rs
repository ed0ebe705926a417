//! The progress line. Jobs write straight to the terminal, so the line has the last row to itself, and
//! their output scrolls in the rows above.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};
use std::time::Duration;

use rustix::process::getpgrp;
use rustix::termios::{tcgetpgrp, tcgetwinsize};

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const SCROLL_ALL_ROWS: &str = "\x1b[r";
const CLEAR_BELOW: &str = "\x1b[J";
/// Down a row, scrolling if need be, and up again: the cursor is then not on the last row.
const MAKE_ROOM: &str = "\x1bD\x1b[A";

pub struct Progress {
    wanted: bool,
    /// The terminal's rows and columns, while its last row is ours.
    size: Option<(u16, u16)>,
    /// The input of a shell that gives the row back if we are killed.
    guard: Option<ChildStdin>,
}

fn row_given_back() -> String {
    format!("{SAVE_CURSOR}{SCROLL_ALL_ROWS}{RESTORE_CURSOR}{CLEAR_BELOW}")
}

/// A line on its input lets it go. It is not this program, so whoever kills all of that spares it.
fn guard() -> Option<ChildStdin> {
    let mut shell = Command::new("/bin/sh");
    shell.arg0("cons-row").args([
        "-c",
        "trap '' TTOU; read _ || printf %s \"$0\" >&2",
        &row_given_back(),
    ]);
    shell.stdin(Stdio::piped()).stdout(Stdio::null()).process_group(0).spawn().ok()?.stdin
}

/// In one write, so that no job's output comes in between.
fn send(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}

/// `None` unless we are in the foreground of a terminal that has a row to spare.
fn size() -> Option<(u16, u16)> {
    tcgetpgrp(stderr()).ok().filter(|front| *front == getpgrp())?;
    tcgetwinsize(stderr())
        .ok()
        .map(|size| (size.ws_row, size.ws_col))
        .filter(|size| size.0 > 2 && size.1 > 1)
}

impl Progress {
    pub fn new() -> Self {
        let is_capable = std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        Self { wanted: is_capable && stderr().is_terminal(), size: None, guard: None }
    }

    pub fn is_wanted(&self) -> bool {
        self.wanted
    }

    pub fn show(&mut self, text: &str) {
        let mut now = self.wanted.then(size).flatten();
        if now != self.size {
            self.hide();
            self.guard = now.and_then(|_| guard());
            now = now.filter(|_| self.guard.is_some());
            now.into_iter().for_each(|(rows, _)| {
                send(&format!("{MAKE_ROOM}{SAVE_CURSOR}\x1b[1;{}r{RESTORE_CURSOR}", rows - 1))
            });
            self.size = now;
        }
        if let Some((rows, columns)) = now {
            let text = console::truncate_str(text, usize::from(columns) - 1, "...");
            send(&format!(
                "{SAVE_CURSOR}\x1b[{rows};1H\x1b[0;7m{text}\x1b[0m\x1b[K{RESTORE_CURSOR}"
            ));
        }
    }

    /// Gives the row back.
    pub fn hide(&mut self) {
        if self.size.take().is_some() {
            send(&row_given_back());
        }
        let _ = self.guard.take().map(|mut guard| guard.write_all(b"\n"));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.hide();
    }
}

/// How far a batch has come.
#[derive(Default)]
pub struct Tally {
    pub all: usize,
    pub done: usize,
    pub failed: usize,
    /// The mean time of the jobs that have succeeded.
    pub typical: Option<Duration>,
    /// How long each running job has run.
    pub ages: Vec<Duration>,
}

impl Tally {
    /// Supposes that the rest are typical, and run as many at a time as now.
    fn time_left(&self) -> Option<Duration> {
        let (typical, workers) = (self.typical?, self.ages.len() as u32);
        let waiting = (self.all - self.done) as u32 - workers;
        let rests = self.ages.iter().map(|age| typical.saturating_sub(*age));
        let shared = (typical * waiting + rests.clone().sum::<Duration>()).checked_div(workers)?;
        Some(shared.max(rests.max()?)).filter(|left| !left.is_zero())
    }

    pub fn text(&self) -> String {
        let mut parts = vec![format!("{} of {} done", self.done, self.all)];
        parts.extend((self.failed > 0).then(|| format!("{} failed", self.failed)));
        parts.extend(self.time_left().map(|left| {
            let step = if left.as_secs() < 600 { 1 } else { 60 };
            let rounded = Duration::from_secs((left.as_secs() + 1).next_multiple_of(step));
            format!("about {} left", humantime::format_duration(rounded))
        }));
        parts.join(", ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_is_given_only_once_a_job_has_shown_it() {
        let ages = [10, 30].map(Duration::from_secs).into();
        let mut tally = Tally { all: 12, done: 4, failed: 1, typical: None, ages };
        assert_eq!(tally.text(), "4 of 12 done, 1 failed");
        tally.typical = Some(Duration::from_secs(40));
        assert_eq!(tally.text(), "4 of 12 done, 1 failed, about 2m 21s left");
    }
}
