//! Holds a job's output back until that of all earlier jobs has been shown, for `--keep-order`.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use rustix::fs::{FallocateFlags, fallocate};

const PIECE: u64 = 64 * 1024;

/// All that waits for one sink. It is in one temporary file, however many jobs there are.
#[derive(Default)]
pub struct Backlog {
    /// The place in the list of the last job whose output may be shown.
    front: usize,
    file: Option<File>,
    length: u64,
    /// So much of its start takes no room any more.
    freed: u64,
    parts: BTreeMap<usize, Vec<Range<u64>>>,
}

impl Backlog {
    fn hold(&mut self, place: usize, bytes: &[u8]) -> io::Result<()> {
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(tempfile::tempfile()?),
        };
        file.write_all_at(bytes, self.length)?;
        let (parts, start) = (self.parts.entry(place).or_default(), self.length);
        self.length += bytes.len() as u64;
        match parts.last_mut().filter(|last| last.end == start) {
            Some(last) => last.end = self.length,
            None => parts.push(start..self.length),
        }
        Ok(())
    }

    /// Writes out the output of the jobs up to this place.
    pub fn advance(&mut self, front: usize, to: &mut impl Write) -> io::Result<()> {
        self.front = self.front.max(front);
        let due = Vec::from_iter(self.parts.extract_if(..=self.front, |_, _| true));
        let Some(file) = &self.file else { return Ok(()) };
        for part in due.into_iter().flat_map(|(_, parts)| parts) {
            for start in part.clone().step_by(PIECE as usize) {
                let mut piece = vec![0; PIECE.min(part.end - start) as usize];
                file.read_exact_at(&mut piece, start)?;
                to.write_all(&piece)?;
            }
        }
        // In a long batch, something may always be waiting, so the file is freed from its start.
        let needed = self.parts.values().map(|parts| parts[0].start).min().unwrap_or(self.length);
        if needed > self.freed + PIECE {
            let _ =
                fallocate(file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, 0, needed);
            self.freed = needed;
        }
        Ok(())
    }
}

/// Where one stream is written: to the sink, or with a place in the list that is not yet due, to its backlog.
pub struct Outlet<W> {
    pub to: W,
    pub place: Option<(usize, Rc<RefCell<Backlog>>)>,
}

impl<W: Write> Write for Outlet<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match self.place.as_ref().filter(|(place, backlog)| *place > backlog.borrow().front) {
            Some((place, backlog)) => {
                backlog.borrow_mut().hold(*place, bytes).map(|()| bytes.len())
            }
            None => self.to.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
