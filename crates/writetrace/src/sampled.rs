//! The lossy tracker: the shim's samples of stores.

use std::io;
use std::ops::Range;

use shim::{Rings, Shim, Source, What};

use crate::tracker::Span;

const RECORDS: u32 = 1 << 16;

#[derive(Debug)]
pub(crate) struct Sampled {
    shim: Shim,
    rings: Rings,
    source: Source,
    span: Span,
    threads: Vec<i32>,
    received: u64,
    /// As of the last take.
    pub lost: u64,
}

impl Sampled {
    /// It follows the calling thread.
    pub fn new(span: Span, source: Source) -> io::Result<Self> {
        let shim = Shim::open()?;
        let rings = shim.rings(RECORDS)?;
        let mut tracker =
            Self { shim, rings, source, span, threads: Vec::new(), received: 0, lost: 0 };
        tracker.follow(rustix::thread::gettid().as_raw_pid()).map(|()| tracker)
    }

    pub fn follow(&mut self, tid: i32) -> io::Result<()> {
        self.shim.trace(tid, self.source, 1)?;
        self.threads.push(tid);
        self.shim.set_tracing(tid, true)
    }

    /// Our own copying would flood the rings, so it is not traced.
    pub fn set(&self, on: bool) {
        for &tid in &self.threads {
            // It fails only for a thread that is not traced.
            let _ = self.shim.set_tracing(tid, on);
        }
    }

    pub fn take(&mut self, mut each: impl FnMut(Range<usize>)) {
        self.rings.drain(|record| {
            if let What::Store { base, size } = record.what {
                self.received += 1;
                let offset = |address: u64| (address as usize).saturating_sub(self.span.start);
                each(offset(base)..offset(base.saturating_add(size.into())));
            }
        });
        let events = self.threads.iter().filter_map(|&tid| self.shim.events(tid).ok());
        self.lost = events.sum::<u64>().saturating_sub(self.received);
    }
}
