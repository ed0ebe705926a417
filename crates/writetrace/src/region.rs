//! The memory, its tracker and its log, as one.

use std::io;
use std::ops::Range;

use fixedbitset::FixedBitSet;
use memmap2::{Advice, MmapMut};

use crate::error::Error;
use crate::log::{Checkpoint, Log};
use crate::marks::Marker;
use crate::mprotect::Mprotect;
use crate::sampled::Sampled;
use crate::tracker::{Span, Tracker};
use crate::userfaultfd::Userfaultfd;

const CHUNK: usize = 256;

#[derive(Debug)]
enum Watcher {
    Userfaultfd(Userfaultfd),
    Mprotect(Mprotect),
    Sampled(Sampled),
    Nobody,
}

/// Memory with checkpoints. It is zero at first, and begins on a page.
#[derive(Debug)]
pub struct Region {
    /// Before `memory`, so that it is dropped while the pages are still ours.
    watcher: Watcher,
    memory: MmapMut,
    len: usize,
    chunk: usize,
    tracker: Tracker,
    marker: Marker,
    /// The chunks that may differ from the newest checkpoint.
    dirty: FixedBitSet,
    log: Log,
    process: u32,
}

impl Region {
    /// With an exact tracker, and chunks of 256 bytes.
    pub fn new(len: usize) -> Result<Self, Error> {
        Self::with(len, CHUNK, Tracker::Auto)
    }

    /// Smaller chunks make smaller checkpoints, and cost 16 bytes of index each.
    pub fn with(len: usize, chunk: usize, tracker: Tracker) -> Result<Self, Error> {
        let page = rustix::param::page_size();
        let fits = |whole: &usize| *whole > 0 && u32::try_from(whole / chunk - 1).is_ok();
        let sound = chunk.is_power_of_two() && (8..=page).contains(&chunk);
        let whole = len.checked_next_multiple_of(page).filter(|whole| sound && fits(whole));
        let whole = whole.ok_or(Error::Size(len, chunk))?;
        let failed = |error| Error::Tracker(tracker, error);
        let memory = MmapMut::map_anon(whole).map_err(failed)?;
        // One write would dirty all of a huge page. A kernel without them refuses the advice.
        let _ = memory.advise(Advice::NoHugePage);
        let span = Span { start: memory.as_ptr() as usize, len: whole };
        let asynchronous =
            || Userfaultfd::new(span).map(|w| (Tracker::Userfaultfd, Watcher::Userfaultfd(w)));
        let signalled = || Mprotect::new(span).map(|w| (Tracker::Mprotect, Watcher::Mprotect(w)));
        let (tracker, watcher) = match tracker {
            Tracker::Auto => asynchronous().or_else(|_| signalled()),
            Tracker::Userfaultfd => asynchronous(),
            Tracker::Mprotect => signalled(),
            Tracker::Marks => Ok((tracker, Watcher::Nobody)),
            Tracker::Lossy(source) => {
                Sampled::new(span, source).map(|w| (tracker, Watcher::Sampled(w)))
            }
        }
        .map_err(failed)?;
        Ok(Self {
            watcher,
            memory,
            len,
            chunk,
            tracker,
            marker: Marker::new(whole, chunk),
            dirty: FixedBitSet::with_capacity(whole / chunk),
            log: Log::new(whole / chunk, chunk),
            process: std::process::id(),
        })
    }

    /// The tracker in use, which is never [`Tracker::Auto`].
    pub fn tracker(&self) -> Tracker {
        self.tracker
    }

    /// Its contents.
    pub fn bytes(&self) -> &[u8] {
        &self.memory[..self.len]
    }

