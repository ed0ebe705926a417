//! Writes one stream to a sink that it shares with others, a whole number of lines at a time.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, fstat};
use rustix::io::Errno;

use super::order::Outlet;
use super::wire::Route;

/// So much is read at once, and so much of an unfinished line is kept in memory.
pub const CHUNK: usize = 64 * 1024;

/// One of our own streams. Whoever else has it may have made it non-blocking.
#[derive(Clone, Copy)]
pub struct Writer {
    to: BorrowedFd<'static>,
    /// The most that the kernel keeps apart from other processes' writes.
    atomic: usize,
}

impl Writer {
    pub fn new(to: BorrowedFd<'static>) -> Self {
        let is_pipe = fstat(to).is_ok_and(|file| FileType::from_raw_mode(file.st_mode).is_fifo());
        Self { to, atomic: if is_pipe { libc::PIPE_BUF } else { usize::MAX } }
    }
}

impl Write for Writer {
    /// It stops at the end of a line where it can, for the sake of other programs that write there.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let last = bytes.get(..self.atomic).and_then(|part| part.iter().rposition(|b| *b == b'\n'));
        loop {
            match rustix::io::write(self.to, &bytes[..last.map_or(bytes.len(), |at| at + 1)]) {
                Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&self.to, PollFlags::OUT)], None),
                written => return Ok(written?),
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub struct Lines {
    route: Route,
    to: Outlet<Writer>,
    /// The unfinished line, with its tag: the start in a file if it is long, and the rest in memory.
    spilt: Option<(File, u64)>,
    held: Vec<u8>,
    is_in_line: bool,
}

impl Lines {
    pub fn new(route: Route, to: Outlet<Writer>) -> Self {
        Self { route, to, spilt: None, held: Vec::new(), is_in_line: false }
    }

    pub fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        if !self.route.whole_lines {
            return self.to.write_all(bytes);
        }
        let mut shown = Ok(());
        let (lines, rest) =
            bytes.split_at(bytes.iter().rposition(|b| *b == b'\n').map_or(0, |at| at + 1));
        match self.route.tag {
            Some(_) => {
                for line in lines.split_inclusive(|byte| *byte == b'\n') {
                    self.hold(line);
                    // Tags can be far longer than their lines.
                    if self.held.len() >= CHUNK {
                        shown = shown.and(self.show());
                    }
                }
            }
            None => self.hold(lines),
        }
        if !lines.is_empty() {
            shown = shown.and(self.show());
        }
        self.hold(rest);
        if self.held.len() >= CHUNK {
            let _ = self.spill();
        }
        shown
    }

    /// Shows a last line that has no end. A tagged one is given one.
    pub fn finish(&mut self) -> io::Result<()> {
        if self.is_in_line && self.route.tag.is_some() {
            self.hold(b"\n");
        }
        self.show()
    }

    fn hold(&mut self, bytes: &[u8]) {
        let Some(last) = bytes.last() else { return };
        if let Some(tag) = self.route.tag.as_ref().filter(|_| !self.is_in_line) {
            self.held.extend(tag.bytes().chain([b'\t']));
        }
        self.held.extend_from_slice(bytes);
        self.is_in_line = *last != b'\n';
    }

    /// If there is no room for a temporary file, the line stays in memory.
    fn spill(&mut self) -> io::Result<()> {
        let (file, length) = match &mut self.spilt {
            Some(spilt) => spilt,
            none => none.insert((tempfile::tempfile()?, 0)),
        };
        file.write_all_at(&self.held, *length)?;
        *length += self.held.len() as u64;
        self.held.clear();
        Ok(())
    }

    fn show(&mut self) -> io::Result<()> {
        let start = self.spilt.take().map_or(Ok(0), |(file, length)| {
            io::copy(&mut io::BufReader::with_capacity(CHUNK, file.take(length)), &mut self.to)
        });
        let shown = start.and_then(|_| self.to.write_all(&self.held));
        self.held.clear();
        shown
    }
}
