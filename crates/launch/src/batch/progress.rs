//! The progress line. Jobs write straight to the terminal, so the line has the last row to itself, and
//! their output scrolls in the rows above.

use std::io::{IsTerminal, Write, stderr};
use std::os::unix::process::CommandExt;
use std::process::{ChildStdin, Command, Stdio};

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