    /// Its contents, to write or to split among threads. Writes by a device, or through pages that
    /// the kernel has pinned as for io_uring's fixed buffers, must be marked.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.memory[..self.len]
    }

    /// Marks these bytes and lends them. Under every tracker, a system call may write to them.
    ///
    /// # Panics
    /// If they are not all in the region.
    pub fn edit(&mut self, bytes: Range<usize>) -> &mut [u8] {
        let lent = &mut self.memory[..self.len][bytes.clone()];
        self.marker.mark(bytes.clone());
        if let Watcher::Mprotect(watcher) = &self.watcher {
            watcher.open(bytes);
        }
        lent
    }

    /// For marking writes that were made through [`Self::bytes_mut`].
    pub fn marker(&self) -> Marker {
        self.marker.clone()
    }

    /// Has the lossy tracker sample another thread than the one that made the region. The other
    /// trackers see every thread already.
    pub fn follow(&mut self, tid: i32) -> Result<(), Error> {
        let Watcher::Sampled(watcher) = &mut self.watcher else { return Ok(()) };
        watcher.follow(tid).map_err(|error| Error::Tracker(self.tracker, error))
    }

    /// Under the lossy tracker, the events that had left no record by the last checkpoint.
    pub fn lost(&self) -> Option<u64> {
        if let Watcher::Sampled(watcher) = &self.watcher { Some(watcher.lost) } else { None }
    }

    /// Brings `dirty` up to date, and then acts.
    fn gathered<T>(&mut self, act: impl FnOnce(&mut Self) -> T) -> Result<T, Error> {
        if self.process != std::process::id() {
            return Err(Error::Forked);
        }
        let (dirty, chunk) = (&mut self.dirty, self.chunk);
        let mut note = |bytes: Range<usize>| {
            let chunks = bytes.start / chunk..bytes.end.div_ceil(chunk).min(dirty.len());
            if !chunks.is_empty() {
                dirty.insert_range(chunks);
            }
        };
        self.marker.take(&mut note);
        let taken: io::Result<()> = match &mut self.watcher {
            Watcher::Userfaultfd(watcher) => watcher.take(note),
            Watcher::Mprotect(watcher) => watcher.take(note),
            Watcher::Sampled(watcher) => {
                watcher.set(false);
                watcher.take(note);
                Ok(())
            }
            Watcher::Nobody => Ok(()),
        };
        // A scan that failed midway may have protected pages that it never reported.
        taken
            .inspect_err(|_| self.dirty.insert_range(..))
            .map_err(|e| Error::Tracker(self.tracker, e))?;
        let outcome = act(self);
        if let Watcher::Sampled(watcher) = &self.watcher {
            watcher.set(true);
        }
        Ok(outcome)
    }

    /// The chunks that may differ from the newest checkpoint, ascending, as ranges of bytes. A
    /// tracker of pages gives every chunk of a written page.
    pub fn dirty(&mut self) -> Result<impl Iterator<Item = Range<usize>>, Error> {
        self.gathered(|_| ())?;
        let (chunk, len) = (self.chunk, self.len);
        let chunks = self.dirty.ones().map(move |at| at * chunk..len.min((at + 1) * chunk));
        Ok(chunks.filter(|bytes| !bytes.is_empty()))
    }

    fn save(&mut self, full: bool) -> Result<Checkpoint, Error> {
        self.gathered(|Self { log, memory, dirty, .. }| {
            let id = if full { log.add_full(memory) } else { log.add(memory, dirty) };
            dirty.clear();
            id
        })
    }

    /// Keeps the chunks that have changed since the last checkpoint. The first is a full one.
    pub fn checkpoint(&mut self) -> Result<Checkpoint, Error> {
        self.save(false)
    }

    /// Keeps a whole copy, which is exact under any tracker. No restore walks back past it.
    pub fn full_checkpoint(&mut self) -> Result<Checkpoint, Error> {
        self.save(true)
    }

    fn go_back(&mut self, id: Checkpoint, cut: bool) -> Result<(), Error> {
        let at = self.log.find(id)?;
        self.gathered(|Self { log, memory, dirty, watcher, .. }| {
            log.changed_since(at, dirty);
            log.walk_back(at, dirty.clone(), cut, |bytes, saved| {
                // Reading costs no fault.
                if memory[bytes.clone()] != *saved {
                    // This thread may block the signal that a fault would raise.
                    if let Watcher::Mprotect(watcher) = watcher {
                        watcher.open(bytes.clone());
                    }
                    memory[bytes].copy_from_slice(saved);
                }
            });
            if cut {
                dirty.clear();
            }
        })
    }

    /// Puts the contents back as they were. Every checkpoint is kept, the later ones too.
    pub fn restore(&mut self, id: Checkpoint) -> Result<(), Error> {
        self.go_back(id, false)
    }

    /// Restores, and drops the later checkpoints.
    pub fn rollback(&mut self, id: Checkpoint) -> Result<(), Error> {
        self.go_back(id, true)
    }

    /// Drops the checkpoints before this one.
    pub fn prune(&mut self, id: Checkpoint) -> Result<(), Error> {
        self.log.find(id).map(|at| self.log.prune(at))
    }

    /// The checkpoints that can be restored, oldest first.
    pub fn kept(&self) -> impl Iterator<Item = Checkpoint> {
        self.log.kept()
    }

    /// The memory that they take.
    pub fn stored_bytes(&self) -> usize {
        self.log.stored_bytes()
    }
}
